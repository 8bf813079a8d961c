"""The MCP SDK's own server on loopback, behind a check of the token. Tests stop it and start it again."""

import asyncio
import json
import socket
import threading

import uvicorn
from mcp.server import MCPServer
from mcp.types import ToolAnnotations
from project import wait_until


class HttpMcpServer:
    def __init__(self, *, has_sessions=False):
        """One that `has_sessions` speaks only the older protocol."""
        self.token, self.has_sessions = "open-sesame-17", has_sessions
        self.done, self.sessions = [], 0
        # Called in a tool that acts, once it has acted.
        self.after_action = lambda: None
        # Bound for good, so that while the server is down nothing else can take its port.
        self._reserved = self._bind(0)
        self._port = self._reserved.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}/mcp"
        self.start()

    def _bind(self, port):
        bound = socket.socket()
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        bound.bind(("127.0.0.1", port))
        return bound

    def _tools(self):
        server = MCPServer("shop", log_level="CRITICAL")

        @server.tool(annotations=ToolAnnotations(read_only_hint=True))
        async def stock(item: str) -> str:
            return f"3 {item}"

        @server.tool()
        async def order(item: str, count: int = 1) -> str:
            self.done.append(f"{count} {item}")
            self.after_action()
            return "ordered"

        return server.streamable_http_app()

    def start(self):
        tools = self._tools()

        async def app(scope, receive, send):
            async def refuse(status, message):
                await send({"type": "http.response.start", "status": status, "headers": []})
                await send({"type": "http.response.body", "body": json.dumps({"error": message}).encode()})

            headers = {name.decode(): value.decode() for name, value in scope.get("headers", ())}
            if scope["type"] == "http" and headers.get("x-pass") != self.token:
                return await refuse(401, f"{headers.get('x-pass')} is not known here")
            if self.has_sessions and headers.get("mcp-method") == "server/discover":
                return await refuse(400, "no such method")
            if scope.get("method") == "POST" and self.has_sessions and "mcp-session-id" not in headers:
                self.sessions += 1
            return await tools(scope, receive, send)

        config = uvicorn.Config(app, log_config=None, log_level="critical", timeout_graceful_shutdown=0.01)
        self._server = uvicorn.Server(config)
        serving = self._server.serve([self._bind(self._port)])
        self._thread = threading.Thread(target=asyncio.run, args=[serving], daemon=True)
        self._thread.start()
        wait_until(lambda: self._server.started)

    def cut_connections(self):
        """From inside a tool."""
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()

    def stop(self):
        self._server.should_exit = True
        self._thread.join()

    def close(self):
        self.stop()
        self._reserved.close()
