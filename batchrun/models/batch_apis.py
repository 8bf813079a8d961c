"""OpenAI Batch and Anthropic Message Batches."""

import re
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
    # What the provider keeps of its requests and results until we delete it.
    files: tuple[str, ...]


class Prepared(NamedTuple):
    # For the request that creates the batch.
    options: Json
    # What has been uploaded for it.
    files: tuple[str, ...] = ()


class QueueFull(Failure):
    """The submission would pass the limit on the tokens that may wait at the provider."""

    @property
    def most_tokens(self) -> int | None:
        found = re.search(r"Limit: (\d[\d,]*)", self.message)
        return int(found[1].replace(",", "")) if found else None


class BatchApi:
    path: ClassVar[str]
    most_requests: ClassVar[int]
    most_bytes: ClassVar[int]
    keeps_tokens: ClassVar[bool]
    # What a file of requests begins with, has between them, and ends with.
    framing: ClassVar[tuple[bytes, bytes, bytes]]
    _cursor: ClassVar[str]

    def __init__(self, model: Model) -> None:
        self._exchange, self._path = model.transport.exchange, f"/v1{model.wire.path}"

    def entry(self, custom_id: str, request: Json) -> Json:
        raise NotImplementedError

    async def prepare(self, requests: IO[bytes], token: str) -> Prepared:
        """What `create` needs. This part costs nothing, and may be repeated."""
        raise NotImplementedError

    def remote(self, body: Json) -> Remote:
        raise NotImplementedError

    def outcome(self, line: Json) -> tuple[int, Json] | None:
        """A result's HTTP status and body; None for a request that was never run."""
        raise NotImplementedError

    async def create(self, prepared: Prepared) -> Remote:
        try:
            return self._read(await self._exchange("POST", self.path, **prepared.options))
        except Failure as failure:
            # OpenAI takes such a batch and fails it later, but Azure turns it down at once.
            if not failure.uncertain and re.search("enqueued token", failure.message, re.IGNORECASE):
                raise QueueFull("RateLimit", failure.message) from None
            raise

    async def delete(self, path: str) -> None:
        await self._exchange("DELETE", path)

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
                raise Failure("Server", f"the list of batches is no list: {page!r}")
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
        except AttributeError, LookupError, TypeError, ValueError:
            raise Failure("Server", f"the reply is no batch: {body!r}", uncertain=True) from None


class OpenAiBatches(BatchApi):
    path, _cursor = "/batches", "after"
    most_requests, most_bytes, keeps_tokens = 50_000, 190_000_000, True
    framing = b"", b"\n", b"\n"

    def entry(self, custom_id: str, request: Json) -> Json:
        return {"custom_id": custom_id, "method": "POST", "url": self._path, "body": request}

    async def prepare(self, requests: IO[bytes], token: str) -> Prepared:
        form = aiohttp.FormData({"purpose": "batch"})
        form.add_field("file", requests, filename=f"batchrun-{token}.jsonl")
        uploaded = await self._exchange("POST", "/files", data=form)
        body = {"input_file_id": uploaded.get("id"), "endpoint": self._path, "completion_window": "24h"}
        return Prepared({"json": body | {"metadata": {"batchrun": token}}}, _files(uploaded, "id"))

    def remote(self, body: Json) -> Remote:
        status, failure = body["status"], None
        if status == "failed":
            errors = (body.get("errors") or {}).get("data") or [{}]
            message = f"the provider turned batch {body['id']} down: {errors[0].get('message')}"
            is_full = errors[0].get("code") == "token_limit_exceeded"
            failure = QueueFull("RateLimit", message) if is_full else Failure("Fatal", message)
        elif status == "cancelled":
            failure = _cancelled(body["id"])
        return Remote(
            body["id"],
            body["created_at"],
            (body.get("request_counts") or {}).get("total", 0),
            status in ("completed", "failed", "expired", "cancelled"),
            (body.get("metadata") or {}).get("batchrun"),
            tuple(f"{path}/content" for path in _files(body, "output_file_id", "error_file_id")),
            failure,
            _files(body, "input_file_id", "output_file_id", "error_file_id"),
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

    async def prepare(self, requests: IO[bytes], token: str) -> Prepared:
        return Prepared({"data": requests, "headers": JSON_TYPE})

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
            (f"{self.path}/{remote_id}",),
        )

    def outcome(self, line: Json) -> tuple[int, Json] | None:
        result = line["result"]
        if result["type"] == "errored":
            return _STATUSES.get(result["error"]["error"]["type"], 500), result["error"]
        return (200, result["message"]) if result["type"] == "succeeded" else None


def _files(body: Json, *fields: str) -> tuple[str, ...]:
    return tuple(f"/files/{body[field]}" for field in fields if body.get(field))


def _cancelled(remote_id: str) -> Failure:
    return Failure("Fatal", f"batch {remote_id} was cancelled at the provider")


def batch_api(model: Model) -> BatchApi:
    assert model.wire.batch_api, "a Model refuses `via: batch` for a protocol that has none"
    return {"openai": OpenAiBatches, "anthropic": AnthropicBatches}[model.wire.batch_api](model)
