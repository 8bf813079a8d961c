"""The gateway: a server on loopback that takes an agent's model calls, as its provider would.

It only speaks HTTP. What becomes of a request is up to whoever holds the token that it came with.
"""

import asyncio
import contextlib
import secrets
import select
import socket
from collections.abc import Callable, Iterator

from aiohttp import web

from .. import jsontext
from .exchange import Exchange, StreamEvents, WholeReply, error_reply

# By how the path ends, since SDKs differ in whether the address or the path has the /v1.
_PROTOCOLS = {"/chat/completions": "chat", "/responses": "responses", "/messages": "messages"}
# These choose features. Any other header could choose an account, and the job's own settings do that.
_FORWARDED_HEADERS = ("anthropic-beta", "anthropic-version", "openai-beta")
_KEY_HEADERS = ("authorization", "x-api-key", "api-key")


class Gateway:
    def __init__(self) -> None:
        self._takers: dict[str, Callable[[Exchange], None]] = {}
        self._socket: socket.socket | None = None
        self._starting: asyncio.Task[asyncio.Server] | None = None

    async def start(self) -> str:
        """Returns its address. It is started once, on the run's event loop."""
        if not (self._starting and self._socket):
            self._socket = socket.create_server(("127.0.0.1", 0))
            self._http = web.Server(self._handle, access_log=None, handler_cancellation=True)
            listening = asyncio.get_running_loop().create_server(self._http, sock=self._socket, backlog=4096)
            self._starting = asyncio.create_task(listening)
        await asyncio.shield(self._starting)
        return f"http://127.0.0.1:{self._socket.getsockname()[1]}"

    @contextlib.contextmanager
    def token(self, take: Callable[[Exchange], None]) -> Iterator[str]:
        """A key that works until this ends. `take` is given each request that comes with it."""
        token = f"sk-batchrun-{secrets.token_hex(24)}"
        self._takers[token] = take
        try:
            yield token
        finally:
            del self._takers[token]

    @property
    def has_unanswered_caller(self) -> bool:
        """Whether a connection waits to be accepted. Any thread may ask."""
        waiting = select.poll()
        with contextlib.suppress(ValueError):  # It has just been closed.
            if self._socket:
                waiting.register(self._socket, select.POLLIN)
        return bool(waiting.poll(0))

    async def close(self) -> None:
        if self._starting:
            (await self._starting).close()
            self._http.pre_shutdown()
            await self._http.shutdown(0.1)
            self._starting = None

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        keys = (request.headers.get(name, "").rpartition(" ")[2] for name in _KEY_HEADERS)
        if not (token := next((key for key in keys if key in self._takers), None)):
            return _whole(_NO_LIVE_TOKEN)
        path = request.path.rstrip("/")
        protocol = next((name for ending, name in _PROTOCOLS.items() if path.endswith(ending)), None)
        if request.method != "POST" or not protocol:
            return _whole(error_reply(404, f"it passes on only a POST to {', '.join(_PROTOCOLS)}"))
        try:
            body = jsontext.loads_reply(await request.content.read())
        except ValueError, RecursionError:
            body = None
        if not isinstance(body, dict):
            return _whole(error_reply(400, "the request's body must be a JSON object"))
        if body.get("background"):
            return _whole(error_reply(400, "a reply that is fetched later has no price. Remove `background`"))
        if token not in self._takers:
            return _whole(_NO_LIVE_TOKEN)
        headers = {name: request.headers[name] for name in _FORWARDED_HEADERS if name in request.headers}
        exchange = Exchange(protocol, body, headers)
        self._takers[token](exchange)
        try:
            return await _answer(request, exchange)
        except asyncio.CancelledError, ConnectionError:
            exchange.is_dropped = True
            return web.Response(status=499)


_NO_LIVE_TOKEN = error_reply(401, "that key belongs to no attempt that is running")


async def _answer(request: web.BaseRequest, exchange: Exchange) -> web.StreamResponse:
    if isinstance(part := await exchange.parts.get(), WholeReply):
        return _whole(part)
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    while isinstance(part, StreamEvents):
        await response.write(part.data)
        if part.is_last:
            return response
        part = await exchange.parts.get()
    # It is too late for an error's status, and an SDK takes a stream that is merely closed for a whole one.
    if request.transport:
        request.transport.abort()
    return response


def _whole(reply: WholeReply) -> web.Response:
    # batchrun has done the retrying, and the SDKs obey this header.
    headers = None if reply.status == 200 else {"x-should-retry": "false"}
    return web.Response(
        status=reply.status, body=reply.body, headers=headers, content_type="application/json"
    )
