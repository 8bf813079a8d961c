"""The scheduler starts rows, grants permits and commits, in rounds on one event loop.

Each round grants what it can and then commits, before any granted call runs. So a slot is reused only once
its last row is safe, and the checkpoint always knows what is in flight.
"""

import asyncio
import math
import time

from ..errors import WriteError
from ..events import Event, RowInFlight, Status, Wait, WaitKind
from ..job.values import show_duration
from ..limits.control import RunStopped
from ..limits.endpoints import Endpoints
from ..policy.stop import Stop, StopReason
from .fallbacks import run_step
from .inbox_reader import InboxReader
from .intake import intake_for
from .item import Item
from .row_workspace import RowWorkspace
from .run import Run
from .step_run import StepRun, step_of
from .tally import Tally

WATCH_INTERVAL = 0.05


class Scheduler:
    def __init__(self, run: Run, tally: Tally, inbox: InboxReader | None = None) -> None:
        self.run, self._tally, self._inbox = run, tally, inbox
        self._control, self._feed, plan = run.control, run.feed, run.plan
        self._endpoints = Endpoints(
            plan.endpoints,
            plan.required_endpoints,
            plan.job.settings,
            run.meter.budget,
            run.control,
            run.pause,
        )
        self._has_paid_calls = any(endpoint.is_paid for endpoint in plan.endpoints)
        for endpoint in plan.endpoints:
            endpoint.expect(lambda: run.feed.ready)
        # The rows that have started and not ended.
        self._running: dict[Item, asyncio.Task[None]] = {}
        self._intake = intake_for(run, self._endpoints, tally, self._running, self._start)
        self._feeding: asyncio.Task[None] | None = None
        self._round_is_due = False
        self._timer: asyncio.TimerHandle | None = None
        self._over: asyncio.Future[None] = run.control.loop.create_future()
        self._waiting: Wait | None = None
        # The clock is read once a round and not for each row, which is exact enough for a row's age.
        self._began = self._now = run.control.now()
        # What the rows that have ended took in all.
        self.row_seconds = 0.0
        run.control.wake = self._wake

    async def run_to_end(self) -> None:
        self._wake()
        self._feeding = self._control.loop.create_task(self._run_feed())
        try:
            while not self._over.done():
                await asyncio.wait([self._over], timeout=WATCH_INTERVAL)
                self._watch(self._control.now())
            self._over.result()
        finally:
            self.abort()
            tasks = [*self._running.values(), *filter(None, [self._feeding])]
            for task in tasks:
                task.cancel()
            if tasks:
                # This is long enough for them to kill their processes.
                await asyncio.wait(tasks, timeout=0.5)
            await self.run.plan.close()

    def abort(self, error: BaseException | None = None) -> None:
        """End without waiting for calls in flight."""
        if self._over.done():
            return
        if error:
            self._over.set_exception(error)
        else:
            self._over.set_result(None)

    @property
    def is_over(self) -> bool:
        """Only cleaning up is left."""
        return self._over.done()

    @property
    def error(self) -> BaseException | None:
        return self._over.exception() if self._over.done() else None

    def status(self) -> Status:
        """Any thread may ask, also while the event loop is blocked."""
        tally, cost = self._tally, self.run.meter.batch_cost
        return Status(tally.counts, tally.finished, self._waiting, cost, self._feed.size, self._in_flight())

    def _in_flight(self) -> list[RowInFlight]:
        # Copying a dict's keys is one step for the interpreter, so the loop's thread cannot come between.
        items, calls = list(self._running), self.run.deadlines.calls()
        outer = {step_of(call).within for call in calls}
        # Of a row's calls, the one to name is the oldest that is not just waiting for another.
        steps = {step_of(call).item: step_of(call).label for call in reversed(calls) if call not in outer}
        now, rows = self._control.now(), []
        for item in items:
            waits = item.is_waiting
            step = item.latest_step if waits else steps.get(item, item.latest_step)
            rows.append(RowInFlight(item.key, step, now - item.started_at, item.queued.row, waits))
        return rows

    def _wake(self) -> None:
        if not (self._round_is_due or self._over.done()):
            self._round_is_due = True
            self._control.loop.call_soon(self._round)

    def _round(self) -> None:
        self._round_is_due = False
        if self._over.done():
            return
        self._now = self._control.now()
        try:
            if not self._control.stop:
                self._grant(self._now)
            self._commit()
        except Exception as error:
            # What was granted in this round must not run unrecorded.
            for task in self._running.values():
                task.cancel()
            if isinstance(error, WriteError):
                self._control.halt(Stop(StopReason.WRITE_FAILED, str(error)))
                self.abort()
            else:
                self.abort(error)
        if not (self._running or self._feeding) and (self._control.stop or not self._feed.ready):
            self.abort()

    def _grant(self, now: float) -> None:
        """Rows that have started come before new ones."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        opens = self._endpoints.grant(now, self._intake.probed_endpoint())
        opens = min(opens, self._intake.start_rows(now))
        if opens < math.inf:
            self._timer = self._control.loop.call_later(opens - now, self._wake)
        if self._endpoints.undecided_rows and (
            not self._intake.room() or self._endpoints.agents_fill_their_slots
        ):
            self._endpoints.release_undecided()

    def _commit(self) -> None:
        journal = self.run.journal
        for endpoint in self._endpoints:
            while endpoint.pacer.notes:
                kind, action, cause = endpoint.pacer.notes.pop(0)
                error_type, message = (cause.type, cause.message) if cause else (None, None)
                journal.event(
                    Event(kind, endpoint.name, action, time.time(), error_type=error_type, message=message)
                )
        if self._has_paid_calls or self.run.meter.has_charges:
            journal.spending = self.run.meter.spending(self._endpoints.paid_calls_in_flight)
        # A row that only waits cannot be what kills the process, so it is not listed as in flight.
        journal.commit(
            [item.queued.work_id for item in self._running if not (item.waits and item.is_waiting)]
        )
        self._control.announce_commit()

    def _start(self, step_run: StepRun) -> None:
        self._tally.start(step_run.item)
        step_run.item.started_at = self._now
        self._running[step_run.item] = asyncio.Task(self._run_row(step_run), loop=self._control.loop)

    async def _run_row(self, step_run: StepRun) -> None:
        item = step_run.item
        try:
            if workspaces := self.run.plan.workspaces:
                item.workspace = RowWorkspace(workspaces, self.run.journal, item.queued, item.records)
            self._tally.record(item, await run_step(step_run))
            if item.workspace:
                self._wake()  # The outcome is committed without waiting for this.
                await item.workspace.remove()
        except RunStopped:
            self._tally.leave_pending(item)
        except Exception as error:
            self.abort(error)
        finally:
            del self._running[item]
            # A pause says nothing of how long a row usually takes.
            lifted_at = self.run.pause.lifted_at
            self.row_seconds += self._now - (item.started_at if item.started_at > lifted_at else lifted_at)
            self._wake()

    async def _run_feed(self) -> None:
        try:
            await self._feed.run()
        except RunStopped:
            pass
        except WriteError as error:
            self._control.halt(Stop(StopReason.WRITE_FAILED, str(error)))
        except Exception as error:
            self.abort(error)
        finally:
            self._feeding = None
            self._wake()

    def _watch(self, now: float) -> None:
        """What goes by the clock, and not by a row's start or end."""
        self._now = now
        self.run.deadlines.enforce(now)
        self.run.pause.watch(now)
        if self._inbox and not self._over.done() and self._inbox.has_messages:
            self._commit()
            self._inbox.take_in(self._running)
        self._waiting = self._waiting_for(now)
        if not self._control.stop and (stop := self._reason_to_stop(now)):
            self._control.halt(stop)

    def _waiting_for(self, now: float) -> Wait | None:
        if wait := self._endpoints.waiting_for(now, self.run.plan.entry) or self._feed.waiting_for:
            return wait
        if self._running and all(item.is_waiting for item in self._running):
            return Wait(WaitKind.ROUTINE, f"{len(self._running)} to retry")
        return None

    def _reason_to_stop(self, now: float) -> Stop | None:
        plan, endpoints, has_new_rows = self.run.plan, self._endpoints, self._feed.ready > 0
        if (limit := plan.job.settings.limits.max_runtime) and now - self._began >= limit:
            message = f"The run reached limits.max_runtime ({show_duration(limit)})."
            if paused := self.run.pause.waiting_for(now):
                message += f" It was waiting: {paused.text}."
            return Stop(StopReason.MAX_RUNTIME, message)
        if stop := endpoints.stop_for_outage(now, self._tally.last_fallback_at, has_new_rows=has_new_rows):
            return stop
        return endpoints.stop_for_stuck_threads(now, plan.entry if has_new_rows else None)
