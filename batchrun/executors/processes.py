"""`executor: process`, a pool of worker processes: a timeout ends the call, and a death costs one row."""

import asyncio
import contextlib
import functools
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle

from .. import jsontext
from ..errors import Failure
from . import children
from .channel import framed, read_frame
from .execution import Execution
from .executor import Executor
from .function import Function

# A worker that dies before it is given a row is replaced; this many in a row mean that none can start.
START_TRIES = 3


def kill_group(pid: int, number: int = signal.SIGKILL) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


def describe_death(code: int) -> str:
    if code >= 0:
        return f"ended with exit code {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"


def start_module(
    name: str, connection: socket.socket, start: Callable[..., subprocess.Popen[bytes]], **options: Any
) -> subprocess.Popen[bytes]:
    """Its stdin closes however this process dies."""
    with connection:
        return start(
            [sys.executable, "-P", "-u", "-m", f"{__package__}.{name}", str(connection.fileno())],
            stdin=subprocess.PIPE,
            pass_fds=[connection.fileno()],
            **options,
        )


class Died(Exception):
    """The worker is gone."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure


class Worker:
    """This end of the connection to one worker process."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        # The number by which it knows each pickled function.
        self.loaded: dict[bytes, int] = {}

    async def exchange(self, message: bytes) -> bytes:
        try:
            self._streams = self._streams or await asyncio.open_connection(sock=self._socket)
            reader, writer = self._streams
            writer.write(framed(message))
            return await read_frame(reader)
        except EOFError, ConnectionError:
            raise Died(self._cause_of_death()) from None

    async def ask(self, *request: Any) -> Any:
        reply = pickle.loads(await self.exchange(pickle.dumps(request)))
        if isinstance(reply, Died):  # from a relay, which outlives it
            raise reply
        return reply

    @property
    def is_alive(self) -> bool:
        return not (self._streams and self._streams[0].at_eof())

    def end(self) -> None:
        if self._streams:
            self._streams[1].transport.abort()
        else:
            self._socket.close()

    def interrupt(self) -> asyncio.Future[None] | None:
        """End it and all that it has started. If that takes time, returns what is done once they are dead."""
        self.end()
        return None

    def _cause_of_death(self) -> Failure:
        raise NotImplementedError


class LocalWorker(Worker):
    def __init__(
        self, started: children.Children, mark: int, env: Mapping[bytes, bytes] = os.environb, **options: Any
    ) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(ours)
        self._started, self._mark = started, mark
        self.process = start_module(
            "worker", theirs, functools.partial(started.start, mark), env=env, **options
        )

    @property
    def is_alive(self) -> bool:
        return self.process.poll() is None

    def end(self) -> None:
        assert self.process.stdin
        if not self.process.stdin.closed:
            kill_group(self.process.pid)
            super().end()
            self.process.stdin.close()
            self.process.wait()

    def interrupt(self) -> asyncio.Future[None]:
        self.end()
        return self._started.end(self._mark, self.process.pid)

    def _cause_of_death(self) -> Failure:
        # Python closes its socket a moment before it exits, and a kill would hide the real cause.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(0.1)
        self.end()
        return Failure("Crash", f"its process {describe_death(self.process.returncode)}", uncertain=True)


class ProcessExecutor(Executor):
    concurrency = max(Executor.concurrency, os.cpu_count() or 1)
    isolates = True

    def __init__(self) -> None:
        self._idle: list[Worker] = []

    def new_worker(self) -> Worker:
        """An executor whose workers are elsewhere overrides this."""
        started = children.current()
        return LocalWorker(started, started.new_mark())

    async def run(
        self, function: Function, call: Execution, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        assert function.pickled
        try:
            pickled_arguments = cloudpickle.dumps((arguments, keywords))
        except Exception as error:
            raise Failure("Permanent", f"its arguments cannot be sent to a worker: {error}") from None
        for _ in range(START_TRIES if function.is_harmless else 1):
            try:
                return await self._call(call, function.pickled, pickled_arguments)
            except Died as death:
                failure = death.failure
                if failure.type == "Crash":
                    break
        raise failure

    async def _call(self, call: Execution, pickled_function: bytes, pickled_arguments: bytes) -> Any:
        worker = await self._ready_worker(call, pickled_function)
        try:
            reply = await worker.ask("call", worker.loaded[pickled_function], pickled_arguments)
            while isinstance(reply, tuple):  # a request from `ctx.step`
                reply = await worker.ask(await call.serve(*reply))
        except asyncio.CancelledError, Died:
            call.abandoned = worker.interrupt()
            raise
        except BaseException:
            worker.end()
            raise
        self._idle.append(worker)
        if isinstance(reply, Failure):
            raise reply
        return jsontext.loads(reply)

    async def _ready_worker(self, call: Execution, pickled_function: bytes) -> Worker:
        if pickled_function in (worker := self._take()).loaded:
            return worker
        # Starting up is not the row's time.
        with call.deadline_paused():
            return await self._load(worker, pickled_function, START_TRIES)

    async def _load(self, worker: Worker, pickled_function: bytes, tries: int) -> Worker:
        try:
            number = await worker.ask("load", list(map(os.path.abspath, sys.path)), pickled_function)
            if isinstance(number, Failure):
                raise number
        except Died as death:
            worker.end()
            if tries > 1:
                return await self._load(self._take(), pickled_function, tries - 1)
            raise Failure("Fatal", f"no worker can load the job's code: {death.failure.message}") from None
        except BaseException:
            worker.end()
            raise
        worker.loaded[pickled_function] = number
        return worker

    def _take(self) -> Worker:
        while self._idle:
            if (worker := self._idle.pop()).is_alive:
                return worker
            worker.end()
        try:
            return self.new_worker()
        except OSError as error:
            raise cannot_start(error) from None

    def close(self) -> None:
        while self._idle:
            self._idle.pop().end()


def cannot_start(error: OSError) -> Failure:
    return Failure("Fatal", f"a worker process cannot start: {error}. Lower the concurrency.")
