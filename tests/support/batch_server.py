"""A model server that also has OpenAI's and Anthropic's batch APIs."""

import json
import time
from collections import Counter
from datetime import UTC, datetime

from aiohttp import web
from model_server import ModelServer, first_prompt
from protocols import WHOLE, Say


class BatchServer(ModelServer):
    """`answer(prompt)` gives text, a status, or None for a request that expires."""

    def __init__(self):
        self.answer = lambda prompt: f"re: {prompt}"
        self.submitted = Counter()
        self.batches, self.files = [], {}
        # Whether batches end, and an async function that may hold up or replace the answer to each stage.
        self.is_done, self.at = True, {}
        self.queue_limit, self.queue_message = None, "queue is full"
        # The ids of the files and batches that have been deleted.
        self.deleted = set()
        super().__init__()

    def routes(self):
        routes = [web.post("/v1/files", self._upload), web.get("/v1/files/{id}/content", self._content)]
        for path in ("/v1/batches", "/v1/messages/batches"):
            routes += [
                web.post(path, self._create),
                web.get(path, self._list),
                web.get(path + "/{id}", self._get),
            ]
        routes += [web.delete(f"/v1/{path}/{{id}}", self._delete) for path in ("files", "messages/batches")]
        return [*routes, web.get("/v1/messages/batches/{id}/results", self._content)]

    async def _stage(self, name):
        return await self.at[name]() if name in self.at else None

    async def _upload(self, request):
        form = await request.post()
        assert form["purpose"] == "batch"
        self.files[name := f"file-{len(self.files)}"] = content = form["file"].file.read()
        facts = {
            "bytes": len(content),
            "created_at": 1,
            "filename": form["file"].filename,
            "status": "processed",
        }
        return await self._stage("uploaded") or web.json_response(
            {"id": name, "object": "file", "purpose": "batch", **facts}
        )

    async def _create(self, request):
        body = await request.json()
        if (refusal := await self._stage("arriving")) is not None:
            return refusal
        entries = body.get("requests") or list(
            map(json.loads, self.files[body["input_file_id"]].splitlines())
        )
        batch = {"id": f"batch_{len(self.batches)}", "at": time.time(), "asked": body, "size": len(entries)}
        batch["is_refused"] = len(entries) > (self.queue_limit or len(entries))
        if not batch["is_refused"]:
            self.files[batch["id"]] = "".join(
                json.dumps(self._result(entry)) + "\n" for entry in entries[::-1]
            ).encode()
        self.batches.append(batch)
        lost = await self._stage("created")
        return web.json_response(self._shown(batch, is_done=False)) if lost is None else lost

    def _result(self, entry):
        prompt = first_prompt(entry.get("params") or entry["body"])
        self.submitted[prompt] += 1
        answer, line = self.answer(prompt), {"custom_id": entry["custom_id"]}
        kind = "invalid_request_error" if answer == 400 else "api_error"
        problem = {"type": "error", "error": {"type": kind, "message": "no"}}
        if "params" in entry:
            if isinstance(answer, str):
                return line | {"result": {"type": "succeeded", "message": WHOLE["messages"](Say(answer), 0)}}
            return line | {"result": {"type": "errored", "error": problem} if answer else {"type": "expired"}}
        if answer is None:
            return line | {"response": None, "error": {"code": "batch_expired", "message": "too late"}}
        protocol = "responses" if entry["url"] == "/v1/responses" else "chat"
        status, body = (
            (200, WHOLE[protocol](Say(answer), 0)) if isinstance(answer, str) else (answer, problem)
        )
        return line | {"response": {"status_code": status, "request_id": "r", "body": body}, "error": None}

    def _shown(self, batch, is_done):
        name, size = batch["id"], batch["size"]
        if "requests" not in batch["asked"]:
            status = "in_progress" if not is_done else "failed" if batch["is_refused"] else "completed"
            full = {
                "object": "list",
                "data": [{"code": "token_limit_exceeded", "message": self.queue_message}],
            }
            return batch["asked"] | {
                "id": name,
                "object": "batch",
                "created_at": int(batch["at"]),
                "status": status,
                "errors": full if status == "failed" else None,
                "output_file_id": name if status == "completed" else None,
                "request_counts": {"total": size, "completed": size * is_done, "failed": 0},
            }
        at = datetime.fromtimestamp(batch["at"], UTC).isoformat()
        counts = {
            "processing": size * (not is_done),
            "succeeded": size * is_done,
            "errored": 0,
            "canceled": 0,
            "expired": 0,
        }
        return {
            **dict.fromkeys(("archived_at", "cancel_initiated_at", "ended_at")),
            "id": name,
            "type": "message_batch",
            "created_at": at,
            "expires_at": at,
            "processing_status": "ended" if is_done else "in_progress",
            "request_counts": counts,
            "results_url": f"{self.url}/messages/batches/{name}/results" if is_done else None,
        }

    async def _get(self, request):
        batch = next(batch for batch in self.batches if batch["id"] == request.match_info["id"])
        return web.json_response(self._shown(batch, self.is_done))

    async def _list(self, request):
        """One a page, so that paging is tested."""
        newest = self.batches[::-1]
        after = request.query.get("after") or request.query.get("after_id")
        rest = newest[[batch["id"] for batch in newest].index(after) + 1 :] if after else newest
        last = rest[0]["id"] if rest else None
        data = [self._shown(batch, self.is_done) for batch in rest[:1]]
        page = {"object": "list", "data": data, "has_more": len(rest) > 1, "first_id": last, "last_id": last}
        refusal = await self._stage("listing")
        return web.json_response(page) if refusal is None else refusal

    async def _delete(self, request):
        if (refusal := await self._stage("deleting")) is not None:
            return refusal
        self.deleted.add(name := request.match_info["id"])
        if "messages" in request.path:
            return web.json_response({"id": name, "message_batch_id": name, "type": "message_batch_deleted"})
        return web.json_response({"id": name, "object": "file", "deleted": True})

    async def _content(self, request):
        if request.match_info["id"] in self.deleted:
            raise web.HTTPNotFound
        await self._stage("downloading")
        return web.Response(body=self.files[request.match_info["id"]], content_type="application/binary")
