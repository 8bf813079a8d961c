"""All of an MCP tool's result reaches the model."""

import sys

from project import rows
from protocols import use

import batchrun

SERVER = """
from mcp.server import MCPServer
from mcp.types import CallToolResult, ImageContent, TextContent

server = MCPServer("shop")

@server.tool()
def names() -> list[str]:
    return ["a", "b"]

@server.tool()
def photo() -> CallToolResult:
    content = [TextContent(text="Found one."), ImageContent(data="iVBORw==", mime_type="image/png")]
    return CallToolResult(content=content, structured_content={"id": 7})

server.run()
"""


def test_structured_content_and_images_are_sent_and_nothing_twice(project, server):
    project.write("shop.py", SERVER)
    server.script(use("names"), use("photo"), "done")
    task = server.task(tools=[{"mcp": [sys.executable, "shop.py"], "idempotent": True}])
    assert batchrun.run({"task": task}, rows(1)).counts["succeeded"] == 1
    assert server.calls[-1].results == ["a\nb", 'Found one.\n[image/png, attached]\n{"id":7}']
    assert server.calls[-1].messages[-1]["content"][0]["image_url"]["url"] == "data:image/png;base64,iVBORw=="
