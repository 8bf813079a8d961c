"""Calls over time: spacing them under a known rate, and counting what rate they went at."""

import math
from bisect import bisect_left, insort
from collections import OrderedDict, deque

from ..policy.rate_headers import Allowance

# Timers fire late; this much of the lost time may be made up.
CATCH_UP = 0.01
REMEMBERED_CALLS = 4096
# Calls do not arrive as evenly as they leave, so a stated limit is spread over a little more than a minute.
LONG_MINUTE = 61.2


class Spacing:
    def __init__(self, per_second: float = math.inf) -> None:
        self.per_second = per_second
        self.free_at = -math.inf

    def take(self, cost: float, now: float) -> None:
        self.free_at = max(self.free_at, now - CATCH_UP) + cost / self.per_second

    def hold(self, until: float) -> None:
        self.free_at = max(self.free_at, until)


class TokenLimit:
    """A stated limit on tokens a minute, where what a call costs is only known from its reply."""

    def __init__(self, per_minute: float) -> None:
        self._per_minute = per_minute
        self._spacing = Spacing(per_minute / LONG_MINUTE)
        self._recent: OrderedDict[int, tuple[float, float]] = OrderedDict()
        self._spent = self._dearest = 0.0

    def take(self, call: int, guess: float, now: float) -> None:
        self._spacing.take(guess, now)
        self._recent[call] = now, guess
        self._spent += guess
        while next(iter(self._recent.values()))[0] < now - LONG_MINUTE:
            self._spent -= self._recent.popitem(last=False)[1][1]

    def correct(self, call: int, cost: float) -> None:
        self._dearest = max(self._dearest, cost)
        if call in self._recent:
            started, guess = self._recent[call]
            self._recent[call] = started, cost
            self._spent += cost - guess
            self._spacing.free_at += (cost - guess) / self._spacing.per_second

    def free_at(self, guess: float, busy: int) -> float:
        # Keep room for the next call, and those still out, to cost more than was guessed.
        reserve = min(max(self._dearest - guess, 0) * math.sqrt(busy + 1), self._per_minute / 4)
        over, free_at = self._spent + guess + reserve - self._per_minute, self._spacing.free_at
        for started, cost in self._recent.values():
            if over <= 0:
                break
            over, free_at = over - cost, max(free_at, started + LONG_MINUTE)
        return free_at


class CallHistory:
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


class ReportedLimit:
    """A limit that response headers report: spend freely while plenty is left, then as it refills."""

    def __init__(self) -> None:
        self._level = self._refill = self._limit = math.inf
        self._as_of = self._report_started = -math.inf

    def report(self, allowance: Allowance, spent_since: float, started: float) -> None:
        if started < self._report_started:  # a slow call brings old news
            return
        self._report_started = started
        used = max(allowance.limit - allowance.remaining, 1)
        self._refill = used / max(allowance.full_in, 0.001)
        self._limit = allowance.limit
        # The server counted when the call arrived, not when its answer did.
        self._level, self._as_of = allowance.remaining - spent_since, started

    def take(self, cost: float, now: float) -> None:
        self._level = min(self._limit, self._level + (now - self._as_of) * self._refill) - cost
        self._as_of = now

    def free_at(self, cost: float) -> float:
        short = min(cost, self._limit) - self._level
        return self._as_of + short / self._refill if short > 0 else -math.inf
