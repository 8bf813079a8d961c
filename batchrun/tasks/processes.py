"""Worker processes: a timeout really ends the call, and a death costs only its own row."""

import asyncio
import contextlib
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from typing import Any

from .. import jsontext
from ..errors import Failure
from .call import Call, StepStore
from .worker import LENGTH


def kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def describe_death(code: int) -> str:
    if code >= 0:
        return f"ended with exit code {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"


class _Worker:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            # The worker watches its stdin, which closes however this process dies.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "batchrun.tasks.worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self.loaded: dict[bytes, int] = {}

    async def ask(self, *request: Any) -> Any:
        self._streams = self._streams or await asyncio.open_connection(sock=self._socket)
        reader, writer = self._streams
        message = pickle.dumps(request)
        writer.write(LENGTH.pack(len(message)) + message)
        (size,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
        return pickle.loads(await reader.readexactly(size))

    def end(self) -> int:
        kill_group(self.process.pid)
        (self._streams[1] if self._streams else self._socket).close()
        self.process.communicate()
        return self.process.returncode


class Processes:
    def __init__(self, store: StepStore) -> None:
        self._store = store
        self._idle: list[_Worker] = []

    async def run(self, call: Call, packed_function: bytes, *arguments: Any) -> Any:
        """`arguments` are those by position and those by name."""
        worker = self._take()
        try:
            reply = await self._ask(worker, call, packed_function, arguments)
        except (EOFError, ConnectionError):
            raise Failure("Crash", f"its process {describe_death(worker.end())}", uncertain=True) from None
        except BaseException:
            worker.end()
            raise
        self._idle.append(worker)
        if isinstance(reply, Failure):
            raise reply
        return jsontext.loads(reply)

    def _take(self) -> _Worker:
        while self._idle:
            if (worker := self._idle.pop()).process.poll() is None:
                return worker
            worker.end()
        try:
            return _Worker()
        except OSError as error:
            raise Failure(
                "Fatal", f"a worker process cannot start: {error}. Lower the concurrency."
            ) from None

    async def _ask(
        self, worker: _Worker, call: Call, packed_function: bytes, arguments: tuple[Any, ...]
    ) -> Any:
        if packed_function not in worker.loaded:
            # Starting up is not the row's time.
            left, call.deadline = call.deadline - time.monotonic(), math.inf
            number = await worker.ask("load", sys.path, packed_function)
            if isinstance(number, Failure):
                return number
            worker.loaded[packed_function] = number
            call.deadline = time.monotonic() + left
        reply = await worker.ask("call", worker.loaded[packed_function], *arguments)
        while isinstance(reply, tuple):  # a request from `ctx.step`
            reply = await worker.ask(await self._store.serve(call, *reply))
        return reply

    def close(self) -> None:
        while self._idle:
            self._idle.pop().end()
