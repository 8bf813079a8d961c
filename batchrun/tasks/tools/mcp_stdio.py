"""An MCP server that is a child process."""

import os
import sys
import time
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

import mcp

from ...errors import Failure, UsageError
from ...executors import children
from ...job.task_settings import McpSettings
from ...policy.exceptions import classify_exception
from ..call import Call
from .mcp import McpServer


class _Ended(Exception):
    """The server is gone. Its one argument is the mark that the server had."""


class StdioServer(McpServer):
    def __init__(self, settings: McpSettings, folder: Path, where: str) -> None:
        super().__init__(settings, where)
        for name in settings.env:
            if name not in os.environ:
                raise UsageError(f"{where}.env names {name}, which is not set. Export it.")
        self._folder, self._environment = folder, {name: os.environ[name] for name in settings.env}
        self._started = children.current()
        # Each start of the server has its own.
        self._mark = 0
        self._advice = f"Check that `{self.label}` runs, and name the variables that it needs in `env`."

    def _transport(self) -> AbstractAsyncContextManager[Any]:
        self._mark = self._started.new_mark()
        program, *arguments = self._settings.command
        environment = self._environment | self._started.variable(self._mark)
        parameters = mcp.StdioServerParameters(
            command=program, args=arguments, env=environment, cwd=self._folder
        )
        return mcp.stdio_client(parameters, sys.__stderr__ or sys.stderr)

    def _not_connected(self, error: Exception) -> Failure:
        reason = classify_exception(error, time.time()).message
        return Failure("Connection", f"the MCP server did not start: {reason}", unsent=True)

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
            return await super().call(call, name, arguments)
        except _Ended as ended:
            # A program that the server started may still be doing what was asked.
            call.abandoned = self._started.end(*ended.args)
            raise Failure("Connection", "the MCP server has ended", uncertain=True) from None
