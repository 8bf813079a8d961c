"""Files on a loopback web server, and in memory."""

import hashlib
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

from fsspec.implementations.memory import MemoryFileSystem


class FileServer:
    """A path that ends in a slash is an index page."""

    def __init__(self):
        self.files = {}
        # By name: the status to answer with, and how many more downloads are to break off.
        self.refused, self.breaks = {}, Counter()
        self.extra_links, self.has_etags = [], True
        self.downloads, self.requests = Counter(), []
        owner = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                owner._answer(self)

            do_HEAD = do_GET

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def _answer(self, request):
        self.requests.append((request.command, request.path, request.headers["Authorization"]))
        name = unquote(urlsplit(request.path).path)[1:]
        body = self._index(name) if name.endswith("/") else self.files.get(name)
        if body is None or name in self.refused:
            request.send_error(self.refused.get(name, 404))
            return
        request.send_response(200)
        request.send_header("Content-Length", str(len(body)))
        request.send_header("Content-Type", "text/html" if name.endswith("/") else "text/plain")
        if self.has_etags:
            request.send_header("ETag", hashlib.sha256(body).hexdigest())
        request.end_headers()
        if request.command == "HEAD":
            return
        if not name.endswith("/"):
            self.downloads[name] += 1
        if self.breaks[name]:
            self.breaks[name] -= 1
            body = body[: body.index(b"\n") + 1]
        request.wfile.write(body)

    def _index(self, folder):
        below = (name.removeprefix(folder).partition("/") for name in self.files if name.startswith(folder))
        links = [quote(first + slash) for first, slash, _ in below]
        page = "".join(f'<a href="{link}">x</a>' for link in [*links, *self.extra_links])
        return page.encode() if links else None

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class Store(MemoryFileSystem):
    """fsspec's own in-memory files, whose uploads can be made to fail."""

    # Of the uploads to come, how many work before one breaks off halfway.
    uploads_left = None

    def put_file(self, local, path, **options):
        if Store.uploads_left == 0:
            self.pipe_file(path, b"half")
            raise ConnectionResetError("the connection was reset")
        if Store.uploads_left:
            Store.uploads_left -= 1
        super().put_file(local, path, **options)
