"""The program inside a worker process."""

import asyncio
import inspect
import os
import pickle
import signal
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ..errors import Failure
from ..job.code import load_function
from ..policy.exceptions import classify_exception
from .acceptance import storable
from .context import Context

LENGTH = struct.Struct("!Q")


def _die_with_parent(pipe: int) -> None:
    os.read(pipe, 1)
    os.killpg(0, signal.SIGKILL)


class _Server:
    def __init__(self) -> None:
        self._functions: list[Callable[..., Any]] = []
        self._runner = asyncio.Runner()

    def load(self, search_path: list[str], packed: bytes) -> int | Failure:
        sys.path[:] = search_path
        try:
            self._functions.append(load_function(*pickle.loads(packed)))
        except Exception as error:
            return Failure("Fatal", f"a worker process cannot load the function: {error}")
        return len(self._functions) - 1

    def call(self, number: int, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> str | Failure:
        try:
            value = self._functions[number](*arguments, **keywords)
            return storable(self._runner.run(value) if inspect.iscoroutine(value) else value)
        except BaseException as error:
            return classify_exception(error, time.time())


class _Line:
    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._incoming = connection, connection.makefile("rb")
        self._turn = threading.Lock()

    def send(self, value: Any) -> None:
        message = pickle.dumps(value)
        self._connection.sendall(LENGTH.pack(len(message)) + message)

    def receive(self) -> Any:
        header = self._incoming.read(LENGTH.size)
        return header and pickle.loads(self._incoming.read(*LENGTH.unpack(header)))

    def ask(self, *request: Any) -> Future[Any]:
        answer: Future[Any] = Future()
        with self._turn:
            self.send(request)
            answer.set_result(*self.receive())
        return answer


def main() -> None:
    threading.Thread(target=_die_with_parent, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with socket.socket(fileno=int(sys.argv[1])) as connection:
        # A child that kept it open would hide this process's death.
        connection.set_inheritable(False)
        server, line = _Server(), _Line(connection)
        Context.worker_link.append(line.ask)
        while request := line.receive():
            line.send(getattr(server, request[0])(*request[1:]))


if __name__ == "__main__":
    main()
