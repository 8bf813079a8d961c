"""Messages between batchrun's own processes. Each is a frame: its length, and then its bytes."""

import asyncio
import pickle
import socket
import struct
import threading
from concurrent.futures import Future
from typing import Any

_LENGTH = struct.Struct("!Q")


def framed(message: bytes) -> bytes:
    return _LENGTH.pack(len(message)) + message


async def read_frame(reader: asyncio.StreamReader) -> bytes:
    return await reader.readexactly(*_LENGTH.unpack(await reader.readexactly(_LENGTH.size)))


class Channel:
    """Sends and receives pickled values on a blocking socket."""

    def __init__(self, connection: socket.socket) -> None:
        # A child that kept it open would hide this process's death.
        connection.set_inheritable(False)
        self._connection, self._incoming = connection, connection.makefile("rb")
        self._lock = threading.Lock()

    def send(self, value: Any) -> None:
        self._connection.sendall(framed(pickle.dumps(value)))

    def receive(self) -> Any:
        """None once the other end has closed."""
        if not (header := self._incoming.read(_LENGTH.size)):
            return None
        return pickle.loads(self._incoming.read(*_LENGTH.unpack(header)))

    def ask(self, *request: Any) -> Future[Any]:
        import cloudpickle

        answer: Future[Any] = Future()
        with self._lock:
            # A request may hold a class from a notebook, which has no module to be found in.
            self._connection.sendall(framed(cloudpickle.dumps(request)))
            answer.set_result(*self.receive())
        return answer
