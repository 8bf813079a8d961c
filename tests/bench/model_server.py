"""A bare model server for benchmarks: every call takes 50 ms. It prints its port."""

import asyncio
import json
import re
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))
from protocols import Say, chat, chat_events, framed, use

LATENCY = 0.05


def http(content, kind=b"application/json"):
    return b"HTTP/1.1 200 OK\r\nContent-Type: %s\r\nContent-Length: %d\r\n\r\n%s" % (
        kind,
        len(content),
        content,
    )


ANSWER = chat(Say('{"team": "billing"}', tokens=(60, 6, 0)), 0)
# The first whose sign is in the request is sent.
REPLIES = {
    b'"stream":true': http(b"".join(map(framed, chat_events(ANSWER))), b"text/event-stream"),
    b'"tool_call_id"': http(json.dumps(ANSWER).encode()),
    b'"tools"': http(json.dumps(chat(use("look_up", order="A-1"), 0)).encode()),
    b"": http(json.dumps(ANSWER).encode()),
}


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.received = transport, b""

    def data_received(self, data):
        self.received += data
        head, ended, body = self.received.partition(b"\r\n\r\n")
        if ended and len(body) >= int(re.search(rb"(?i)content-length: (\d+)", head)[1]):
            self.received = b""
            reply = next(reply for sign, reply in REPLIES.items() if sign in body)
            asyncio.get_running_loop().call_later(LATENCY, self.transport.write, reply)


async def serve():
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", 0, backlog=2048)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve())
