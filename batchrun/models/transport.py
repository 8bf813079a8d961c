"""HTTP to one model server."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from typing import IO, Any

import aiohttp
from yarl import URL

from .. import __version__, jsontext
from ..errors import Failure
from ..policy.classify import classify_reply
from ..policy.exceptions import classify_exception
from .events import EventParser
from .network import proxy_for, tls_context
from .wire import Stream

CONNECT_TIMEOUT = 10.0
# For files, whose transfer has no deadline as a whole.
SILENCE_TIMEOUT = 300.0
# How long the end of a body is awaited after its last event. Only then can the connection be used again.
CLOSING_TIMEOUT = 0.25
# In bytes. The longest answers, streamed a token at a time, take about a third of it.
REPLY_LIMIT = 128_000_000
JSON_TYPE = {"Content-Type": "application/json"}


class Transport:
    def __init__(self, base_url: str, path: str, headers: Mapping[str, str]) -> None:
        base = URL(base_url)
        # The address may be given with the start of the path, or all of it.
        root = base.path.rstrip("/").removesuffix(path).removesuffix(path.rpartition("/")[0])
        self._root, self._query = base.with_path(root), base.query
        self.url = self._address(path)
        # Never the session's own headers: aiohttp sends those to a proxy too, outside the tunnel.
        self._headers = {"User-Agent": f"batchrun/{__version__}", **headers}
        self._json_headers = self._headers | JSON_TYPE
        self._proxy = proxy_for(base_url)
        is_secure = "https" in (base.scheme, self._proxy and self._proxy.scheme)
        self._tls = tls_context() if is_secure else None
        self._session: aiohttp.ClientSession | None = None

    def _address(self, path: str) -> URL:
        return self._root.with_path(self._root.path.rstrip("/") + path).with_query(self._query)

    def _open(self) -> aiohttp.ClientSession:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self._tls or True),
            # The attempt's own deadline bounds the rest.
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT),
            cookie_jar=aiohttp.DummyCookieJar(),
            proxy=self._proxy,
        )
        return self._session

    async def post(
        self, body: Any, stream: Stream | None = None, idle_timeout: float = 0
    ) -> tuple[Any, Mapping[str, str]]:
        """The reply's JSON and headers. Raises Failure."""
        session = self._session or self._open()
        request = session.post(
            self.url, data=jsontext.encode(body), headers=self._json_headers, allow_redirects=False
        )
        try:
            if stream:
                response, content = await _follow(request, stream, idle_timeout)
            else:
                async with request as response:
                    content = await _read(response)
        except (aiohttp.ClientError, OSError) as error:
            raise self._lost(error) from None
        if response.status == 200:
            try:
                return jsontext.loads_reply(content) if isinstance(
                    content, bytes
                ) else content, response.headers
            except (ValueError, RecursionError):
                pass
        raise classify_reply(response.status, response.headers, content, time.time())

    async def exchange(self, method: str, path: str, into: IO[bytes] | None = None, **options: Any) -> Any:
        """Any other request to this server. Returns its JSON, or writes its body `into` a file."""
        session = self._session or self._open()
        options["timeout"] = aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT, sock_read=SILENCE_TIMEOUT)
        options["headers"] = self._headers | options.get("headers", {})
        try:
            async with session.request(
                method, self._address(path), allow_redirects=False, **options
            ) as response:
                if into and response.status == 200:
                    async for chunk in response.content.iter_any():
                        into.write(chunk)
                    return None
                content = await _read(response)
        except (aiohttp.ClientError, OSError) as error:
            raise self._lost(error) from None
        with contextlib.suppress(ValueError, RecursionError):
            if response.status < 300 and isinstance(body := jsontext.loads(content), dict):
                return body
        raise classify_reply(response.status, response.headers, content, time.time())

    def _lost(self, error: Exception) -> Failure:
        failure = classify_exception(error, time.time())
        failure.traceback = None
        way = f"{self.url.origin()}" + (f" through the proxy {self._proxy.origin()}" if self._proxy else "")
        if isinstance(error, aiohttp.ClientSSLError):
            is_untrusted = isinstance(error, aiohttp.ClientConnectorCertificateError)
            remedy = ". To trust a private authority, name its certificate in SSL_CERT_FILE" * is_untrusted
            return Failure("Fatal", f"no secure connection to {way}: {error.os_error}{remedy}", unsent=True)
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


async def _next_chunk(response: aiohttp.ClientResponse) -> bytes:
    if response.content.total_bytes > REPLY_LIMIT:
        message = f"the reply is over {REPLY_LIMIT:,} bytes; set task.params.max_tokens"
        raise Failure("Limit", message, uncertain=True)
    return await response.content.readany()


async def _read(response: aiohttp.ClientResponse) -> bytes:
    chunks = []
    while not response.content.at_eof():
        chunks.append(await _next_chunk(response))
    return b"".join(chunks)


async def _follow(request: Any, stream: Stream, idle_timeout: float) -> tuple[aiohttp.ClientResponse, Any]:
    """Keep-alives are not progress, so the socket's own timeout would never notice a stall."""
    parser, clock = EventParser(), asyncio.get_running_loop().time
    watch = asyncio.timeout(idle_timeout)
    try:
        async with watch, request as response:
            if response.status != 200 or response.content_type in ("application/json", "text/html"):
                return response, await _read(response)
            while not stream.is_over:
                chunk = await _next_chunk(response)
                events = parser.feed(chunk or b"\n\n")
                if sum(stream.feed(jsontext.loads(data)) for data in events if data.startswith(b"{")):
                    watch.reschedule(clock() + idle_timeout)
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
