"""`batchrun view` in a process of its own, and a visitor who has no browser."""

import html
import http.client
import re
from urllib.parse import urlencode, urlsplit

import forked_cli
from project import BATCHRUN, wait_until


class Reply:
    def __init__(self, response):
        self.status, self.headers, self.body = response.status, response.headers, response.read()
        self.source = self.body.decode(errors="replace")
        shown = re.sub(r"<(style|script)>.*?</\1>|<[^>]*>", "", self.source, flags=re.S)
        self.text = " ".join(html.unescape(shown).split())

    def find(self, pattern):
        return [html.unescape(found) for found in re.findall(pattern, self.source, re.S)]

    @property
    def keys(self):
        return self.find(r'<a class="key" data-row [^>]*>(.*?)</a>')


class Viewer:
    def __init__(self, folder, *arguments, **options):
        command = [BATCHRUN, "view", "--port", "0", *(arguments or ["--no-open"])]
        self.process = forked_cli.start(command, folder, **options)
        self.address = self.process.stdout.readline().strip()
        assert self.address, self.process.stderr.read()
        parts = urlsplit(self.address)
        self.host, self.cookie = parts.netloc, ""
        self.cookie = self.send("GET", f"{parts.path}?{parts.query}").headers["Set-Cookie"].partition(";")[0]

    def send(self, method, path, body=None, **headers):
        connection = http.client.HTTPConnection(self.host, timeout=100)
        headers = {"Cookie": self.cookie, "Content-Type": "application/x-www-form-urlencoded"} | headers
        try:
            connection.request(method, path, body, {name: text for name, text in headers.items() if text})
            return Reply(connection.getresponse())
        finally:
            connection.close()

    def get(self, path, until=None, **query):
        """Once the screen has this text, or else once it has nothing more to come."""
        replies = []

        def is_ready():
            replies[:] = [reply := self.send("GET", f"{path}?{urlencode(query)}" if query else path)]
            assert reply.status < 500
            return (
                until in reply.text if until else 'data-stamp=""' not in reply.source or reply.status != 200
            )

        wait_until(is_ready)
        return replies[0]

    def post(self, path, **form):
        return self.send("POST", path, urlencode(form), Origin=f"http://{self.host}")

    def confirm(self, path, question, **form):
        """Press a button, check what is asked, and say yes."""
        asked = self.post(path, **form)
        assert asked.status == 200 and question in asked.text, asked.text
        return self.post(path, **form, confirmed=asked.find(r'name="confirmed" value="(\w+)"')[0])

    def close(self):
        if self.process.returncode is None:
            self.process.terminate()
            _, self.said = self.process.communicate()
            assert "Traceback" not in self.said, self.said
