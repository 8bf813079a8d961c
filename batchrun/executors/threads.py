"""Daemon threads for sync functions: unlike the standard pool's, a stuck one never holds up the exit."""

import asyncio
import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import Failure, UsageError
from ..policy.exceptions import NO_THREAD, classify_exception, is_out_of_threads
from . import programs
from .execution import Execution

LONGEST_DELAY = 0.002
_Job = tuple["asyncio.Future[Any]", Callable[..., Any], tuple[Any, ...], programs.Programs]


@contextlib.contextmanager
def needing_a_thread() -> Iterator[None]:
    """For a thread that the run cannot begin without."""
    try:
        yield
    except RuntimeError as error:
        if is_out_of_threads(error):
            raise UsageError(NO_THREAD) from None
        raise


class Threads:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._results: deque[tuple[asyncio.Future[Any], bool, Any]] = deque()
        self._started = self._idle = 0
        self._delivery_due = self._is_watched = False
        self._abandoned: dict[asyncio.Future[Any], asyncio.Future[None]] = {}

    async def run(self, call: Execution, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        loop = asyncio.get_running_loop()
        if self._idle:
            self._idle -= 1
        else:
            try:
                threading.Thread(target=self._serve, args=[loop], name="batchrun-task", daemon=True).start()
            except RuntimeError:
                message = f"{NO_THREAD} There is room for {self._started:,} calls at once."
                raise Failure("Fatal", message, unsent=True) from None
            self._started += 1
        result, own_programs = loop.create_future(), programs.current.get()
        assert own_programs
        self._jobs.put((result, function, arguments, own_programs))
        if not self._is_watched:
            self._is_watched = True
            loop.call_later(LONGEST_DELAY, self._watch)
        try:
            return await result
        except asyncio.CancelledError:
            if result.cancelled():
                call.abandoned = self._abandoned[result] = loop.create_future()
            raise

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        thread = threading.get_native_id()
        while job := self._jobs.get():
            result, function, arguments, own_programs = job
            programs.current.set(own_programs)
            own_programs.children.busy_threads.add(thread)
            try:
                self._results.append((result, True, function(*arguments)))
            except BaseException as error:
                self._results.append((result, False, classify_exception(error, time.time())))
            own_programs.children.busy_threads.discard(thread)
            # Quick calls are delivered, and so committed, together. `_watch` covers for a slow one.
            if not self._delivery_due and self._jobs.empty():
                self._delivery_due = True
                with contextlib.suppress(RuntimeError):  # the run is over
                    loop.call_soon_threadsafe(self._deliver)

    def _watch(self) -> None:
        if is_watched := not self._jobs.empty():
            asyncio.get_running_loop().call_later(LONGEST_DELAY, self._watch)
        self._is_watched = is_watched
        self._deliver()

    def _deliver(self) -> None:
        self._delivery_due = False
        while self._results:
            result, succeeded, value = self._results.popleft()
            self._idle += 1
            if result.cancelled():
                # Later, because the caller may not have heard of its timeout yet.
                result.get_loop().call_soon(self._report_end, result)
            elif succeeded:
                result.set_result(value)
            else:
                result.set_exception(value)

    def _report_end(self, result: "asyncio.Future[Any]") -> None:
        self._abandoned.pop(result).set_result(None)

    def close(self) -> None:
        for _ in range(self._started):
            self._jobs.put(None)
