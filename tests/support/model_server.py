"""A model server on loopback, whose replies a test scripts and whose calls it counts."""

import asyncio
import inspect
import json
import socket
import threading
import time
from collections import Counter
from dataclasses import dataclass, replace

from aiohttp import web
from protocols import EVENTS, WHOLE, Say, framed


def completion(text, finish_reason="stop", **message):
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 1,
        "model": "m",
        "choices": [
            {
                "index": 0,
                "finish_reason": finish_reason,
                "message": {"role": "assistant", "content": text, **message},
            }
        ],
        "usage": {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 12},
    }


def error(status, message="it went wrong", headers=None, **fields):
    return web.json_response({"error": {"message": message, **fields}}, status=status, headers=headers)


@dataclass
class Call:
    body: dict
    headers: dict
    path: str
    at: float
    # How many times this prompt has come, this one included.
    repeat: int
    request: web.Request

    @property
    def prompt(self):
        return first_prompt(self.body)

    @property
    def protocol(self):
        return {"completions": "chat", "chat": "ollama"}.get(
            last := self.request.path.rpartition("/")[2], last
        )

    @property
    def messages(self):
        return self.body.get("messages") or self.body["input"]

    @property
    def results(self):
        """What the tools gave, in any protocol."""
        blocks = [
            part
            for m in self.messages
            for part in (m["content"] if isinstance(m.get("content"), list) else [m])
        ]
        kinds = ("tool", "tool_result", "function_call_output")
        return [b.get("output") or b["content"] for b in blocks if b.get("type", b.get("role")) in kinds]

    @property
    def format(self):
        """How structured output is asked for, in any protocol."""
        section = self.body.get("text") or self.body.get("output_config") or {}
        return self.body.get("response_format") or section.get("format") or {}

    @property
    def wants_logprobs(self):
        if self.protocol == "responses":
            return "message.output_text.logprobs" in self.body.get("include", ())
        return self.body.get("logprobs") is True

    def whole(self, say):
        say = say if self.wants_logprobs else replace(say, logprobs=[])
        return WHOLE[self.protocol](say, len(self.messages))

    def events(self, say):
        return list(EVENTS[self.protocol](self.whole(say)))

    async def stream(self, events):
        if self.protocol == "ollama":
            lines = "".join(f"{json.dumps(event)}\n" for event in events)
            return web.Response(text=lines, content_type="application/x-ndjson")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(self.request)
        await response.write(b"".join(map(framed, events)))
        return response


def as_openai(call, answer):
    """A model of OpenAI's that does not reason, with the refusals that are reported of it."""
    if "reasoning.encrypted_content" in call.body.get("include", ()):
        return error(400, "Encrypted content is not supported with this model.", param="include")
    wanted = call.format.get("json_schema", call.format)
    if wanted.get("strict") and "\\" in json.dumps(wanted["schema"], ensure_ascii=False):
        problem = '" is not allowed in string literals for structured outputs (strict=true)'
        return error(400, f"Invalid schema for response_format 'output': {problem}", param="response_format")
    return answer


def as_ollama(call, answer, context=100):
    """As Ollama 0.24 does: a prompt that is too long is cut in silence, unless /api/chat is told not to."""
    if call.protocol == "chat":
        body = call.whole(answer)
        if call.body.get("stream"):
            marked = {"system_fingerprint": "fp_ollama"}
            return call.stream([e if e == "[DONE]" else e | marked for e in call.events(answer)])
        return body | {"system_fingerprint": "fp_ollama"}
    if len(call.prompt) > context and call.body.get("truncate") is call.body.get("shift") is False:
        return web.json_response({"error": "the input length exceeds the context length"}, status=400)
    return answer


def first_prompt(body):
    return next(m["content"] for m in body.get("messages") or body["input"] if m.get("role") == "user")


class ModelServer:
    """`reply(call)` returns text, a Say, a JSON body or a response, and may be async."""

    def __init__(self):
        self.reply = lambda call: f"re: {call.prompt}"
        self.calls = []
        self.prompts = Counter()
        self.busy = self.peak = 0
        # Bound for good, so that while the server is down nothing else can take its port.
        self._reserved = self._bind(0)
        self.port = self._reserved.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self._loop = asyncio.new_event_loop()
        self._runner = None
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self.start()

    def routes(self):
        return []

    def _bind(self, port):
        bound = socket.socket()
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        bound.bind(("127.0.0.1", port))
        return bound

    def start(self):
        async def start():
            app = web.Application(client_max_size=2**27)
            app.add_routes(self.routes())
            app.router.add_post("/{path:.*}", self._handle)
            self._runner = web.AppRunner(
                app, access_log=None, shutdown_timeout=0.01, handler_cancellation=True
            )
            await self._runner.setup()
            self._listening = self._bind(self.port)
            await web.SockSite(self._runner, self._listening, backlog=1024).start()

        asyncio.run_coroutine_threadsafe(start(), self._loop).result()

    def stop(self):
        async def stop(runner):
            # A connection reaches aiohttp a few turns of the loop after it is accepted. One that is still on
            # its way would be neither answered nor closed, so no more are accepted, and those arrive first.
            self._loop.remove_reader(self._listening)
            for _ in range(5):
                await asyncio.sleep(0)
            await runner.cleanup()

        if runner := self._runner:
            self._runner = None
            asyncio.run_coroutine_threadsafe(stop(runner), self._loop).result()

    def close(self):
        self.stop()
        self._reserved.close()
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _handle(self, request):
        body = await request.json()
        prompt = str(first_prompt(body))
        self.prompts[prompt] += 1
        call = Call(
            body, dict(request.headers), request.path_qs, time.monotonic(), self.prompts[prompt], request
        )
        self.calls.append(call)
        self.busy += 1
        self.peak = max(self.peak, self.busy)
        try:
            reply = self.reply(call)
            reply = await reply if inspect.isawaitable(reply) else reply
        finally:
            self.busy -= 1
        if isinstance(reply, web.StreamResponse):
            return reply
        reply = Say(reply) if isinstance(reply, str) else reply
        if isinstance(reply, Say) and body.get("stream"):
            return await call.stream(call.events(reply))
        return web.json_response(call.whole(reply) if isinstance(reply, Say) else reply)

    def script(self, *turns):
        """Each conversation gets the turn whose number is that of the tool results so far."""
        self.reply = lambda call: turns[min(len(call.results), len(turns) - 1)]

    def task(self, **more):
        return {"prompt": "{{ text }}", "model": "m", "base_url": self.url, **more}
