"""The tools of an MCP server. mcp_stdio.py and mcp_http.py are the two ways to reach one."""

import asyncio
import contextlib
import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any

import anyio.from_thread
import jsonschema
import mcp
from referencing import Registry

from ... import jsontext
from ...errors import Failure, UsageError, nearest
from ...executors.threads import needing_a_thread
from ...job.task_settings import McpSettings
from ...models.wire import Attachment, ToolSpec
from ..call import Call
from .tool import Tool, with_attachments

START_TIMEOUT = 120.0
CLOSE_TIMEOUT = 10.0
_ATTACHABLE = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")


class McpServer(ABC):
    """Lives on a loop of its own, since it is asked for its tools before the run has one."""

    # What to check if it does not give its tools.
    _advice: str

    def __init__(self, settings: McpSettings, where: str) -> None:
        self._settings, self._where = settings, where
        self.label = settings.url or shlex.join(settings.command)
        # Of all the tools that the job uses.
        self.arguments: list[str] = []
        self._client: asyncio.Future[mcp.Client] | None = None
        self._keepers: list[asyncio.Task[None]] = []

    @abstractmethod
    def _transport(self) -> AbstractAsyncContextManager[Any]:
        """A new connection, as the SDK's client takes it."""

    @abstractmethod
    def _not_connected(self, error: Exception) -> Failure: ...

    @abstractmethod
    async def _call(self, name: str, arguments: dict[str, Any]) -> Any:
        """On the server's own loop. Raises Failure."""

    @contextlib.contextmanager
    def opened(self, redact: Callable[[str], str]) -> Iterator[list[McpTool]]:
        with needing_a_thread(), anyio.from_thread.start_blocking_portal() as self._portal:
            try:
                yield self._chosen(self._portal.call(self._list, redact))
            finally:
                self._portal.call(self._close)

    def _chosen(self, listed: list[Any]) -> list[McpTool]:
        names, only = [tool.name for tool in listed], self._settings.only
        for name in set(only).difference(names):
            raise UsageError(
                f"{self._where}.only names {name!r}, which the server lacks. {nearest(name, names)}"
            )
        chosen = [tool for tool in listed if not only or tool.name in only]
        self.arguments = sorted({name for tool in chosen for name in tool.input_schema.get("properties", ())})
        return [McpTool(self, tool, self._settings.idempotent) for tool in chosen]

    async def _keep(self, ready: asyncio.Future[mcp.Client]) -> None:
        """The SDK wants one task to open and close a connection."""
        try:
            async with (
                asyncio.timeout(START_TIMEOUT) as starting,
                mcp.Client(self._transport()) as client,
            ):
                starting.reschedule(None)
                ready.set_result(client)
                await asyncio.Future()
        except Exception as error:
            if not ready.done():
                self._client = None
                ready.set_exception(self._not_connected(error))

    async def _connected(self) -> mcp.Client:
        if not self._client:
            self._client = asyncio.get_running_loop().create_future()
            self._keepers.append(asyncio.create_task(self._keep(self._client)))
        return await asyncio.shield(self._client)

    async def _list(self, redact: Callable[[str], str]) -> list[Any]:
        try:
            client = await self._connected()
            async with asyncio.timeout(START_TIMEOUT):
                page = await client.list_tools()
                tools = list(page.tools)
                while page.next_cursor:
                    page = await client.list_tools(cursor=page.next_cursor)
                    tools += page.tools
        except Exception as error:
            failure = error if isinstance(error, Failure) else self._not_connected(error)
            reason = redact(failure.message).rstrip(".")
            raise UsageError(f"{self._where}.mcp: {reason}. {self._advice}") from None
        return tools

    async def call(self, call: Call, name: str, arguments: dict[str, Any]) -> Any:
        return await asyncio.wrap_future(self._portal.start_task_soon(self._call, name, arguments))

    async def _close(self) -> None:
        # A server may never answer the SDK's farewell, and a second cancellation ends the wait for that.
        while keepers := [keeper for keeper in self._keepers if keeper.cancel()]:
            await asyncio.wait(keepers, timeout=CLOSE_TIMEOUT)


class McpTool(Tool):
    def __init__(self, server: McpServer, listed: Any, idempotent: bool | None) -> None:
        self._server, self._name = server, listed.name
        self.server, hints = server.label, listed.annotations
        self.only_reads = bool(hints and hints.read_only_hint) and idempotent is not False
        claimed = bool(hints and (hints.read_only_hint or hints.idempotent_hint))
        self.idempotent = claimed if idempotent is None else idempotent
        # Models take fewer characters in a name than MCP allows.
        name = re.sub(r"[^A-Za-z0-9_-]", "_", listed.name)[:64]
        # OpenAI refuses an object that lists no properties, as a tool without arguments may.
        self.spec = ToolSpec(name, listed.description or "", {"properties": {}, **listed.input_schema})
        self._validator = jsonschema.validators.validator_for(listed.input_schema)(
            listed.input_schema, registry=Registry()
        )

    @property
    def owner(self) -> str:
        return "this server's tools"

    @property
    def known_arguments(self) -> list[str]:
        return self._server.arguments

    def validated(self, arguments: dict[str, Any]) -> Any:
        try:
            error = jsonschema.exceptions.best_match(self._validator.iter_errors(arguments))
        except Exception:  # a reference or a pattern that only the server can read, so it is the judge
            return arguments
        if error:
            raise Failure("BadArguments", f"{error.json_path.replace('$', 'arguments', 1)}: {error.message}")
        return arguments

    async def run(self, call: Call) -> Any:
        result = await self._server.call(call, self._name, call.step.arguments)
        texts, attachments = [], []
        for block in result.content:
            if attachment := _attachment(block):
                attachments.append(attachment)
            texts.append(f"[{attachment.media_type}, attached]" if attachment else _text(block))
        data = result.structured_content
        if texts and data is not None and not _is_spelt_out(data, texts):
            texts.append(jsontext.dumps(data))
        if result.is_error:
            raise Failure("ToolError", "\n".join(texts) or jsontext.as_text(data))
        return with_attachments("\n".join(texts), attachments) or data


def _text(block: Any) -> str:
    text = getattr(getattr(block, "resource", block), "text", None)
    return text if isinstance(text, str) else str(getattr(block, "uri", f"[{block.type}, not shown]"))


def _attachment(block: Any) -> Attachment | None:
    """An image or an embedded file, if it is of a kind that models take."""
    holder = getattr(block, "resource", block)
    content = getattr(holder, "data", None) or getattr(holder, "blob", None)
    if not content or holder.mime_type not in _ATTACHABLE:
        return None
    return Attachment(f"result.{holder.mime_type.partition('/')[2]}", holder.mime_type, None, content)


def _is_spelt_out(data: Any, texts: list[str]) -> bool:
    """Whether the text says the same as the structured content, so that sending both would only cost more."""

    def says(text: str, value: Any) -> bool:
        with contextlib.suppress(ValueError, RecursionError):
            return bool(text == value or jsontext.loads(text) == value)
        return False

    # The SDK wraps what is no object in `result`, and gives each entry of a list a text of its own.
    inner = data["result"] if isinstance(data, dict) and data.keys() == {"result"} else data
    if isinstance(inner, list) and len(inner) == len(texts) and all(map(says, texts, inner, strict=True)):
        return True
    return any(says(text, data) or says(text, inner) for text in texts)
