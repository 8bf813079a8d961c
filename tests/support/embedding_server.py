"""A server of embeddings on loopback, with OpenAI's batch API and, if a test asks, Ollama's own."""

import base64
import inspect
import struct
import zlib
from collections import Counter

from aiohttp import web
from batch_server import BatchServer


def vector_of(text):
    """32-bit floats hold these exactly."""
    return [float(len(text)), float(zlib.crc32(text.encode()) % 100_000), 0.5]


def embeddings(texts, vector=vector_of, encoding=None):
    """The last comes first, so that a client has to go by the index. A word is a token."""
    data = []
    for index, numbers in enumerate(map(vector, texts)):
        if encoding == "base64":
            numbers = base64.b64encode(struct.pack(f"<{len(numbers)}f", *numbers)).decode()
        data.insert(0, {"object": "embedding", "index": index, "embedding": numbers})
    tokens = sum(len(text.split()) for text in texts)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": "m", "data": data, "usage": usage}


class EmbeddingServer(BatchServer):
    """`instead(texts)` may give another reply than the usual one, and may be async."""

    def __init__(self):
        self.vector, self.instead = vector_of, lambda texts: None
        # The body of each request, and how often each text has been answered in the usual way.
        self.requests, self.embedded = [], Counter()
        # As Ollama, the characters that it takes of a text.
        self.ollama_context = None
        super().__init__()

    @property
    def sizes(self):
        return [len(request["input"]) for request in self.requests]

    def routes(self):
        own = [web.post("/v1/embeddings", self._embed), web.post("/api/embed", self._embed_as_ollama)]
        return [*own, web.get("/api/version", self._version), *super().routes()]

    async def _embed(self, request):
        self.requests.append(body := await request.json())
        reply = self.instead(body["input"])
        reply = await reply if inspect.isawaitable(reply) else reply
        if reply is None:
            self.embedded.update(body["input"])
            texts = [text[: self.ollama_context] for text in body["input"]]
            reply = embeddings(texts, self.vector, body.get("encoding_format"))
        return reply if isinstance(reply, web.StreamResponse) else web.json_response(reply)

    async def _version(self, request):
        if not self.ollama_context:
            raise web.HTTPNotFound
        return web.json_response({"version": "0.24.0"})

    async def _embed_as_ollama(self, request):
        if not self.ollama_context:
            raise web.HTTPNotFound
        self.requests.append(body := await request.json())
        texts = [text[: self.ollama_context] for text in body["input"]]
        if texts != body["input"] and body.get("truncate") is False:
            return web.json_response({"error": "the input length exceeds the context length"}, status=400)
        return web.json_response(
            {"embeddings": list(map(self.vector, texts)), "prompt_eval_count": len(texts)}
        )

    def _result(self, entry):
        assert entry["url"] == "/v1/embeddings"
        self.submitted[text := entry["body"]["input"]] += 1
        body = embeddings([text], self.vector, entry["body"].get("encoding_format"))
        return {
            "custom_id": entry["custom_id"],
            "response": {"status_code": 200, "body": body},
            "error": None,
        }

    def task(self, **more):
        return {"embed": "{{ text }}", "model": "m", "base_url": self.url, **more}
