"""An agent's tools, each with the step that runs it."""

import contextlib
import dataclasses
from collections.abc import Iterator

from ...errors import UsageError
from ...job.task_settings import ToolSettings
from ..steps import Place, Planner, Step
from .tool import Tool


class Toolset:
    """What one entry of `tools` gives: a function, or the tools of an MCP server once that has started."""

    def __init__(self, written: ToolSettings, place: Place, planner: Planner) -> None:
        self._written, self._place, self._planner = written, place, planner
        self._setup = planner.setup(place._replace(where=written.where))
        self.tools: list[tuple[Tool, Step]] = []
        if written.mcp:
            planner.while_running(self._server_started)
        else:
            from .python import PythonTool

            self._add(PythonTool(written, self._setup))

    @contextlib.contextmanager
    def _server_started(self) -> Iterator[None]:
        written = self._written
        try:
            from .mcp_http import HttpServer
            from .mcp_stdio import StdioServer
        except ImportError:
            raise UsageError(
                f"{written.where} needs the MCP SDK. Install batchrun with its `mcp` extra."
            ) from None
        assert written.mcp
        server = (
            HttpServer(written.mcp, written.where)
            if written.mcp.url
            else StdioServer(written.mcp, self._setup.folder, written.where)
        )
        with server.opened(self._setup.redact) as tools:
            # `approve` is for a server's actions, unless the job has picked none of those.
            has_actions = not all(tool.only_reads for tool in tools)
            for tool in tools:
                self._add(tool, is_exempt=tool.only_reads and has_actions)
            yield

    def _add(self, tool: Tool, *, is_exempt: bool = False) -> None:
        approve = None if is_exempt else self._written.task.approve
        task = dataclasses.replace(self._written.task, idempotent=tool.idempotent, approve=approve)
        written = dataclasses.replace(self._written, task=task)
        place = self._place._replace(label=tool.spec.name, tool=tool)
        self.tools.append((tool, self._planner.written_step("tool", written, place, optional=True)))
