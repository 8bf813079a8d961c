"""The tools of an MCP server, over stdio."""

import asyncio
import contextlib
import os
import re
import shlex
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import anyio.from_thread
import jsonschema
import mcp
from referencing import Registry

from ... import jsontext
from ...errors import Failure, UsageError, nearest
from ...executors import children
from ...executors.threads import needing_a_thread
from ...job.settings import McpSettings
from ...models.wire import Attachment, ToolSpec
from ...policy.exceptions import classify_exception
from ..call import Call
from .tool import Tool, with_attachments

START_TIMEOUT = 120.0
_ATTACHABLE = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")


class _Ended(Exception):
    """The server is gone. Its one argument is the mark that the server had."""


class McpServer:
    """Lives on a loop of its own, since it is asked for its tools before the run has one."""

    def __init__(self, settings: McpSettings, folder: Path, where: str) -> None:
        self._settings, self._where = settings, where
        for name in settings.env:
            if name not in os.environ:
                raise UsageError(f"{where}.env names {name}, which is not set. Export it.")
        self._folder, self._environment = folder, {name: os.environ[name] for name in settings.env}
        self._started = children.current()
        # Each start of the server has its own.
        self._mark = 0
        self._client: asyncio.Future[mcp.Client] | None = None
        self._keepers: list[asyncio.Task[None]] = []

    @contextlib.contextmanager
    def opened(self) -> Iterator[list["McpTool"]]:
        with needing_a_thread(), anyio.from_thread.start_blocking_portal() as self._portal:
            try:
                yield self._chosen(self._portal.call(self._list))
            finally:
                self._portal.call(self._close)

    def _chosen(self, listed: list[Any]) -> list["McpTool"]:
        names, only = [tool.name for tool in listed], self._settings.only
        for name in set(only).difference(names):
            raise UsageError(
                f"{self._where}.only names {name!r}, which the server lacks. {nearest(name, names)}"
            )
        return [
            McpTool(self, tool, self._settings.idempotent) for tool in listed if not only or tool.name in only
        ]

    async def _keep(self, ready: "asyncio.Future[mcp.Client]") -> None:
        """The SDK wants one task to open and close a connection."""
        program, *arguments = self._settings.command
        environment = self._environment | self._started.variable(self._mark)
        parameters = mcp.StdioServerParameters(
            command=program, args=arguments, env=environment, cwd=self._folder
        )
        try:
            async with (
                asyncio.timeout(START_TIMEOUT) as starting,
                mcp.Client(mcp.stdio_client(parameters, sys.__stderr__ or sys.stderr)) as client,
            ):
                starting.reschedule(None)
                ready.set_result(client)
                await asyncio.Future()
        except Exception as error:
            if not ready.done():
                reason = classify_exception(error, time.time()).message
                self._client = None
                ready.set_exception(
                    Failure("Connection", f"the MCP server did not start: {reason}", unsent=True)
                )

    async def _connected(self) -> mcp.Client:
        if not self._client:
            self._mark = self._started.new_mark()
            self._client = asyncio.get_running_loop().create_future()
            self._keepers.append(asyncio.create_task(self._keep(self._client)))
        return await asyncio.shield(self._client)

    async def _list(self) -> list[Any]:
        try:
            client = await self._connected()
            async with asyncio.timeout(START_TIMEOUT):
                page = await client.list_tools()
                tools = list(page.tools)
                while page.next_cursor:
                    page = await client.list_tools(cursor=page.next_cursor)
                    tools += page.tools
        except Exception as error:
            raise UsageError(
                f"{self._where}.mcp: {classify_exception(error, time.time()).message}. Check that "
                f"`{shlex.join(self._settings.command)}` runs, and name the variables that it needs in `env`."
            ) from None
        return tools

    async def _call(self, name: str, arguments: dict[str, Any]) -> Any:
        client = await self._connected()
        connection, keeper, mark = self._client, self._keepers[-1], self._mark
        try:
            return await client.call_tool(name, arguments)
        except mcp.ConnectionClosedError:
            if self._client is connection:  # the next call starts it again
                self._client = None
                keeper.cancel()
            raise _Ended(mark) from None
        except Exception as error:
            raise classify_exception(error, time.time()) from None

    async def call(self, call: Call, name: str, arguments: dict[str, Any]) -> Any:
        try:
            return await asyncio.wrap_future(self._portal.start_task_soon(self._call, name, arguments))
        except _Ended as ended:
            # A program that the server started may still be doing what was asked.
            call.abandoned = self._started.end(*ended.args)
            raise Failure("Connection", "the MCP server has ended", uncertain=True) from None

    async def _close(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)


class McpTool(Tool):
    def __init__(self, server: McpServer, listed: Any, idempotent: bool | None) -> None:
        self._server, self._name = server, listed.name
        hints = listed.annotations
        claimed = bool(hints and (hints.read_only_hint or hints.idempotent_hint))
        self.idempotent = claimed if idempotent is None else idempotent
        # Models take fewer characters in a name than MCP allows.
        name = re.sub(r"[^A-Za-z0-9_-]", "_", listed.name)[:64]
        # OpenAI refuses an object that lists no properties, as a tool without arguments may.
        self.spec = ToolSpec(name, listed.description or "", {"properties": {}, **listed.input_schema})
        self._validator = jsonschema.validators.validator_for(listed.input_schema)(
            listed.input_schema, registry=Registry()
        )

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
    if isinstance(inner, list) and len(inner) == len(texts) and all(map(says, texts, inner)):
        return True
    return any(says(text, data) or says(text, inner) for text in texts)
