"""Everything that decides when one endpoint may have its next call.

Two things hold a call back. One is the number in flight: the concurrency, a cap that the server enforces, and
the breaker's gradual return. The other is time: the breaker's wait for a probe, and each `Limit` in force.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import Failure
from ..events import EventKind, Wait, WaitKind
from ..job.setting_types import MAX_CONCURRENCY
from ..job.settings import BreakerSettings, LimitSettings
from ..job.values import show_duration
from ..policy.rate_headers import Allowance
from .breaker import Breaker
from .concurrency import AutoConcurrency, Hosting
from .server_cap import ServerCap
from .silence import Silence
from .spacing import CallsPerMinute, Limit, ReportedLimit, TokensPerMinute
from .start_up import FirstCalls, WarmUp
from .throttle import Throttle

# A function or a command may call a model too. With a dead key, this many calls are all that it makes.
FIRST_CALLS_OF_CODE = 8
# Up to this concurrency, calls may all start at the same moment.
SAFE_BURST = 64
# The guess at a call's tokens is an average over about this many replies.
TOKEN_SAMPLE = 20


@dataclass(slots=True)
class Permit:
    """Lets one call be made. It goes back to the pacer through `leave` or `withdraw`."""

    started: float
    # Its place among all of the endpoint's calls, from 1.
    number: int
    # Its place among the calls that the breaker counts, or 0.
    breaker_number: int
    # How many calls were in flight as it started, itself included.
    in_flight: int
    # Whether it tests an endpoint that is down.
    probe: bool
    # In a pool, the member that the call goes to.
    member: int = 0


class Note(NamedTuple):
    """A change of state, for the event log."""

    kind: EventKind
    action: str
    failure: Failure | None = None


class Pacing(ABC):
    """What an endpoint asks of its pacer, or of that of a pool."""

    def __init__(self, breaker: BreakerSettings, *, one_address: bool) -> None:
        self.breaker = Breaker(breaker, one_address=one_address)
        self.silence = Silence(breaker, one_address=one_address)
        # Calls in flight, and the most that the machine has room for.
        self.busy, self.ceiling = 0, MAX_CONCURRENCY
        self.notes: list[Note] = []

    @property
    @abstractmethod
    def concurrency(self) -> int: ...

    @abstractmethod
    def opens_at(self) -> float:
        """When the next call may go; infinity if one has to end first."""

    @abstractmethod
    def waiting_for(self, now: float) -> Wait | None: ...

    @abstractmethod
    def enter(self, now: float, counted: bool = True) -> Permit:
        """A call starts. `counted` says whether its failure would be evidence of an outage."""

    @abstractmethod
    def withdraw(self, permit: Permit) -> None:
        """The call was never made, so it says nothing about the endpoint."""

    @abstractmethod
    def leave(self, permit: Permit, now: float, failure: Failure | None = None, outage: bool = False) -> None:
        """A call has ended. `outage` says that its failure may be the endpoint's rather than the row's."""

    @abstractmethod
    def observe(self, permit: Permit, tokens: float, allowances: Sequence[Allowance]) -> None:
        """Learn from a model's reply what a call costs and how much the server has left."""


