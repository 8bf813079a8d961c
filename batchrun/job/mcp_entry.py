"""An entry of `tools` that names an MCP server, by its command or its URL."""

import re
from typing import Any

from ..errors import UsageError
from . import command_line
from .request_headers import VARIABLE, Headers
from .setting_types import Command, Variable, web_address
from .task_settings import McpSettings
from .values import Text, take


def mcp_server(raw: dict[str, Any], idempotent: bool | None, where: str) -> McpSettings:
    written = take(raw, "mcp", Command, where)
    only = take(raw, "only", tuple[Text, ...], where, ())
    if not (isinstance(written, str) and re.match(r"\w+://|\$\{", written)):
        if "headers" in raw:
            raise UsageError(
                f"{where}.headers is only for a server at a URL. Name a command's variables in `env`."
            )
        variables = take(raw, "env", tuple[Variable, ...], where, ())
        return McpSettings(only, idempotent, command_line.split(written, f"{where}.mcp"), variables)
    if "env" in raw:
        raise UsageError(
            f"{where}.env is only for a server that is a command. Use `headers`, with ${{NAME}}."
        )
    if not VARIABLE.search(written):
        check_address(written, f"{where}.mcp")
    return McpSettings(only, idempotent, url=written, headers=take(raw, "headers", Headers, where, {}))


def check_address(url: str, where: str, written: str | None = None) -> None:
    """Of an MCP server. An error shows it as `written`, since its variables may hold a key."""
    try:
        web_address(url, where)
    except UsageError:
        shown = re.sub(r"//[^/]*@", "//...@", written or url)
        raise UsageError(
            f"{where} is {shown!r}; it must be a URL such as https://host/mcp, with passwords in `headers`."
        ) from None
