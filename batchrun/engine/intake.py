"""When the next row may start. The feed says which row that is."""

import math
from collections.abc import Callable, Collection

from ..checkpoint.queue import QueuedItem
from ..limits.endpoint import Endpoint
from ..limits.endpoints import Endpoints
from ..tasks.packer import Packer
from ..tasks.steps import Route
from .item import Item
from .run import Run
from .step_run import StepRun
from .tally import Tally

# Rows that have started and not ended, as a multiple of the concurrency. Most of the others wait to retry.
RUNNING_PER_SLOT = 4
# The same where rows share requests. It keeps memory flat, and is enough requests to tell an outage by.
MOST_PACKED_ROWS = 6144


class Intake:
    def __init__(
        self,
        run: Run,
        endpoints: Endpoints,
        tally: Tally,
        running: Collection[Item],
        start: Callable[[StepRun], None],
    ) -> None:
        self._run, self._feed, self._control = run, run.feed, run.control
        self._endpoints, self._tally, self._running, self._start = endpoints, tally, running, start

    def start_rows(self, now: float) -> float:
        """Start those that may. Returns when more may, or infinity if something has to end first."""
        raise NotImplementedError

    def probed_endpoint(self) -> Endpoint | None:
        """The one whose outage is probed by new rows, and not by those that have failed in it."""
        return None

    def room(self) -> int:
        """How many more rows may be running."""
        most = RUNNING_PER_SLOT * self._endpoints.concurrency + self._endpoints.undecided_rows
        return max(min(self._feed.ready, most - len(self._running)), 0)

    def _may_go_on(self) -> bool:
        if stop := self._tally.reason_to_stop():
            self._feed.stop_for_failures(stop)
        return not self._control.stop

    def _step_run(self, queued: QueuedItem) -> StepRun:
        return StepRun(Item(queued, self._run), self._run.plan.step)


class RouteIntake(Intake):
    """A row starts with the permit for its first call, so that one commit covers both."""

    # The next row, once it has been looked at.
    _upcoming: StepRun | None = None

    def probed_endpoint(self) -> Endpoint | None:
        return self._run.plan.entry if self._feed.has_probe else None

    def start_rows(self, now: float) -> float:
        feed, endpoint, room = self._feed, self._run.plan.entry, self.room()
        assert endpoint
        while feed.ready and self._may_go_on():
            # A probe needs no room, since the rows that fill it may all be waiting for the outage to end.
            may_probe = bool(endpoint.outage) and feed.has_probe
            if room <= 0 and not may_probe:
                break
            if room > 0 and self._next_needs_no_permit():
                self._start(self._take())
            elif (opens := self._endpoints.opens_at(endpoint)) <= now:
                step_run = self._step_run(feed.take_probe()) if may_probe else self._take()
                self._start_with_permit(step_run, endpoint, now)
            elif stop := self._endpoints.stop_for_budget(endpoint):
                self._control.halt(stop)
            elif room > 0 and endpoint.outage and self._run.plan.step.fallbacks:
                # With no permit, it finds the endpoint down and takes a fallback.
                self._start(self._take())
            else:
                return opens
            room -= 1
        return math.inf

    def _start_with_permit(self, step_run: StepRun, endpoint: Endpoint, now: float) -> None:
        step_run.permit = endpoint.enter(now, step_run.item.is_evidence)
        self._start(step_run)

    def _next_needs_no_permit(self) -> bool:
        """A row whose reply is at hand is not held to the model's pace, budget or health."""
        run = self._run
        if run.replies.is_empty and not self._feed.brings_replies:
            return False
        step_run = self._peek()
        if step_run.item.batch_reply or not self._control.allows_calls:
            return True
        lookup = step_run.look_up_main()
        return bool(lookup.stored) or lookup.request in run.replies.in_flight

    def _peek(self) -> StepRun:
        queued = self._feed.peek()
        if not (self._upcoming and self._upcoming.item.queued is queued):
            self._upcoming = self._step_run(queued)
            self._upcoming.item.batch_reply = self._feed.reply_for(queued)
        return self._upcoming

    def _take(self) -> StepRun:
        queued, upcoming = self._feed.take(), self._upcoming
        return upcoming if upcoming and upcoming.item.queued is queued else self._step_run(queued)


class WorkflowIntake(Intake):
    """A sequence or an agent takes no permit itself, so rows start while their steps have free slots."""

    def start_rows(self, now: float) -> float:
        entry = self._run.plan.entry
        for _ in range(min(self.room(), self._free_slots(now))):
            if not self._may_go_on():
                break
            if entry:
                # `limits.rpm` is for rows here, as no step calls a model.
                if (opens := entry.opens_at()) > now:
                    return opens
                entry.cancel(entry.pacer.enter(now, False))
            self._start(self._step_run(self._feed.take()))
        return math.inf

    def _free_slots(self, now: float) -> int:
        if any(endpoint.requests and not endpoint.outage for endpoint in self._endpoints):
            return 0
        if self._run.pause.is_on(now):
            # One more row makes sure that the same one need not probe for ever.
            return 1 if all(item.is_waiting for item in self._running) else 0
        if most := self._run.plan.job.settings.limits.concurrency:
            return most - sum(1 for item in self._running if not item.is_waiting)
        first = self._endpoints.required[0].pacer
        return first.concurrency - first.busy


class PackingIntake(Intake):
    """The first step's requests are shared, so rows start until the next request is full."""

    @property
    def _packer(self) -> Packer:
        packer = self._run.plan.routes[0].packer
        assert packer
        return packer

    def room(self) -> int:
        # With `for_each`, one row has many texts in flight.
        taken = max(len(self._running), self._packer.rows_in_flight)
        return max(min(self._feed.ready, MOST_PACKED_ROWS - taken), 0)

    def start_rows(self, now: float) -> float:
        feed, packer = self._feed, self._packer
        for _ in range(min(self.room(), packer.most_rows - packer.rows_in_line)):
            if not self._may_go_on():
                return math.inf
            step_run = self._step_run(queued := feed.take())
            step_run.item.batch_reply = feed.reply_for(queued)
            self._start(step_run)
        return math.inf


def intake_for(
    run: Run, endpoints: Endpoints, tally: Tally, running: Collection[Item], start: Callable[[StepRun], None]
) -> Intake:
    kind: type[Intake] = RouteIntake if isinstance(run.plan.step.main, Route) else WorkflowIntake
    if run.plan.routes and run.plan.routes[0].packer:
        kind = PackingIntake
    return kind(run, endpoints, tally, running, start)