class Pacer(Pacing):
    def __init__(
        self,
        limits: LimitSettings,
        breaker: BreakerSettings,
        *,
        timeout: float,
        max_wait: float,
        hosting: Hosting | None,
    ) -> None:
        """`hosting` is None for an endpoint that is no model."""
        super().__init__(breaker, one_address=hosting is not None)
        self._sent = 0
        self._fixed = limits.concurrency or 0
        self._auto = None if self._fixed else AutoConcurrency(timeout, hosting or Hosting.UNKNOWN)
        self._server_cap = ServerCap()
        self._throttle = Throttle(max_wait)
        self._reported: dict[str, ReportedLimit] = {}
        # What the next call is expected to cost, and how many replies have said what they cost.
        self._tokens, self._token_counts = 0.0, 0
        self._first_calls = FirstCalls(1 if hosting else FIRST_CALLS_OF_CODE)
        self._warm_up = WarmUp(self._fixed, self._auto)
        self._tpm = TokensPerMinute(limits.tpm) if limits.tpm else None
        # Only those that can hold a call back now, which keeps the usual call cheap.
        self._limits: list[Limit] = [self._first_calls]
        if self._auto or self._fixed > SAFE_BURST:
            self._limits.append(self._warm_up)
        if limits.rpm:
            self._limits.append(CallsPerMinute(limits.rpm))
        if self._tpm:
            self._limits.append(self._tpm)

    @property
    def concurrency(self) -> int:
        wanted = self._auto.limit if self._auto else self._fixed
        return wanted if wanted < self.ceiling else self.ceiling

    def opens_at(self) -> float:
        busy, breaker = self.busy, self.breaker
        if busy >= self.concurrency or busy >= self._server_cap.limit:
            return math.inf
        if busy >= breaker.ramp and not breaker.cause:
            return math.inf
        opens = breaker.probe_at if breaker.cause else -math.inf
        for limit in self._limits:
            if (free_at := limit.free_at(self._tokens, busy)) > opens:
                opens = free_at
        return opens

    def waiting_for(self, now: float) -> Wait | None:
        if cause := self.breaker.cause:
            next_probe = show_duration(max(self.breaker.probe_at - now, 0))
            return Wait(WaitKind.OUTAGE, f"outage ({cause.type}), next probe in {next_probe}")
        # A limit that has only just let a call go is still what sets the pace.
        wait, until = None, now - 0.1
        for limit in self._limits:
            if (free_at := limit.free_at(self._tokens, self.busy)) > until:
                wait, until = limit.wait, free_at
        if wait and until > now + 1:
            return Wait(wait.kind, f"{wait.text}, {show_duration(until - now)} to go")
        if wait and wait.kind is WaitKind.RATE_LIMIT and self._throttle.rate < math.inf:
            return Wait(wait.kind, f"{wait.text}, pacing at {self._throttle.rate:.3g}/s")
        if self.busy >= self._server_cap.limit:
            return Wait(WaitKind.RATE_LIMIT, f"rate limit, {self._server_cap.limit:.0f} calls at once")
        return wait

    def enter(self, now: float, counted: bool = True) -> Permit:
        self.busy += 1
        self._sent += 1
        breaker, number = self.breaker, self._sent
        permit = Permit(now, number, breaker.start(now, counted), self.busy, breaker.cause is not None)
        self._throttle.history.start(now)
        if self._auto:
            self._auto.start(number, self.busy, now)
        for limit in self._limits:
            limit.take(number, self._tokens, now)
            if limit.is_over:
                self._limits = [other for other in self._limits if other is not limit]
        return permit

    def withdraw(self, permit: Permit) -> None:
        self.busy -= 1
        if self._auto:
            self._auto.forget(permit.number, permit.started)
        if not self.busy:
            self._first_calls.restart_wait()

    def leave(self, permit: Permit, now: float, failure: Failure | None = None, outage: bool = False) -> None:
        self.busy -= 1
        self._first_calls.ended += 1
        if permit.number == 1 and not failure:
            self._warm_up.first_latency = now - permit.started
        if not outage:
            self.silence.answered(permit.started)
        if outage or self.breaker.cause:
            self._tell_breaker(permit, now, failure if outage else None)
        else:
            self.breaker.answered(permit.started)
        if failure and failure.type == "RateLimit":
            self._slow_down(permit, now, failure)
        elif not outage:
            self._server_cap.accepted(permit.in_flight, now - permit.started)
        if not self._auto:
            return
        if not failure:
            self._auto.answered(permit.number, permit.started, now)
        elif failure.type == "Timeout":
            self._auto.timed_out(permit.number, permit.started, now)
        else:
            self._auto.forget(permit.number, permit.started)

    def observe(self, permit: Permit, tokens: float, allowances: Sequence[Allowance]) -> None:
        if tokens:
            if self._token_counts < TOKEN_SAMPLE:
                self._token_counts += 1
            self._tokens += (tokens - self._tokens) / self._token_counts
            if self._tpm:
                self._tpm.correct(permit.number, tokens)
        for allowance in allowances:
            if not (limit := self._reported.get(allowance.unit)):
                limit = self._reported[allowance.unit] = ReportedLimit(allowance.unit)
                self._limits.append(limit)
                if self._auto:
                    self._auto.has_rate_limit_headers = True
            limit.report(allowance, permit.started, self._sent - permit.number, self._tokens)

    def _tell_breaker(self, permit: Permit, now: float, failure: Failure | None) -> None:
        breaker, was_open = self.breaker, self.breaker.cause is not None
        if failure:
            breaker.failed(permit.breaker_number, failure, permit.started, now)
        else:
            breaker.answered(permit.started)
        if breaker.cause and not was_open:
            action = "opened: calls wait, and one at a time probes"
            self.notes.append(Note(EventKind.BREAKER, action, failure))
        elif was_open and not breaker.cause:
            action = f"closed after {show_duration(now - breaker.opened_at)}"
            self.notes.append(Note(EventKind.BREAKER, action))

    def _slow_down(self, permit: Permit, now: float, failure: Failure) -> None:
        """A 429 comes either from too many calls at once, or from too many a second."""
        cap, throttle = self._server_cap, self._throttle
        cap_before, seconds = cap.limit, now - permit.started
        if cap.explains(permit.number, self._sent, permit.in_flight, seconds, server_says_so=failure.crowded):
            if cap.limit != cap_before:
                self.notes.append(Note(EventKind.PACE, f"at most {cap.limit:.0f} calls at once", failure))
        elif throttle.refused(permit.number, permit.started, now, failure.retry_after):
            if throttle not in self._limits:
                self._limits.append(throttle)
            action = f"{throttle.rate:.3g} calls a second"
            if (pause := throttle.resumes_at - now) > 0.1:
                action = f"pause for {show_duration(pause)}, then {action}"
            self.notes.append(Note(EventKind.PACE, action, failure))
