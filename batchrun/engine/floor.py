"""What items share in a run: the journal, every wait, the watch on deadlines, and the decision to stop."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ..checkpoint.journal import Journal
from ..errors import Failure
from ..job.values import show_duration
from ..limits.budget import Purse
from ..limits.pacer import Permit
from ..models.prices import Usage
from ..tasks.call import Call
from .item import Item, piece_of
from .lane import Lane, Turn
from .replay import Replays
from .row_actions import ActionRules

if TYPE_CHECKING:
    from .plan import Plan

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
        plan: "Plan",
        journal: Journal,
        purse: Purse,
        last_good: Callable[[str, str | None, float], str | None],
        action_rules: ActionRules,
        replays: Replays,
        wake: Callable[[], None],
    ) -> None:
        self.plan, self.journal, self.last_good = plan, journal, last_good
        self.action_rules, self.replays, self.wake = action_rules, replays, wake
        self.rows_in_doubt = action_rules.store.rows_in_doubt()
        self.purse, self.usage = purse, Usage()
        # The model calls that a stored reply has made needless.
        self.replayed = 0
        self._watched_at = time.monotonic()
        self.stop: Stop | None = None
        self.makes_calls = True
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

    async def _wait(self, item: Item | None, wait: "asyncio.Future[T]", register: Callable[[], object]) -> T:
        if self.stop:
            raise Withdrawn
        register()
        self._waits.add(wait)
        if item:
            item.waits = [*item.waits, wait]
        self.wake()
        try:
            return await wait
        finally:
            if item:
                item.waits = [other for other in item.waits if other is not wait]
            self._waits.discard(wait)

    async def turn(self, item: Item, lane: Lane, *, counted: bool, patient: bool) -> Permit | None:
        if not self.makes_calls:
            raise Withdrawn
        turn = Turn(asyncio.get_running_loop().create_future(), counted, patient)
        try:
            return await self._wait(item, turn.granted, lambda: lane.turns.append(turn))
        except asyncio.CancelledError:
            # Time ran out just as the turn came.
            came = turn.granted.done() and not (turn.granted.cancelled() or turn.granted.exception())
            if ticket := came and turn.granted.result():
                lane.gate.withdraw(ticket)
            raise

    async def is_outage(self, item: Item, lane: Lane) -> bool:
        """Hold an item until it is clear whether its error was its own, so no outage uses up attempts."""
        verdict: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        return await self._wait(item, verdict, lambda: lane.suspects.append((time.monotonic(), verdict)))

    async def sleep(
        self, item: Item | None, seconds: float, or_until: "asyncio.Future[None] | None" = None
    ) -> None:
        wait: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        def end(*_: object) -> None:
            if not wait.done():
                wait.set_result(None)

        def register() -> None:
            if seconds < math.inf:
                wait.get_loop().call_later(seconds, end)
            if or_until:
                or_until.add_done_callback(end)

        await self._wait(item, wait, register)

    def halt_for_budget(self) -> None:
        spent = (
            f"${self.purse.spent:.4g} is spent, and another call could pass the budget of "
            f"${self.purse.limit:g}."
        )
        self.halt("max_cost", f"{spent}\nRaise limits.max_cost to go on.")

    def halt_for_outage(self, seconds: float, cause: Failure) -> None:
        self.halt("outage", f"No answer for {show_duration(seconds)}. {cause}\nCheck that the server is up.")

    def pay(self, usage: Usage | None, failure: Failure | None) -> None:
        """For one call to a model."""
        if usage:
            self.usage.add(usage)
            self.purse.pay(usage.cost or 0.0)
        elif failure and failure.uncertain and not failure.status:
            self.purse.pay_unknown()
        elif not failure and self.plan.job.settings.limits.max_cost:
            self.halt(
                "max_cost", "The server does not report tokens, so limits.max_cost cannot be kept. Remove it."
            )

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
            if (outer := piece_of(call).within) and outer.timed_out:
                raise asyncio.CancelledError from None
            message = f"no result within {call.timeout:g}s"
            if hint := self.plan.executors.blocking.hint:
                message += f". {hint}"
            raise Failure("Timeout", message, uncertain=True) from None
        finally:
            del self.calls[call]
            while call.timed_out and task and task.uncancel():
                pass

    def postpone_deadlines(self, seconds: float) -> None:
        """Time in which the process stood still is no call's own."""
        self._watched_at += seconds
        for call in self.calls:
            call.deadline += seconds

    def enforce_deadlines(self, now: float) -> None:
        passed, self._watched_at = now - self._watched_at, now
        for call, task in self.calls.items():
            if self.plan.has_parts and piece_of(call).item.is_waiting:
                call.deadline += passed  # rate limits and outages are not the row's time
            elif now > call.deadline:
                call.timed_out = True
                call.deadline = now + STUCK_GRACE  # time to clean up, then it is cancelled again
                task.cancel()
