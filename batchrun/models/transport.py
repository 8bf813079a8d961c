"""HTTP to one model server."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

import aiohttp
from yarl import URL

from .. import __version__, jsontext
from ..errors import Failure
from ..policy.classify import classify_reply
from ..policy.exceptions import classify_exception
from .credentials import Credentials
from .network import kept_alive_socket, proxy_for, tls_context
from .sse import EventParser, LineParser
from .wire import Stream

CONNECT_TIMEOUT = 10.0
# For files, whose transfer has no deadline as a whole.
SILENCE_TIMEOUT = 300.0
# How long the end of a body is awaited after its last event. Only then can the connection be used again.
CLOSING_TIMEOUT = 0.25
# In bytes. The longest answers, streamed a token at a time, take about a third of it.
REPLY_LIMIT = 128_000_000
JSON_TYPE = {"Content-Type": "application/json"}
_USER_AGENT = {"User-Agent": f"batchrun/{__version__}"}
_POST_HEADERS = _USER_AGENT | JSON_TYPE


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    # The JSON of a 200, and the bytes of anything else.
    body: Any

    @property
    def is_unauthorized(self) -> bool:
        # AWS answers an expired token with 403.
        return self.status == 401 or (self.status == 403 and b"expired" in self.body.lower())


class Transport:
    def __init__(self, base_url: str, path: str, credentials: Credentials) -> None:
        base = URL(base_url)
        # The address may be given with the start of the path, or all of it.
        root = base.path.rstrip("/").removesuffix(path).removesuffix(path.rpartition("/")[0])
        self._root, self._query = base.with_path(root), base.query
        self.url, self._path = self._address(path), path
        # Never the session's own headers: aiohttp sends those to a proxy too, outside the tunnel.
        self._credentials = credentials
        self._proxy = proxy_for(base_url)
        is_secure = "https" in (base.scheme, self._proxy.scheme if self._proxy else None)
        self._tls = tls_context() if is_secure else None
        self._session: aiohttp.ClientSession | None = None

    def _address(self, path: str) -> URL:
        return self._root.with_path(self._root.path.rstrip("/") + path).with_query(self._query)

    def url_for(self, path: str) -> URL:
        """Of any protocol's path. Only Anthropic's has the /v1 in it."""
        if path.startswith("/v1/") == self._path.startswith("/v1/"):
            return self._address(path)
        return self.beside_v1("/v1" + path.removeprefix("/v1"))

    def beside_v1(self, path: str) -> URL:
        root = self._root.path.rstrip("/").removesuffix("/v1")
        return self._root.with_path(root + path).with_query(self._query)

    def _open(self) -> aiohttp.ClientSession:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self._tls or True, socket_factory=kept_alive_socket),
            # The attempt's own deadline bounds the rest.
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT),
            cookie_jar=aiohttp.DummyCookieJar(),
            proxy=self._proxy,
        )
        return self._session

    async def post(
        self,
        body: Any,
        stream: Stream | None = None,
        idle_timeout: float = 0,
        url: URL | None = None,
        headers: dict[str, str] | None = None,
        *,
        may_renew: bool = True,
    ) -> Response:
        """Raises Failure if there is no reply. Every call comes this way, so it is written to be cheap."""
        if (identity := self._credentials.headers) is None:
            identity = await self._credentials.renew(None)
        request = (self._session or self._open()).request(
            "POST",
            url or self.url,
            data=aiohttp.BytesPayload(jsontext.encode(body)),
            headers=_POST_HEADERS | identity | headers if headers else _POST_HEADERS | identity,
            allow_redirects=False,
        )
        try:
            if stream:
                reply, content = await _follow(request, stream, idle_timeout)
            else:
                reply = await request
                try:
                    # A short reply has come whole with its headers.
                    content = _buffered(reply) if reply.content.is_eof() else await _read(reply)
                finally:
                    reply.release()
        except (aiohttp.ClientError, OSError) as error:
            raise self._lost(error) from None
        if reply.status == 200:
            return Response(200, reply.headers, _parsed(content) if isinstance(content, bytes) else content)
        response = Response(reply.status, reply.headers, content)
        if may_renew and response.is_unauthorized and await self._renewed(identity):
            return await self.post(body, stream, idle_timeout, url, headers, may_renew=False)
        return response

    async def _renewed(self, stale: dict[str, str]) -> dict[str, str] | None:
        """None if there is no other key to try."""
        renewed = await self._credentials.renew(stale) if self._credentials.can_renew else stale
        return None if renewed == stale else renewed

    async def exchange(
        self, method: str, path: str | URL, into: IO[bytes] | None = None, **options: Any
    ) -> Any:
        """Any other request to this server. Returns its JSON, or writes its body `into` a file."""
        if (identity := self._credentials.headers) is None:
            identity = await self._credentials.renew(None)
        response = await self._exchange(method, path, into, identity, options)
        if response.is_unauthorized and (renewed := await self._renewed(identity)):
            if "data" in options:
                # The upload has been read to its end, so the caller has to make it again.
                raise Failure("Transient", "the key expired, and has been renewed", unsent=True)
            response = await self._exchange(method, path, into, renewed, options)
        if into and response.status == 200:
            return None
        with contextlib.suppress(ValueError, RecursionError):
            if response.status < 300 and isinstance(body := jsontext.loads(response.body), dict):
                return body
        raise classify_reply(*response, time.time())

    async def _exchange(
        self,
        method: str,
        path: str | URL,
        into: IO[bytes] | None,
        identity: dict[str, str],
        options: dict[str, Any],
    ) -> Response:
        session = self._session or self._open()
        options = options | {
            "timeout": aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT, sock_read=SILENCE_TIMEOUT),
            "headers": _USER_AGENT | identity | options.get("headers", {}),
        }
        url = path if isinstance(path, URL) else self._address(path)
        try:
            async with session.request(method, url, allow_redirects=False, **options) as response:
                if into and response.status == 200:
                    async for chunk in response.content.iter_any():
                        into.write(chunk)
                    return Response(200, response.headers, b"")
                return Response(response.status, response.headers, await _read(response))
        except (aiohttp.ClientError, OSError) as error:
            raise self._lost(error) from None

    def _lost(self, error: Exception) -> Failure:
        failure = classify_exception(error, time.time())
        failure.traceback = None
        way = f"{self.url.origin()}" + (f" through the proxy {self._proxy.origin()}" if self._proxy else "")
        if isinstance(error, aiohttp.ClientSSLError):
            message = f"no secure connection to {way}: {error.os_error}"
            if isinstance(error, aiohttp.ClientConnectorCertificateError):
                remedy = "To trust a private authority, name its certificate in SSL_CERT_FILE"
                return Failure("Fatal", f"{message}. {remedy}", unsent=True)
            # A busy or restarting server breaks off handshakes, too.
            return Failure("Connection", message, unsent=True)
        if isinstance(error, aiohttp.ClientHttpProxyError):
            message = f"cannot connect to {way}: HTTP {error.status} {error.message}"
            if error.status >= 500 or error.status in (408, 429):
                return Failure("Connection", message, unsent=True)
            return Failure("Fatal", f"{message}. Check HTTPS_PROXY, and its user and password", unsent=True)
        if failure.unsent:
            reason = getattr(error, "strerror", None) or "no answer"
            reason = "connection refused" if "Connect call failed" in reason else reason
            failure.message = f"cannot connect to {way}: {reason}"
        return failure

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None


def _parsed(content: bytes) -> Any:
    try:
        return jsontext.loads_reply(content)
    except ValueError, RecursionError:
        return content


def _check_size(response: aiohttp.ClientResponse) -> None:
    if response.content.total_bytes > REPLY_LIMIT:
        message = f"the reply is over {REPLY_LIMIT:,} bytes; set task.params.max_tokens"
        raise Failure("Limit", message, uncertain=True)


def _buffered(response: aiohttp.ClientResponse) -> bytes:
    _check_size(response)
    return response.content.read_nowait()


async def _next_chunk(response: aiohttp.ClientResponse) -> bytes:
    _check_size(response)
    return await response.content.readany()


async def _read(response: aiohttp.ClientResponse) -> bytes:
    chunks = []
    while not response.content.at_eof():
        chunks.append(await _next_chunk(response))
    return b"".join(chunks)


async def _follow(request: Any, stream: Stream, idle_timeout: float) -> tuple[aiohttp.ClientResponse, Any]:
    """Keep-alives are not progress, so the socket's own timeout would never notice a stall."""
    clock = asyncio.get_running_loop().time
    watch = asyncio.timeout(idle_timeout)
    try:
        async with watch, request as response:
            if response.status != 200 or response.content_type in ("application/json", "text/html"):
                return response, await _read(response)
            parser = LineParser() if response.content_type == "application/x-ndjson" else EventParser()
            while not stream.is_over:
                chunk = await _next_chunk(response)
                events = parser.feed(chunk or b"\n\n")
                progress = [stream.feed(jsontext.loads(data)) for data in events if data.startswith(b"{")]
                if any(progress):
                    watch.reschedule(None if stream.is_thinking else clock() + idle_timeout)
                if not chunk or b"[DONE]" in events:
                    break
            watch.reschedule(None)
            with contextlib.suppress(aiohttp.ClientError, OSError):
                async with asyncio.timeout(CLOSING_TIMEOUT):
                    await response.content.wait_eof()
        body = stream.body()
    except TimeoutError:
        if not watch.expired():
            raise
        raise Failure(
            "Timeout", f"the stream made no progress for {idle_timeout:g}s", uncertain=True
        ) from None
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise Failure("Connection", f"the stream is malformed: {error!r}", uncertain=True) from None
    if body is None:
        raise Failure("Connection", "the stream ended before the reply did", uncertain=True)
    return response, body
