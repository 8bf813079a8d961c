"""Calls over time: spacing them under a known rate, and counting what rate they went at."""

import math
from bisect import bisect_left, insort
from collections import deque

from .headers import Allowance

# Timers fire late; this much of the lost time may be made up.
CATCH_UP = 0.01
REMEMBERED_CALLS = 4096


class Spacing:
    def __init__(self, per_second: float = math.inf) -> None:
        self.per_second = per_second
        self.free_at = -math.inf

    def take(self, cost: float, now: float) -> None:
        self.free_at = max(self.free_at, now - CATCH_UP) + cost / self.per_second

    def hold(self, until: float) -> None:
        self.free_at = max(self.free_at, until)

    def correct(self, extra_cost: float) -> None:
        self.free_at += extra_cost / self.per_second


class Ledger:
    """When recent calls started, and which were refused. Calls are numbered from 1."""

    def __init__(self) -> None:
        self.calls = 0
        self._starts: deque[float] = deque(maxlen=REMEMBERED_CALLS)
        self._refused: list[int] = []

    def start(self, now: float) -> None:
        self.calls += 1
        self._starts.append(now)

    def refuse(self, call: int) -> None:
        insort(self._refused, call)
        del self._refused[:-REMEMBERED_CALLS]

    @property
    def oldest(self) -> int:
        return self.calls - len(self._starts) + 1

    def started(self, call: int) -> float:
        return self._starts[max(call - self.oldest, 0)]

    def first_since(self, moment: float) -> int:
        return self.oldest + bisect_left(self._starts, moment)

    def accepted(self, first: int, end: int) -> int:
        """From `first` up to `end`. Refusals come back quickly, so a call that is still out counts."""
        return end - first - (bisect_left(self._refused, end) - bisect_left(self._refused, first))

    def rate(self, first: int, end: int) -> float:
        # Half a call for what the server had saved towards the next.
        return (self.accepted(first, end) + 0.5) / max(self.started(end) - self.started(first), 0.001)


class Budget:
    """A limit that response headers report: spend freely while plenty is left, then as it refills."""

    def __init__(self) -> None:
        self._level = self._refill = self._limit = math.inf
        self._as_of = self._full_at = self._report_started = -math.inf

    def report(self, allowance: Allowance, spent_since: float, started: float, now: float) -> None:
        if started < self._report_started:  # a slow call brings old news
            return
        self._report_started = started
        used = max(allowance.limit - allowance.remaining, 1)
        self._refill = used / max(allowance.full_in, 0.001)
        self._limit, self._full_at = allowance.limit, now + allowance.full_in
        # The server counted when the call arrived, not when its answer did.
        self._level, self._as_of = allowance.remaining - spent_since, started

    def take(self, cost: float, now: float) -> None:
        self._level = min(self._limit, self._level + (now - self._as_of) * self._refill) - cost
        self._as_of = now

    def free_at(self, cost: float) -> float:
        short = min(cost, self._limit) - self._level
        return self._as_of + short / self._refill if short > 0 else -math.inf
