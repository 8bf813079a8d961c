"""One loop hands out slots and commits.

Each round grants what it can and then commits, before any granted call runs. So a slot is reused only once
its last item is safe, and the checkpoint always knows what is in flight.
"""

import asyncio
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..checkpoint.journal import Event, Journal, Ledger
from ..checkpoint.queue import Queue, QueuedItem
from ..errors import WriteError
from ..job.values import show_duration
from ..limits.budget import Purse
from ..limits.pacer import Permit
from .clock import AwakeLoop
from .floor import STUCK_GRACE, Floor, Withdrawn
from .item import Item, Piece
from .lane import Lane
from .life import obtain
from .plan import Plan
from .replay import Replays
from .row_actions import ActionRules
from .tally import Tally

if TYPE_CHECKING:
    from .courier import Courier

# Started and unfinished items, as a multiple of the concurrency.
STARTED_PER_SLOT = 4
WATCH_INTERVAL = 0.05


class Scheduler:
    def __init__(
        self,
        plan: Plan,
        queue: Queue,
        journal: Journal,
        last_good: Callable[[str, str | None, float], str | None],
        counts: dict[str, int],
        earlier: Ledger,
        action_rules: ActionRules,
        replays: Replays,
    ) -> None:
        """`earlier` is what the batch's earlier runs have spent."""
        self.queue, self._earlier = queue, earlier
        spent = (earlier.cost_usd or 0) + earlier.unconfirmed_usd
        purse = Purse(plan.job.settings.limits.max_cost, spent, earlier.dearest_usd)
        self.floor = Floor(plan, journal, purse, last_good, action_rules, replays, self._wake)
        self.tally = Tally(self.floor, counts)
        self.loop = AwakeLoop()
        # How long the process has stood still in all, and when it last went on.
        self._suspended, self._woke_at = 0.0, -math.inf
        self._settings = plan.job.settings
        self._main = plan.main.lane
        # Later steps and fallbacks first: their items are nearest to done.
        self._lanes = list(dict.fromkeys(route.lane for route in reversed(plan.routes)))
        self._slotted = [lane for lane in self._lanes if lane.takes_slot]
        self._models = [lane for lane in self._lanes if lane.is_model]
        vital = (route.lane for route in plan.routes if route.is_vital and not route.has_parts)
        self._vital = list(dict.fromkeys(vital))
        self._live: dict[Item, asyncio.Task[None]] = {}
        # The next in the queue, once it has been looked up in the call store.
        self._upcoming: Piece | None = None
        self._round_due = self._aborted = False
        self._timer: asyncio.TimerHandle | None = None
        self._began = self._unstuck_at = time.monotonic()
        self._over: asyncio.Future[None] = self.loop.create_future()
        # Why no call is starting, for the progress line.
        self.waiting_for = ""
        # With a batch API, it fills the queue as the run goes on.
        self.courier: Courier | None = None
        self._errand: asyncio.Task[None] | None = None

    async def run(self) -> None:
        if self.courier:
            self._errand = self.loop.create_task(self._send_courier(self.courier))
        self._wake()
        try:
            while not self._over.done():
                await asyncio.wait([self._over], timeout=WATCH_INTERVAL)
                self._watch(time.monotonic())
            self._over.result()
        finally:
            self._aborted = True
            tasks = [*self._live.values(), *filter(None, [self._errand])]
            for task in tasks:
                task.cancel()
            if tasks:  # long enough to kill their processes
                await asyncio.wait(tasks, timeout=0.5)
            self.floor.plan.executors.close()
            for route in self.floor.plan.routes:
                await route.task.close()

    async def _send_courier(self, courier: "Courier") -> None:
        try:
            await courier.run()
        except WriteError as error:
            self.floor.halt("write_failed", str(error))
        except Exception as error:
            self.abort(error)
        finally:
            self._errand = None
            self._wake()

    def abort(self, error: BaseException | None = None) -> None:
        """End without waiting for calls in flight."""
        if not self._over.done():
            self._over.set_exception(error) if error else self._over.set_result(None)

    @property
    def left_work(self) -> bool:
        return self.tally.finished < self.queue.size and (self.floor.stop is not None or not self.courier)

    @property
    def cost_usd(self) -> float | None:
        """Of the batch so far."""
        costs = [cost for cost in (self._earlier.cost_usd, self.floor.usage.cost) if cost is not None]
        return sum(costs) if costs else None

    def _wake(self) -> None:
        if not self._round_due:
            self._round_due = True
            self.loop.call_soon(self._round)

    def _round(self) -> None:
        self._round_due = False
        if self._over.done():
            return
        try:
            if not self.floor.stop:
                self._grant(time.monotonic())
            self._commit()
        except Exception as error:
            # What was granted in this round must not run unrecorded.
            for task in self._live.values():
                task.cancel()
            if isinstance(error, WriteError):
                self.floor.halt("write_failed", str(error))
            self.abort(None if isinstance(error, WriteError) else error)
        if not (self._live or self._errand) and (self.floor.stop or not self.queue.remaining):
            self.abort()

    def _commit(self) -> None:
        journal = self.floor.journal
        for lane in self._lanes:
            while lane.gate.notes:
                kind, action, cause = lane.gate.notes.pop(0)
                error_type, message = (cause.type, cause.message) if cause else (None, None)
                journal.event(
                    Event(kind, lane.name, action, time.time(), error_type=error_type, message=message)
                )
        if self._models:
            usage, purse = self.floor.usage, self.floor.purse
            unconfirmed = purse.unconfirmed + purse.dearest * sum(lane.gate.busy for lane in self._models)
            journal.ledger = Ledger(
                usage.input,
                usage.output,
                usage.cached,
                usage.cost,
                unconfirmed,
                purse.dearest,
                self.floor.replayed,
            )
        journal.commit([item.queued.work_id for item in self._live if not (item.waits and item.is_waiting)])
        self.floor.announce_commit()

    def _grant(self, now: float) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        opens = min(self._serve_turns(lane, now) for lane in self._lanes)
        opens = min(opens, self._start_items(now))
        if opens < math.inf:
            self._timer = self.loop.call_later(opens - now, self._wake)
        for lane in self._vital:
            if lane.suspects and not self._room_to_start():
                # No new item will tell whether this is an outage, and those in flight are too few to.
                too_few = len(lane.suspects) + lane.gate.busy < self._settings.breaker.min_calls
                if too_few or not lane.gate.busy:
                    lane.judge_suspects(outage=False)

    def _opens_at(self, lane: Lane) -> float:
        limits = self._settings.limits
        shares_slots = limits.concurrency and lane.takes_slot and len(self._slotted) > 1
        if shares_slots and sum(other.gate.busy for other in self._slotted) >= (limits.concurrency or 0):
            return math.inf
        if limits.max_cost and lane.is_model and not self._can_afford():
            return math.inf
        return lane.opens_at()

    def _can_afford(self) -> bool:
        purse, in_flight = self.floor.purse, sum(lane.gate.busy for lane in self._models)
        if not (allowed := purse.allows(in_flight)) and not in_flight:
            self.floor.halt_for_budget()
        return allowed

    def _serve_turns(self, lane: Lane, now: float) -> float:
        """Returns when to look again."""
        opens, breaker = math.inf, lane.gate.breaker
        untried_items_probe = (
            breaker.cause and lane is self._main and self.queue.remaining and not self.courier
        )
        while lane.turns and not untried_items_probe and (opens := self._opens_at(lane)) <= now:
            turn, opens = lane.next_turn(), math.inf
            if not turn.granted.done():
                turn.granted.set_result(lane.gate.enter(now, turn.counted))
        if breaker.cause:
            lane.turn_away_impatient()
        return opens

    def _room_to_start(self) -> int:
        slots = max(lane.gate.concurrency for lane in self._slotted)
        suspects = min(sum(len(lane.suspects) for lane in self._vital), self._settings.breaker.min_calls)
        return max(min(self.queue.remaining, STARTED_PER_SLOT * slots + suspects - len(self._live)), 0)

    def _room_among_parts(self) -> int:
        """How many may start now. A task with parts takes no slot itself, so it goes by what they need."""
        if not self.floor.plan.main.has_parts:
            return self.queue.remaining
        if any(lane.turns and not lane.gate.breaker.is_open for lane in self._lanes):
            return 0
        if most := self._settings.limits.concurrency:
            return most - sum(not item.is_waiting for item in self._live)
        return self._vital[0].gate.concurrency - self._vital[0].gate.busy

    def _start_items(self, now: float) -> float:
        """Returns when to look again."""
        main, queue, room = self._main, self.queue, self._room_to_start()
        for started in range(min(self._room_among_parts(), queue.remaining)):
            if (stop := self.tally.reason_to_stop()) and self.courier:
                self.floor.makes_calls = False  # replies that are paid for are still judged
            elif stop:
                self.floor.halt(*stop)
            if started < room and self._next_needs_no_call():
                self._start(queue.take(), None)
                continue
            # A batch API's reply needs no turn, and the few other rows wait for theirs.
            opens = math.inf if self.courier else self._opens_at(main)
            is_down = main.gate.breaker.cause
            if self.floor.stop:
                break
            if opens <= now and is_down:
                self._start(queue.take_far(), now)
            elif started >= room:
                return opens if is_down else math.inf
            elif opens <= now:
                self._start(queue.take(), now)
            elif self.courier or (is_down and self.floor.plan.chain.fallbacks):
                self._start(queue.take(), None)
            else:
                return opens
        return math.inf

    def _next_needs_no_call(self) -> bool:
        """A row with a stored reply is not held to the model's pace, budget or health."""
        floor = self.floor
        if not (floor.replays.may_find and floor.plan.main.prompt) or floor.stop or self.courier:
            return False
        piece = self._upcoming = self._piece_for(self.queue.peek())
        piece.lookup = piece.lookup or piece.look_up(floor.plan.main)
        return bool(piece.lookup.stored) or piece.lookup.request in floor.replays.in_flight

    def _piece_for(self, queued: QueuedItem) -> Piece:
        if self._upcoming and self._upcoming.item.queued is queued:
            return self._upcoming
        return Piece(Item(queued, self.floor), self.floor.plan.chain)

    def _start(self, queued: QueuedItem, call_at: float | None) -> None:
        piece = self._piece_for(queued)
        item = piece.item
        ticket = None if call_at is None else self._main.gate.enter(call_at, item.is_witness)
        if self.courier:
            item.mailed = self.courier.reply_for(queued.work_id)
        self.tally.start(item)
        self._live[item] = self.loop.create_task(self._see_through(piece, ticket))

    async def _see_through(self, piece: Piece, ticket: Permit | None) -> None:
        item = piece.item
        try:
            self.tally.record(item, await obtain(piece, ticket))
        except Withdrawn:
            self.tally.withdraw(item)
        except Exception as error:
            self.abort(error)
        finally:
            del self._live[item]
            if not self._aborted:
                self._wake()

    def _watch(self, now: float) -> None:
        floor, main = self.floor, self._main
        if (suspended := self.loop.clock.suspended(now)) > self._suspended:
            floor.postpone_deadlines(suspended - self._suspended)
            self._suspended, self._woke_at = suspended, now
        floor.enforce_deadlines(now)
        holds = (lane.gate.waiting_for(now) for lane in reversed(self._lanes) if lane.turns or lane is main)
        self.waiting_for = next(
            (w.text for w in holds if w), self.courier.waiting_for if self.courier else ""
        )
        if not self.waiting_for and self._live and all(i.is_waiting for i in self._live):
            self.waiting_for = f"{len(self._live)} to retry"
        if floor.stop:
            return
        limit = self._settings.limits.max_runtime
        if limit and now - self._began >= limit:
            floor.halt("max_runtime", f"The run reached limits.max_runtime ({show_duration(limit)}).")
        for lane in self._vital:
            self._watch_outage(lane, now)
        if not any(
            lane.stuck >= lane.gate.concurrency and (lane.turns or (lane is main and self.queue.remaining))
            for lane in self._lanes
        ):
            self._unstuck_at = now
        elif now - self._unstuck_at > STUCK_GRACE:
            floor.halt(
                "stuck_threads",
                (
                    "Every thread is stuck in a call that timed out. With `executor: process`, "
                    "such calls are killed."
                ),
            )

    def _watch_outage(self, lane: Lane, now: float) -> None:
        breaker = lane.gate.breaker
        if not breaker.cause or not (lane.turns or lane.gate.busy or self.queue.remaining):
            return
        if any(other.gate.busy for other in self._slotted if other is not lane):
            return
        down_for = now - max(breaker.opened_at, self.tally.last_fallback_at, self._woke_at)
        if down_for >= breaker.patience * (2 if lane.gate.busy else 1):
            self.floor.halt_for_outage(down_for, breaker.cause)
