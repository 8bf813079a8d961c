"""OpenAI Batch and Anthropic Message Batches."""

from collections.abc import AsyncIterator
from datetime import datetime
from typing import IO, ClassVar, NamedTuple

import aiohttp

from ..errors import Failure
from .model import Model
from .transport import JSON_TYPE
from .wire import Json

_STATUSES = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
}


class Remote(NamedTuple):
    """A batch as the provider sees it."""

    id: str
    created_at: float
    size: int
    has_ended: bool
    # Whose it is, where the provider keeps that.
    token: str | None
    # Where its results are.
    paths: tuple[str, ...]
    # Why it was not, or not wholly, done.
    failure: Failure | None


class BatchApi:
    path: ClassVar[str]
    most_requests: ClassVar[int]
    most_bytes: ClassVar[int]
    keeps_tokens: ClassVar[bool]
    # What a file of requests begins with, has between them, and ends with.
    framing: ClassVar[tuple[bytes, bytes, bytes]]
    _cursor: ClassVar[str]

    def __init__(self, model: Model) -> None:
        self._exchange, self._endpoint = model.transport.exchange, f"/v1{model.wire.path}"

    def entry(self, custom_id: str, request: Json) -> Json:
        raise NotImplementedError

    async def prepare(self, requests: IO[bytes], token: str) -> Json:
        """What `create` needs. This part costs nothing, and may be repeated."""
        raise NotImplementedError

    def remote(self, body: Json) -> Remote:
        raise NotImplementedError

    def outcome(self, line: Json) -> tuple[int, Json] | None:
        """A result's HTTP status and body; None for a request that was never run."""
        raise NotImplementedError

    async def create(self, prepared: Json) -> Remote:
        return self._read(await self._exchange("POST", self.path, **prepared))

    async def look_up(self, remote_id: str) -> Remote:
        return self._read(await self._exchange("GET", f"{self.path}/{remote_id}"))

    async def download(self, remote: Remote, into: IO[bytes]) -> None:
        for path in remote.paths:
            await self._exchange("GET", path, into)
            into.write(b"\n")

    async def since(self, earliest: float) -> AsyncIterator[Remote]:
        """The newest first."""
        params = {"limit": "100"}
        while True:
            page = await self._exchange("GET", self.path, params=params)
            if not isinstance(page.get("data"), list):
                raise Failure("Server", f"the list of batches is no list: {page!r:.200}")
            for remote in map(self._read, page["data"]):
                if remote.created_at < earliest:
                    return
                params[self._cursor] = remote.id
                yield remote
            if not (page.get("has_more") and page["data"]):
                return

    def _read(self, body: Json) -> Remote:
        try:
            return self.remote(body)
        except (AttributeError, LookupError, TypeError, ValueError):
            raise Failure("Server", f"the reply is no batch: {body!r:.200}", uncertain=True) from None


class OpenAiBatches(BatchApi):
    path, _cursor = "/batches", "after"
    most_requests, most_bytes, keeps_tokens = 50_000, 190_000_000, True
    framing = b"", b"\n", b"\n"

    def entry(self, custom_id: str, request: Json) -> Json:
        return {"custom_id": custom_id, "method": "POST", "url": self._endpoint, "body": request}

    async def prepare(self, requests: IO[bytes], token: str) -> Json:
        form = aiohttp.FormData({"purpose": "batch"})
        form.add_field("file", requests, filename=f"batchrun-{token}.jsonl")
        uploaded = await self._exchange("POST", "/files", data=form)
        body = {"input_file_id": uploaded.get("id"), "endpoint": self._endpoint, "completion_window": "24h"}
        return {"json": body | {"metadata": {"batchrun": token}}}

    def remote(self, body: Json) -> Remote:
        status, failure = body["status"], None
        if status == "failed":
            errors = (body.get("errors") or {}).get("data") or [{}]
            kind = "RateLimit" if errors[0].get("code") == "token_limit_exceeded" else "Fatal"
            failure = Failure(
                kind, f"the provider turned batch {body['id']} down: {errors[0].get('message')}"
            )
        elif status == "cancelled":
            failure = _cancelled(body["id"])
        return Remote(
            body["id"],
            body["created_at"],
            (body.get("request_counts") or {}).get("total", 0),
            status in ("completed", "failed", "expired", "cancelled"),
            (body.get("metadata") or {}).get("batchrun"),
            tuple(
                f"/files/{body[name]}/content"
                for name in ("output_file_id", "error_file_id")
                if body.get(name)
            ),
            failure,
        )

    def outcome(self, line: Json) -> tuple[int, Json] | None:
        if response := line.get("response"):
            return response["status_code"], response["body"]
        return (
            None
            if line["error"].get("code") in ("batch_expired", "batch_cancelled")
            else (200, {"error": line["error"]})
        )


class AnthropicBatches(BatchApi):
    path, _cursor = "/v1/messages/batches", "after_id"
    most_requests, most_bytes, keeps_tokens = 100_000, 250_000_000, False
    framing = b'{"requests":[', b",", b"]}"

    def entry(self, custom_id: str, request: Json) -> Json:
        return {"custom_id": custom_id, "params": request}

    async def prepare(self, requests: IO[bytes], token: str) -> Json:
        return {"data": requests, "headers": JSON_TYPE}

    def remote(self, body: Json) -> Remote:
        counts, remote_id = body["request_counts"], body["id"]
        return Remote(
            remote_id,
            datetime.fromisoformat(body["created_at"]).timestamp(),
            sum(counts.values()),
            body["processing_status"] == "ended",
            None,
            # Not `results_url`: the key goes to no address that a reply names.
            (f"{self.path}/{remote_id}/results",),
            _cancelled(remote_id) if counts.get("canceled") else None,
        )

    def outcome(self, line: Json) -> tuple[int, Json] | None:
        result = line["result"]
        if result["type"] == "errored":
            return _STATUSES.get(result["error"]["error"]["type"], 500), result["error"]
        return (200, result["message"]) if result["type"] == "succeeded" else None


def _cancelled(remote_id: str) -> Failure:
    return Failure("Fatal", f"batch {remote_id} was cancelled at the provider")


def batch_api(model: Model) -> BatchApi:
    return (AnthropicBatches if model.endpoint.protocol == "messages" else OpenAiBatches)(model)
