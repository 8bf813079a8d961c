"""All of a run's endpoints, and the limits that they share: the concurrency and the budget."""

import math
from collections.abc import Iterator, Sequence

from ..events import Wait
from ..job.settings import Settings
from ..policy.stop import Stop, StopReason
from .budget import Budget
from .control import Control
from .endpoint import Endpoint
from .pause import JobPause

# How long a thread that timed out is given to end before its row, or the run, gives up on it.
STUCK_GRACE = 5.0


class Endpoints:
    def __init__(
        self,
        endpoints: Sequence[Endpoint],
        required: Sequence[Endpoint],
        settings: Settings,
        budget: Budget,
        control: Control,
        pause: JobPause,
    ) -> None:
        """`endpoints` are in the order that a row meets them. No row can do without the `required` ones."""
        # Fallbacks and later steps are served first, as their rows are nearest to done.
        self._all = list(reversed(endpoints))
        self.required = required
        self._with_slots = [endpoint for endpoint in self._all if endpoint.takes_slot]
        self._paid = [endpoint for endpoint in self._all if endpoint.is_paid]
        self._budget, self._control, self._breaker = budget, control, settings.breaker
        # One endpoint keeps to limits.concurrency by itself. Several have to share it.
        self._shared_slots = settings.limits.concurrency if len(self._with_slots) > 1 else None
        self._not_stuck_at, self._pause = control.now(), pause

    def __iter__(self) -> Iterator[Endpoint]:
        return iter(self._all)

    @property
    def paid_calls_in_flight(self) -> int:
        return sum(endpoint.pacer.busy for endpoint in self._paid)

    @property
    def concurrency(self) -> int:
        return max([endpoint.pacer.concurrency for endpoint in self._with_slots])

    def opens_at(self, endpoint: Endpoint) -> float:
        """When its next call may go; infinity if one has to end first."""
        if self._pause.is_holding:
            return math.inf
        shares_slots = self._shared_slots and endpoint.takes_slot
        if shares_slots and sum(other.pacer.busy for other in self._with_slots) >= (self._shared_slots or 0):
            return math.inf
        if endpoint.is_paid and self._budget.limit < math.inf and not self._can_afford_a_call():
            return math.inf
        return endpoint.opens_at()

    def _can_afford_a_call(self) -> bool:
        return self._budget.allows(self.paid_calls_in_flight)

    def stop_for_budget(self, wanted: Endpoint) -> Stop | None:
        """For when a call waits. Calls in flight may turn out cheap enough to leave room for it."""
        if not wanted.is_paid or self._budget.limit == math.inf or self.paid_calls_in_flight:
            return None
        return None if self._can_afford_a_call() else self._budget.stop()

    def grant(self, now: float, probed_by_new_rows: Endpoint | None) -> float:
        """Give permits to the rows that wait for them. Returns when more may be given."""
        soonest = math.inf
        for endpoint in self._all:
            while endpoint.requests and not (endpoint is probed_by_new_rows and endpoint.outage):
                if (opens := max(self.opens_at(endpoint), endpoint.opens_for_requests())) > now:
                    soonest = min(soonest, opens)
                    if stop := self.stop_for_budget(endpoint):
                        self._control.halt(stop)
                    break
                endpoint.grant_next(now)
            if endpoint.requests and endpoint.outage:
                endpoint.turn_away()
        return soonest

    @property
    def undecided_rows(self) -> int:
        """How many are held to hear whether they have met an outage, up to the number that would tell."""
        return min(sum([len(endpoint.undecided) for endpoint in self.required]), self._breaker.min_calls)

    @property
    def agents_fill_their_slots(self) -> bool:
        """Then no new row can reach the model until one of them ends."""
        return any(each.waits_on_model and self.opens_at(each) == math.inf for each in self._with_slots)

    def release_undecided(self) -> None:
        """For when no new row can start. Errors are then the rows' own, unless calls in flight can tell."""
        for endpoint in self.required:
            busy = endpoint.pacer.busy
            if not busy or len(endpoint.undecided) + busy < self._breaker.min_calls:
                endpoint.tell_undecided(is_outage=False)

    def waiting_for(self, now: float, wanted_by_new_rows: Endpoint | None) -> Wait | None:
        if paused := self._pause.waiting_for(now):
            return paused
        wanted = (each for each in reversed(self._all) if each.requests or each is wanted_by_new_rows)
        return next(filter(None, (endpoint.pacer.waiting_for(now) for endpoint in wanted)), None)

    def stop_for_outage(self, now: float, last_fallback_at: float, *, has_new_rows: bool) -> Stop | None:
        """A run gives up on an endpoint only while it gets nothing else done."""
        for endpoint in self.required:
            breaker, busy = endpoint.pacer.breaker, endpoint.pacer.busy
            if not breaker.cause or not (endpoint.requests or busy or has_new_rows):
                continue
            others = (
                other for other in self._with_slots if other is not endpoint and not other.waits_on_model
            )
            if any(other.pacer.busy for other in others):
                continue
            down_for = now - max(breaker.opened_at, last_fallback_at, self._pause.until)
            # A probe that is under way gets as long again to be answered.
            if down_for >= (2 * breaker.patience if busy else breaker.patience):
                return Stop.for_outage(down_for, breaker.cause)
        return None

    def stop_for_stuck_threads(self, now: float, wanted_by_new_rows: Endpoint | None) -> Stop | None:
        wanted = (each for each in self._all if each.requests or each is wanted_by_new_rows)
        if not any(endpoint.stuck >= endpoint.pacer.concurrency for endpoint in wanted):
            self._not_stuck_at = now
        if now - self._not_stuck_at <= STUCK_GRACE:
            return None
        return Stop(
            StopReason.STUCK_THREADS,
            "Every thread is stuck in a call that timed out. "
            "With `executor: process`, such calls are killed.",
        )
