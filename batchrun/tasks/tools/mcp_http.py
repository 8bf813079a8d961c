"""An MCP server that is reached over Streamable HTTP."""

import contextlib
import logging
import time
from collections.abc import AsyncIterator
from typing import Any

import httpx2
import mcp
from mcp import types
from mcp.client.streamable_http import streamable_http_client

from ... import jsontext
from ...errors import Failure
from ...job.mcp_entry import check_address
from ...job.request_headers import filled_in
from ...job.storable import OUTPUT_LIMIT
from ...job.task_settings import McpSettings
from ...models.network import proxy_for, tls_context
from ...policy.classify import classify_reply
from ...policy.exceptions import classify_exception
from .mcp import McpServer

CONNECT_TIMEOUT = 30.0
# Servers close an idle connection after five seconds or so, and an action sent just then would be in doubt.
_IDLE_TIME = 2.0
# The SDK gives these also to a reply that it could not read, and then the tool may have run.
_UNCLEAR_CODES = (types.CONNECTION_CLOSED, types.PARSE_ERROR, types.INVALID_REQUEST)

# What the SDK would print of a lost connection is told by the call that fails.
logging.getLogger("mcp.client.streamable_http").addHandler(logging.NullHandler())


class _ErrorReply(httpx2.RequestError):
    """The SDK would hide the status, but it hands on an error of this class as the cause of its own."""

    def __init__(self, response: httpx2.Response) -> None:
        super().__init__(f"HTTP {response.status_code}", request=response.request)
        self.response = response


def _method_of(request: httpx2.Request) -> str | None:
    return jsontext.loads(request.content).get("method") if request.method == "POST" else None


async def _raise_for_status(response: httpx2.Response) -> None:
    # An older server answers `server/discover` with an error, and the SDK then greets it the older way.
    if response.is_error and _method_of(response.request) not in (None, "server/discover"):
        await response.aread()
        raise _ErrorReply(response)


class HttpServer(McpServer):
    def __init__(self, settings: McpSettings, where: str) -> None:
        super().__init__(settings, where)
        assert settings.url
        self._url = filled_in(settings.url, f"{where}.mcp")
        check_address(self._url, f"{where}.mcp", settings.url)
        self._headers = {
            name: filled_in(written, f"{where}.headers.{name}") for name, written in settings.headers.items()
        }
        self._proxy, self._tls = proxy_for(self._url), tls_context()
        self._advice = "Check the address, that the server is up, and that `headers` has what it needs."

    @contextlib.asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        async with (
            httpx2.AsyncClient(
                headers=self._headers,
                # The tool's own `timeout` bounds a call.
                timeout=httpx2.Timeout(None, connect=CONNECT_TIMEOUT),
                limits=httpx2.Limits(max_connections=None, keepalive_expiry=_IDLE_TIME),
                proxy=str(self._proxy) if self._proxy else None,
                verify=self._tls,
                trust_env=False,
                event_hooks={"response": [_raise_for_status]},
            ) as client,
            streamable_http_client(
                self._url,
                http_client=client,
                max_sse_event_size=OUTPUT_LIMIT,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

    def _not_connected(self, error: Exception) -> Failure:
        failure = self._read(error)
        failure.unsent, failure.uncertain = True, False
        return failure

    async def _call(self, name: str, arguments: dict[str, Any], *, may_reconnect: bool = True) -> Any:
        client = await self._connected()
        connection = self._client
        try:
            return await client.call_tool(name, arguments)
        except Exception as error:
            failure, cause = self._read(error), error.__cause__
            if isinstance(cause, httpx2.RequestError):
                # The SDK makes further requests once a tool has run, and their failure does not undo it.
                failure.uncertain |= _method_of(cause.request) != "tools/call"
            elif not isinstance(error, mcp.MCPError) or error.code in _UNCLEAR_CODES:
                failure.uncertain = True
            failure.unsent &= not failure.uncertain
            if failure.uncertain or not (may_reconnect and _has_lost_session(cause)):
                raise failure from None
        # The old connection is left open, so that other calls on it get the same clear refusal.
        if self._client is connection:
            self._client = None
        return await self._call(name, arguments, may_reconnect=False)

    def _read(self, error: BaseException) -> Failure:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(cause := error.__cause__, _ErrorReply):
            reply = cause.response
            failure = classify_reply(
                reply.status_code, reply.headers, reply.text, time.time(), model_api=False
            )
            if reply.status_code == 401:
                failure.type = "Auth"
        elif isinstance(error, mcp.ConnectionClosedError) and cause is None:
            failure = Failure("Connection", error.message, uncertain=True)
        else:
            failure = classify_exception(error, time.time())
            failure.traceback = None
        failure.message = f"MCP server {self.label}: {failure.message}"
        return failure


def _has_lost_session(cause: BaseException | None) -> bool:
    """As after a restart. The protocol asks for a 404, but many servers send a 400."""
    if not isinstance(cause, _ErrorReply):
        return False
    return "mcp-session-id" in cause.request.headers and cause.response.status_code in (400, 404)
