"""OpenAI's embeddings protocol, and Ollama's own API in its place.

On /v1, Ollama cuts a long text and embeds what is left. Only /api/embed can be told to refuse it instead.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from ..errors import Failure
from ..limits.concurrency import Hosting
from . import ollama
from .forms import Form
from .model import Model
from .prices import Usage
from .transport import Response
from .wire import Json, Reply, ToolSpec, Wire, count


class Embeddings(Wire):
    path, batch_api = "/embeddings", "openai"

    def request(self, system: str, messages: list[Json], *, shares_system: bool) -> Json:
        """One row's request. That is what its reply is stored under, whatever it is packed with."""
        return self.request_for(messages[0]["content"])

    def request_for(self, texts: str | list[str]) -> Json:
        # Base64 takes under half the bytes of numbers as text. A server may ignore it, or refuse it.
        return {"encoding_format": "base64", **self.body, "input": texts}

    def opening_parts(self, request: Json) -> list[Json]:
        return []

    def usage(self, usage: Json, body: Json) -> Usage:
        return Usage(count(usage, "prompt_tokens") or count(usage, "total_tokens"))

    def read(self, body: Json, reply: Reply) -> bool:
        # Gemini leaves out an index of 0.
        reply.vectors = [(entry.get("index") or 0, entry.get("embedding")) for entry in body["data"]]
        return True


def in_order(reply: Reply, texts: int) -> list[Any]:
    """A vector for each text, as the server wrote it. Raises Failure unless each text has just one."""
    if reply.failure:
        raise reply.failure
    if len(reply.vectors) != texts:
        raise Failure("Invalid", f"the reply has {len(reply.vectors)} vectors, and {texts} were asked for")
    by_index = {index: vector for index, vector in reply.vectors if type(index) is int}
    try:
        return [by_index[index] for index in range(texts)]
    except KeyError as missing:
        raise Failure("Invalid", f"the reply has no vector with the index {missing}") from None


class EmbeddingModel(Model):
    wire: Embeddings
    # None until the server has been asked.
    _is_ollama: bool | None = None

    def _make_wire(self, tools: Sequence[ToolSpec]) -> None:
        self.wire, self.form = Embeddings(self.deployment, self._settings.params or {}, None, ()), Form()

    async def _post(self, request: Json, streamed: bool) -> Response:
        if self._is_ollama is None:
            self._is_ollama = await self._finds_ollama()
        if self._is_ollama:
            url = self.transport.beside_v1("/api/embed")
            native = await self.transport.post(_for_ollama(request), url=url)
            if response := ollama.translated(native, _from_ollama):
                return response
            self._is_ollama = False
        return await self.transport.post(request)

    async def _finds_ollama(self) -> bool:
        """Nothing in its replies on /v1 tells it from another server, so a nameless server is asked."""
        deployment = self.deployment
        if deployment.provider_name not in (None, "openai") or deployment.hosting is Hosting.PROVIDER:
            return deployment.provider_name == "ollama"
        try:
            return "version" in await self.transport.exchange("GET", self.transport.beside_v1("/api/version"))
        except Failure as failure:
            if failure.type in ("Connection", "Timeout") or failure.status == 503:
                raise
            return False


def _for_ollama(request: Json) -> Json:
    top_level = {"model", "input", "dimensions", "keep_alive", "truncate"}
    options = {name: request[name] for name in request.keys() - {*top_level, "encoding_format", "options"}}
    with contextlib.suppress(TypeError):
        options |= request.get("options", {})
    return {"truncate": False, "options": options} | {
        name: request[name] for name in request.keys() & top_level
    }


def _from_ollama(body: Json) -> Json:
    data = [{"index": index, "embedding": vector} for index, vector in enumerate(body["embeddings"])]
    return {"data": data, "usage": {"prompt_tokens": body.get("prompt_eval_count")}}
