"""The program inside a worker process."""

import asyncio
import contextlib
import fcntl
import inspect
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import Failure
from ..job.code import load_function, mirrored
from ..job.storable import storable
from ..policy.exceptions import classify_exception
from ..streams import guard_streams
from .channel import Channel
from .context import Context

# Names the folder that holds this machine's copy of the job's code.
MIRROR_VARIABLE = "BATCHRUN_MIRROR"


def _die_with_parent(pipe: int) -> None:
    def watch() -> None:
        os.read(pipe, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    # That thread never runs while a row holds the interpreter's lock. Linux can send the kill itself.
    with contextlib.suppress(AttributeError, OSError):
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


class _Server:
    def __init__(self) -> None:
        self._functions: list[tuple[Callable[..., Any], Callable[[Any], Any] | None]] = []
        self._runner = asyncio.Runner()
        self._mirror = Path(folder) if (folder := os.environ.pop(MIRROR_VARIABLE, None)) else None

    def load(self, search_path: list[str], pickled: bytes) -> int | Failure:
        if self._mirror:
            copies = (str(mirrored(Path(entry), self._mirror)) for entry in search_path)
            sys.path += [copy for copy in copies if copy not in sys.path and os.path.isdir(copy)]
        else:
            sys.path[:] = search_path
        try:
            code, folder, where, finish = pickle.loads(pickled)
            self._functions.append((load_function(code, folder, where, self._mirror), finish))
        except Exception as error:
            return Failure("Fatal", f"a worker process cannot load the function: {error}")
        return len(self._functions) - 1

    def call(self, number: int, pickled_arguments: bytes) -> str | Failure:
        try:
            arguments, keywords = pickle.loads(pickled_arguments)
            function, finish = self._functions[number]
            if inspect.iscoroutine(value := function(*arguments, **keywords)):
                value = self._runner.run(value)
            return storable(finish(value) if finish else value)
        except BaseException as error:
            return classify_exception(error, time.time())


def main() -> None:
    guard_streams(stdout_holds_data=False)
    _die_with_parent(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # The run may be killed at any moment, and then there is nothing to say.
    with socket.socket(fileno=int(sys.argv[1])) as connection, contextlib.suppress(ConnectionError):
        server, channel = _Server(), Channel(connection)
        # A fork would keep the socket open too, so there it is replaced.
        os.register_at_fork(after_in_child=lambda: os.dup2(0, connection.fileno(), inheritable=False))
        Context.worker_link.append(channel.ask)
        while request := channel.receive():
            channel.send(getattr(server, request[0])(*request[1:]))


if __name__ == "__main__":
    main()
