"""`executor: thread`. An `async def` runs on the run's event loop, and a `def` in a thread.

The threads are daemons: unlike those of the standard pool, a stuck one never holds up the exit.
"""

import asyncio
import contextlib
import functools
import queue
import threading
import time
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import Failure, UsageError
from ..policy.exceptions import NO_THREAD, classify_exception, is_out_of_threads
from . import children, programs
from .execution import Execution
from .executor import Executor
from .function import Function

# The longest that a result waits for the calls that were queued with it.
LONGEST_DELAY = 0.002
# Waking an event loop costs more than a quick call does, so it first waits this long for the threads.
BRIEF_WAIT = 0.000_25
_Job = tuple["asyncio.Future[Any]", Callable[..., Any], tuple[Any, ...], programs.Caller]


@contextlib.contextmanager
def needing_a_thread() -> Iterator[None]:
    """For a thread that the run cannot begin without."""
    try:
        yield
    except RuntimeError as error:
        if is_out_of_threads(error):
            raise UsageError(NO_THREAD) from None
        raise


class ThreadExecutor(Executor):
    def __init__(self) -> None:
        self._jobs: deque[_Job] = deque()
        # Idle threads wait on this. False ends one.
        self._wake_ups: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._is_one_waking = False
        # Each with the function's value, or with why there is none.
        self._results: deque[tuple[asyncio.Future[Any], Any, Failure | None]] = deque()
        self._started = self._idle = 0
        self._is_delivery_due = self._is_timer_set = self._is_waiting = False
        # Ends the event loop's brief wait.
        self._done: queue.SimpleQueue[None] = queue.SimpleQueue()
        # For each call that was cut off, what is done once its thread is free.
        self._abandoned: dict[asyncio.Future[Any], asyncio.Future[None]] = {}

    @functools.cached_property
    def _children(self) -> children.Children:
        return children.current()

    @functools.cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()

    async def run(
        self, function: Function, call: Execution, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        target = functools.partial(function.function, **keywords) if keywords else function.function
        caller = call, self._children
        if not function.is_async:
            result = self._submit(target, arguments, caller)
            try:
                value = await result
            except asyncio.CancelledError:
                if result.cancelled():
                    call.abandoned = self._abandoned[result] = self._loop.create_future()
                programs.abandon(*caller)
                raise
            # A lambda around an async function returns a coroutine, which is still to be run.
            if not isinstance(value, types.CoroutineType):
                return value
        programs.current.set(caller)
        try:
            value = await (target(*arguments) if function.is_async else value)
        except GeneratorExit:
            # A coroutine that is thrown away is closed in whichever thread collects it.
            raise
        except BaseException as error:
            programs.current.set(None)
            if not ((task := asyncio.current_task()) and task.cancelling()):
                raise classify_exception(error, time.time()) from None
            programs.abandon(*caller)
            raise
        programs.current.set(None)
        return value

    def _submit(
        self, target: Callable[..., Any], arguments: tuple[Any, ...], caller: programs.Caller
    ) -> asyncio.Future[Any]:
        result = self._loop.create_future()
        # While earlier calls are still running, these are unlikely to be quick.
        if self._idle == self._started and not self._is_waiting:
            self._is_waiting = True
            self._loop.call_soon(self._wait_briefly)
        if self._idle:
            self._idle -= 1
        else:
            self._start_thread()
        self._jobs.append((result, target, arguments, caller))
        self._wake_a_thread()
        if not self._is_timer_set:
            self._is_timer_set = True
            self._loop.call_later(LONGEST_DELAY, self._deliver_on_time)
        return result

    def _start_thread(self) -> None:
        try:
            threading.Thread(target=self._serve, name="batchrun-task", daemon=True).start()
        except RuntimeError:
            message = f"{NO_THREAD} There is room for {self._started:,} calls at once."
            raise Failure("Fatal", message, unsent=True) from None
        self._started += 1

    def _wake_a_thread(self) -> None:
        """One at a time: it wakes the next if need be. So one thread does a whole group of quick calls."""
        if not self._is_one_waking:
            self._is_one_waking = True
            self._wake_ups.put(True)

    def _jobs_for_this_thread(self) -> Iterator[_Job]:
        while self._wake_ups.get():
            self._is_one_waking = False
            with contextlib.suppress(IndexError):  # Another thread has taken the last one.
                while self._jobs:
                    job = self._jobs.popleft()
                    if self._jobs:
                        self._wake_a_thread()
                    yield job

    def _serve(self) -> None:
        thread, busy_threads = threading.get_native_id(), self._children.busy_threads
        for result, target, arguments, caller in self._jobs_for_this_thread():
            programs.current.set(caller)
            busy_threads.add(thread)
            try:
                self._results.append((result, target(*arguments), None))
            except BaseException as error:
                self._results.append((result, None, classify_exception(error, time.time())))
            busy_threads.discard(thread)
            # Quick calls are delivered, and so committed, together. The timer covers for a slow one.
            if self._jobs:
                continue
            if self._is_waiting:
                self._done.put(None)
            elif not self._is_delivery_due:
                self._is_delivery_due = True
                with contextlib.suppress(RuntimeError):  # the run is over
                    self._loop.call_soon_threadsafe(self._deliver)

    def _wait_briefly(self) -> None:
        with contextlib.suppress(queue.Empty):
            self._done.get(timeout=BRIEF_WAIT)
        self._is_waiting = False
        self._deliver()

    def _deliver_on_time(self) -> None:
        self._is_timer_set = bool(self._jobs)
        if self._is_timer_set:
            self._loop.call_later(LONGEST_DELAY, self._deliver_on_time)
        self._deliver()

    def _deliver(self) -> None:
        self._is_delivery_due = False
        while self._results:
            result, value, failure = self._results.popleft()
            self._idle += 1
            if result.cancelled():
                # Later, because the caller may not have heard of its timeout yet.
                self._loop.call_soon(self._report_end, result)
            elif failure:
                result.set_exception(failure)
            else:
                result.set_result(value)

    def _report_end(self, result: asyncio.Future[Any]) -> None:
        self._abandoned.pop(result).set_result(None)

    def close(self) -> None:
        for _ in range(self._started):
            self._wake_ups.put(False)
