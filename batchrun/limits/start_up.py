"""Limits on a run's first calls, so that a dead key or a low rate limit is found at little cost."""

import math

from ..events import Wait, WaitKind
from .concurrency import AutoConcurrency
from .spacing import Limit, SpacedLimit

FIRST_CALLS_WAIT = 2.0
WARM_UP_CALLS = 1000
# Replies that take longer than this slow the warm-up in proportion, since it then costs the run little.
SLOW_REPLY = 2.5
# If the first reply is quicker than this, so is a 429, and the warm-up may be twice as steep.
QUICK_REPLY = 0.1


class FirstCalls(Limit):
    """Only a few calls go at once, until half as many have ended or a short time has passed.

    One end is not enough, as a function may return at once for some rows without using its key.
    """

    wait = Wait(WaitKind.ROUTINE, "first call")

    def __init__(self, at_once: int) -> None:
        self._at_once = at_once
        self._until = math.inf
        self.ended = 0

    def free_at(self, tokens: float, in_flight: int) -> float:
        is_holding = in_flight >= self._at_once and self.ended < self._at_once / 2
        return self._until if is_holding else -math.inf

    def take(self, number: int, tokens: float, now: float) -> None:
        self._until = min(self._until, now + FIRST_CALLS_WAIT)
        self.is_over = self.ended >= self._at_once / 2

    def restart_wait(self) -> None:
        """No call has really been made, so the time that has passed counts for nothing."""
        self._until = math.inf


class WarmUp(SpacedLimit):
    """Calls speed up from one to the next, so that the first 429 can stop those behind it."""

    def __init__(self, fixed_concurrency: int, auto: AutoConcurrency | None) -> None:
        super().__init__()
        self._last_call, self._auto = max(fixed_concurrency, WARM_UP_CALLS), auto
        self.first_latency = math.inf

    def take(self, number: int, tokens: float, now: float) -> None:
        # At 8, the first 256 calls take 0.4 s to start.
        steepness = 16 if self.first_latency < QUICK_REPLY else 8
        per_second = 100.0 + steepness * number if number <= self._last_call else math.inf
        if auto := self._auto:
            if auto.latency:
                per_second *= min(SLOW_REPLY / auto.latency, 1)
            per_second = min(per_second, auto.fastest_pace)
        else:
            self.is_over = number >= self._last_call
        self._leave_gap(1 / per_second, now)
