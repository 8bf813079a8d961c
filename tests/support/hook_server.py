"""A loopback stand-in for a chat service's incoming hook."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class HookServer:
    def __init__(self):
        # The status that a path answers with, if not 200. Only what is accepted is kept.
        self.statuses = {}
        self._received = {}
        hook = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                path = self.path.strip("/")
                status = hook.statuses.get(path, 200)
                if status == 200:
                    hook._received.setdefault(path, []).append(body)
                self.send_response(status)
                self.end_headers()

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def take(self, path="slack"):
        """What has arrived since it was last asked."""
        return self._received.pop(path, [])

    def close(self):
        self._server.shutdown()
        self._server.server_close()
