"""The circuit breaker: tell an outage from a few bad rows, and come back from it gently."""

import math

from ..errors import Failure
from ..job.settings import BreakerSettings
from ..policy.backoff import backoff
from ..policy.stop import StartOrder

LONGEST_COOLDOWN = 15.0
# How long an endpoint that has never taken a connection is given.
UNREACHABLE_PATIENCE = 3.0


def probe_wait(settings: BreakerSettings, earlier_probes: int) -> float:
    return backoff(settings.cooldown, 1.25, earlier_probes, max(LONGEST_COOLDOWN, settings.cooldown))


class Breaker:
    def __init__(self, settings: BreakerSettings, *, one_address: bool) -> None:
        self._settings = settings
        # With one address, a refused connection cannot be a row's fault.
        self._one_address = one_address
        self._calls = StartOrder(settings.min_calls, settings.min_calls)
        self._probes = 0
        self._closed_at_call = 0
        self.ever_reached = False
        self.cause: Failure | None = None
        self.opened_at = 0.0
        self.probe_at = 0.0
        self.openings = 0
        # Calls allowed at once, growing with each answer after an outage.
        self.ramp = math.inf

    @property
    def is_open(self) -> bool:
        return self.cause is not None

    @property
    def patience(self) -> float:
        return (
            self._settings.give_up if self.ever_reached else min(self._settings.give_up, UNREACHABLE_PATIENCE)
        )

    def start(self, now: float, counted: bool) -> int:
        """`counted` is false for an item that has failed here before, so a poison row counts once."""
        if self.cause:
            self._probes += 1
            self.probe_at = now + probe_wait(self._settings, self._probes)
            return 0
        return self._calls.start() if counted else 0

    def answered(self, started: float) -> None:
        self.ever_reached = True
        self.ramp += 1
        # A call from before the outage proves nothing about now.
        if self.cause and started >= self.opened_at:
            self.cause, self.ramp = None, 2
            self._closed_at_call = self._calls.started

    def failed(self, number: int, failure: Failure, started: float, now: float) -> None:
        if not failure.unsent:
            self.ever_reached = True
        if self.cause:
            self.cause = failure
        elif started < self.opened_at:
            return
        elif failure.unsent and self._one_address:
            self.open(failure, now)
        elif number > self._closed_at_call:
            self._calls.fail(number)
            span = self._calls.span(number)
            fresh = span and span.first > self._closed_at_call
            if span and fresh and self._calls.failures(span) / span.size >= self._settings.failure_rate:
                self.open(failure, now)
        if self.cause and failure.retry_after:
            self.probe_at = max(self.probe_at, now + min(failure.retry_after, LONGEST_COOLDOWN))

    def open(self, failure: Failure, now: float) -> None:
        self.cause, self.opened_at = failure, now
        self._probes, self.probe_at = 0, now + self._settings.cooldown
        self.openings += 1
