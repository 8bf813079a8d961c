"""Time limits on calls. One watch over all of them costs less than a timer for each."""

import asyncio
from collections.abc import Awaitable
from typing import Any

from ..errors import Failure
from ..executors.blocking import BlockingWatch
from ..limits.control import Waiter
from ..limits.endpoints import STUCK_GRACE
from ..tasks.call import Call


class Deadlines:
    def __init__(self, blocking: BlockingWatch, now: float) -> None:
        self._blocking, self._enforced_at = blocking, now
        self._running: dict[Call, tuple[asyncio.Task[Any], Waiter]] = {}

    def is_running(self, call: Call | None) -> bool:
        return call in self._running

    def calls(self) -> list[Call]:
        """Those under way, the oldest first. Any thread may ask."""
        return list(self._running)

    async def within[T](self, call: Call, work: Awaitable[T], row: Waiter, outer: Call | None = None) -> T:
        """Await a call's work, and raise Timeout if it takes too long. `outer` is the workflow's call."""
        task = asyncio.current_task(row.control.loop)
        assert task
        self._running[call] = task, row
        try:
            return await work
        except BaseException as error:
            if not call.timed_out or isinstance(error, GeneratorExit):
                raise
            if outer and outer.timed_out:
                raise asyncio.CancelledError from None
            message = f"no result within {call.timeout:g}s"
            if hint := self._blocking.hint:
                message += f". {hint}"
            raise Failure("Timeout", message, uncertain=True) from None
        finally:
            del self._running[call]
            while call.timed_out and task.uncancel():
                pass

    def enforce(self, now: float) -> None:
        passed, self._enforced_at = now - self._enforced_at, now
        for call, (task, row) in self._running.items():
            if row.is_waiting:
                # A workflow is not charged for the time that its steps wait on rate limits and outages.
                call.deadline += passed
            elif now > call.deadline:
                call.timed_out = True
                # It gets time to clean up, and is then cancelled again.
                call.deadline = now + STUCK_GRACE
                task.cancel()
