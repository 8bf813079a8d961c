"""What items share in a run: the journal, every wait, the watch on deadlines, and the decision to stop."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ..checkpoint.journal import Journal
from ..errors import Failure
from ..policy.gate import Ticket
from ..tasks.call import Call
from .lane import Lane, Turn, Waiter
from .routes import Plan

# How long a thread that timed out is given to end before its row, or the run, gives up on it.
STUCK_GRACE = 5.0

T = TypeVar("T")


class Stop(NamedTuple):
    reason: str
    message: str


class Withdrawn(Exception):
    """The run is stopping, and the item stays as it was."""


class Floor:
    def __init__(
        self,
        plan: Plan,
        journal: Journal,
        last_good: Callable[[str, float], str | None],
        scope: tuple[str, str],
        wake: Callable[[], None],
        overrides_doubt: bool,
    ) -> None:
        """`scope` sets this job's work apart from all other work on the same rows."""
        self.plan, self.journal, self.last_good = plan, journal, last_good
        self.scope, self.wake, self.overrides_doubt = scope, wake, overrides_doubt
        self.stop: Stop | None = None
        self.calls: dict[Call, asyncio.Task[Any]] = {}
        self._waits: set[asyncio.Future[Any]] = set()
        self._next_commit: list[asyncio.Future[None]] = []

    def halt(self, reason: str, message: str) -> None:
        """Nothing new starts; calls in flight may land."""
        self.stop = self.stop or Stop(reason, message)
        for wait in self._waits:
            if not wait.done():
                wait.set_exception(Withdrawn())
        self.wake()

    async def _wait(self, item: Waiter, register: Callable[["asyncio.Future[T]"], object]) -> T:
        if self.stop:
            raise Withdrawn
        wait: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        register(wait)
        self._waits.add(wait)
        item.is_waiting = True
        self.wake()
        try:
            return await wait
        finally:
            item.is_waiting = False
            self._waits.discard(wait)

    async def turn(self, item: Waiter, lane: Lane, *, counted: bool, patient: bool) -> Ticket | None:
        return await self._wait(
            item, lambda granted: lane.turns.append(Turn(item, granted, counted, patient))
        )

    async def is_outage(self, item: Waiter, lane: Lane) -> bool:
        """Hold an item until it is clear whether its error was its own, so no outage uses up attempts."""
        return await self._wait(item, lambda verdict: lane.suspects.append((time.monotonic(), verdict)))

    async def sleep(
        self, item: Waiter, seconds: float, or_until: "asyncio.Future[None] | None" = None
    ) -> None:
        def register(wait: "asyncio.Future[None]") -> None:
            def end(*_: object) -> None:
                if not wait.done():
                    wait.set_result(None)

            wait.get_loop().call_later(seconds, end)
            if or_until:
                or_until.add_done_callback(end)

        await self._wait(item, register)

    async def committed(self) -> None:
        """Until everything in the journal is in the checkpoint."""
        self._next_commit.append(asyncio.get_running_loop().create_future())
        self.wake()
        await self._next_commit[-1]

    def announce_commit(self) -> None:
        while self._next_commit:
            if not (waiter := self._next_commit.pop()).done():
                waiter.set_result(None)

    async def timed(self, call: Call, work: Any) -> Any:
        """Await a call's work under its deadline. One watch for all calls costs less than a timer each."""
        task = self.calls[call] = asyncio.current_task()  # type: ignore[assignment]
        try:
            return await work
        except BaseException as error:
            if not call.timed_out or isinstance(error, GeneratorExit):
                raise
            raise Failure("Timeout", f"no result within {call.timeout:g}s", uncertain=True) from None
        finally:
            del self.calls[call]
            while call.timed_out and task and task.uncancel():
                pass

    def enforce_deadlines(self, now: float) -> None:
        for call, task in self.calls.items():
            if now > call.deadline:
                call.timed_out = True
                call.deadline = now + STUCK_GRACE  # time to clean up, then it is cancelled again
                task.cancel()
