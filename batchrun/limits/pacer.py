"""Everything that decides when one endpoint may have its next call."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import Failure
from ..events import EventKind, Wait, WaitKind
from ..job.settings import MAX_CONCURRENCY, BreakerSettings, LimitSettings
from ..job.values import show_duration
from ..policy.rate_headers import Allowance
from .breaker import Breaker
from .concurrency import AutoConcurrency, CrowdCap
from .silence import Silence
from .spacing import LONG_MINUTE, ReportedLimit, Spacing, TokenLimit
from .throttle import Throttle

# The first call goes alone for this long at most, so that a dead key costs one request.
LONE_CALL_WAIT = 2.0
# A concurrency above this does not start all at once: the first calls speed up over a third of a second.
SAFE_BURST = 64
WARM_UP_CALLS = 1000
_RATE_LIMIT = "rate limit"


@dataclass(slots=True)
class Permit:
    """One call's leave to go."""

    started: float
    call: int
    # Its place among the calls that the breaker counts, or 0.
    number: int
    crowd: int
    probe: bool
    sampled: bool = False
    tokens: float = 0.0


class Note(NamedTuple):
    """A change of state, for the event log."""

    kind: EventKind
    action: str
    failure: Failure | None = None


class Pacer:
    def __init__(
        self,
        limits: LimitSettings,
        breaker: BreakerSettings,
        *,
        timeout: float,
        max_wait: float,
        one_address: bool,
        lone_first_call: bool,
        expected_tokens: float = 0.0,
    ) -> None:
        self.breaker = Breaker(breaker, one_address=one_address)
        self.silence = Silence(breaker, one_address=one_address)
        self.throttle = Throttle(max_wait)
        self.busy = 0
        self.calls = 0
        # What the machine has room for.
        self.ceiling = MAX_CONCURRENCY
        self.notes: list[Note] = []
        self._fixed = limits.concurrency or 0
        self._auto = None if limits.concurrency else AutoConcurrency(timeout)
        self._cap = CrowdCap()
        self._rpm = Spacing(limits.rpm / LONG_MINUTE) if limits.rpm else None
        self._tpm = TokenLimit(limits.tpm) if limits.tpm else None
        self._ramp = Spacing()
        self._budgets: dict[str, ReportedLimit] = {}
        self._tokens = expected_tokens
        self._measured_calls = 0
        self._lone_until = math.inf if lone_first_call else -math.inf
        self._warm_up_calls = 0 if 0 < self._fixed <= SAFE_BURST else max(self._fixed, WARM_UP_CALLS)
        # False while nothing but a fixed concurrency applies, which keeps the usual call cheap.
        self._paced = bool(self._auto or self._rpm or self._tpm or lone_first_call or self._warm_up_calls)
        self._stays_paced = bool(self._auto or self._rpm or self._tpm)

    @property
    def concurrency(self) -> int:
        wanted = self._auto.limit if self._auto else self._fixed
        return wanted if wanted < self.ceiling else self.ceiling

    def opens_at(self) -> float:
        """When the next call may go; infinity if one has to end first."""
        if self.busy >= self.concurrency:
            return math.inf
        if not self._paced:
            return -math.inf
        if self.busy >= self._cap.limit or (self.busy >= self.breaker.ramp and not self.breaker.cause):
            return math.inf
        return max(self._holds())[0]

    def _holds(self) -> list[tuple[float, str]]:
        """Until when each limit holds the next call back, and what a person knows that limit as."""
        holds = [(self.throttle.spacing.free_at, _RATE_LIMIT), (self._ramp.free_at, "")]
        if self.busy:
            holds.append((self._lone_until, "first call"))
        if self.breaker.cause:
            holds.append((self.breaker.probe_at, "outage"))
        if self._rpm:
            holds.append((self._rpm.free_at, "limits.rpm"))
        if self._tpm:
            holds.append((self._tpm.free_at(self._tokens, self.busy), "limits.tpm"))
        for unit, budget in self._budgets.items():
            # With room for a dear call, as the next one's cost is only a guess.
            holds.append((budget.free_at(2 * self._cost(unit)), _RATE_LIMIT))
        return holds

    def _cost(self, unit: str) -> float:
        return self._tokens if unit == "tokens" else 1

    def waiting_for(self, now: float) -> Wait | None:
        if cause := self.breaker.cause:
            next_probe = show_duration(max(self.breaker.probe_at - now, 0))
            return Wait(WaitKind.OUTAGE, f"outage ({cause.type}), next probe in {next_probe}")
        until, limit = max(self._holds())
        kind = WaitKind.RATE_LIMIT if limit is _RATE_LIMIT else WaitKind.ROUTINE
        is_held = bool(limit) and until > now - 0.1
        if is_held and until > now + 1:
            return Wait(kind, f"{limit}, {show_duration(until - now)} to go")
        if is_held and kind is WaitKind.RATE_LIMIT and self.throttle.rate < math.inf:
            return Wait(kind, f"{limit}, pacing at {self.throttle.rate:.3g}/s")
        if self.busy >= self._cap.limit:
            return Wait(WaitKind.RATE_LIMIT, f"{_RATE_LIMIT}, {self._cap.limit:.0f} calls at once")
        return Wait(kind, limit) if is_held else None

    def enter(self, now: float, counted: bool = True) -> Permit:
        self.busy += 1
        self.calls += 1
        permit = Permit(now, self.calls, self.breaker.start(now, counted), self.busy, self.breaker.is_open)
        self.throttle.start(now)
        if self._paced:
            self._charge(permit, now)
        return permit

    def _charge(self, permit: Permit, now: float) -> None:
        permit.tokens = self._tokens
        if self._lone_until == math.inf:
            self._lone_until = now + LONE_CALL_WAIT
        # Spread growth out, so that the first 429 can stop the calls behind it.
        ramp = 100 + 8 * self.calls if self.calls <= self._warm_up_calls else math.inf
        if auto := self._auto:
            permit.sampled = auto.start(self.busy, now)
            if auto.latency:
                ramp = min(ramp, 3 * auto.limit / auto.latency)
        self._ramp.per_second = ramp
        self._ramp.take(1, now)
        if self._rpm:
            self._rpm.take(1, now)
        if self._tpm:
            self._tpm.take(permit.call, self._tokens, now)
        for unit, budget in self._budgets.items():
            budget.take(self._cost(unit), now)

    def withdraw(self, permit: Permit) -> None:
        """The call was never made, so it says nothing about the endpoint."""
        self.busy -= 1
        if self._auto and permit.sampled:
            self._auto.abandoned(permit.started)
        if permit.call == 1 and self._lone_until > -math.inf:
            self._lone_until = math.inf

    def leave(self, permit: Permit, now: float, failure: Failure | None = None, outage: bool = False) -> None:
        """`outage` says that the failure may be the endpoint's rather than the row's."""
        self.busy -= 1
        if not outage:
            self.silence.answered(permit.started)
        if failure is None and not self._paced:
            self.breaker.ever_reached = True
            return
        self._stays_paced |= failure is not None
        self._paced = self._stays_paced or self.calls < self._warm_up_calls
        self._lone_until = -math.inf
        self._tell_breaker(permit, now, failure if outage else None)
        if failure and failure.type == "RateLimit":
            self._slow_down(permit, now, failure)
        elif not outage:
            self._cap.accepted(permit.crowd)
        if auto := self._auto:
            timed_out = failure is not None and failure.type == "Timeout"
            if timed_out:
                auto.timed_out(permit.started, now)
            if permit.sampled and failure and not timed_out:
                auto.abandoned(permit.started)
            elif permit.sampled:
                auto.answered(permit.started, now)

    def _tell_breaker(self, permit: Permit, now: float, failure: Failure | None) -> None:
        breaker, was_open = self.breaker, self.breaker.is_open
        if failure:
            breaker.failed(permit.number, failure, permit.started, now)
        else:
            breaker.answered(permit.started)
        if breaker.is_open and not was_open:
            self.notes.append(
                Note(EventKind.BREAKER, "opened: calls wait, and one at a time probes", failure)
            )
        elif was_open and not breaker.is_open:
            self.notes.append(
                Note(EventKind.BREAKER, f"closed after {show_duration(now - breaker.opened_at)}")
            )

    def _slow_down(self, permit: Permit, now: float, failure: Failure) -> None:
        before = self._cap.limit
        if self._cap.refused(permit.crowd, failure.crowded, permit.call, self.calls):
            if self._cap.limit != before:
                self.notes.append(
                    Note(EventKind.PACE, f"at most {self._cap.limit:.0f} calls at once", failure)
                )
        elif self.throttle.refused(permit.call, permit.started, now, failure.retry_after):
            pause = self.throttle.spacing.free_at - now
            then = f"pause for {show_duration(pause)}, then " if pause > 0.1 else ""
            rate = (
                f"{self.throttle.rate:.3g} calls a second" if self.throttle.rate < math.inf else "full speed"
            )
            self.notes.append(Note(EventKind.PACE, then + rate, failure))

    def observe(self, permit: Permit, tokens: float, allowances: Sequence[Allowance]) -> None:
        """Learn from a model's reply what a call costs and how much the server has left."""
        if tokens:
            self._measured_calls += 1
            self._tokens += (tokens - self._tokens) / min(self._measured_calls, 20)
            if self._tpm:
                self._tpm.correct(permit.call, tokens)
        for allowance in allowances:
            self._paced = self._stays_paced = True
            budget = self._budgets.setdefault(allowance.unit, ReportedLimit())
            spent = (self.calls - permit.call) * self._cost(allowance.unit)
            budget.report(allowance, spent, permit.started)
