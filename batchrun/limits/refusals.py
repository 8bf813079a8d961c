"""The record of calls and 429s that the throttle measures from. Calls are known by their number, from 1."""

import math
from bisect import bisect_left, insort
from collections import deque
from typing import NamedTuple

REMEMBERED_CALLS = 4096
# Once 429s have been found to be random, they are taken as such for this many seconds.
RANDOM_FOR = 300.0
# This many refusals beyond the random share are a real limit.
MOST_EXCESS = 12


class CallHistory:
    """When recent calls started, and which were refused."""

    def __init__(self) -> None:
        self.sent = 0
        self._starts: deque[float] = deque(maxlen=REMEMBERED_CALLS)
        self._refused: list[int] = []

    def start(self, now: float) -> None:
        self.sent += 1
        self._starts.append(now)

    def refuse(self, number: int) -> None:
        insort(self._refused, number)
        del self._refused[:-REMEMBERED_CALLS]

    @property
    def oldest(self) -> int:
        return self.sent - len(self._starts) + 1

    def started(self, number: int) -> float:
        return self._starts[max(number - self.oldest, 0)]

    def first_since(self, moment: float) -> int:
        return self.oldest + bisect_left(self._starts, moment)

    def accepted(self, first: int, end: int) -> int:
        """From `first` up to `end`. Refusals come back quickly, so a call that is in flight counts."""
        return end - first - (bisect_left(self._refused, end) - bisect_left(self._refused, first))

    def rate(self, first: int, end: int) -> float:
        # Half a call is added for what the server had saved towards the next.
        return (self.accepted(first, end) + 0.5) / max(self.started(end) - self.started(first), 0.001)


class _Measurement(NamedTuple):
    rate: float
    at: float
    # The refused call that it was taken at, and how many had been refused by then.
    number: int
    refusals: int


class RandomRefusals:
    """Recognise 429s that have nothing to do with our pace, as from an overloaded provider.

    A rate limit lets the same number of calls through however fast they are sent. If fewer and fewer get
    through as the pace falls, slowing down is no cure.
    """

    def __init__(self) -> None:
        # The latest measurements, each clearly lower than the one before.
        self._falling: list[_Measurement] = []
        self._last_refused = self._refusals = 0
        # The share of calls that is refused at random, and how many refusals there have been beyond it.
        self._share = self._excess = 0.0
        # When refusals were last found to be random, when before that, and until when that is believed.
        self._found_at = self._found_before_at = self._until = -math.inf
        self._usual_streak = 1.0

    def explains(self, number: int, now: float) -> bool:
        """Count a refusal. True while they come about as often as random ones are known to."""
        calls_since, self._last_refused = max(number - self._last_refused, 0), max(number, self._last_refused)
        self._refusals += 1
        self._excess = max(self._excess - calls_since * self._share, 0) + 1
        if self._excess <= MOST_EXCESS:
            return now < self._until
        self._excess = 0.75 * MOST_EXCESS
        # Refusals that were found to be random only once lately may have been this limit all along.
        if self._found_at >= self._found_before_at + 2 * RANDOM_FOR:
            self._until = -math.inf
        return False

    def shown_by(self, rate: float, number: int, now: float, last_streak: int) -> bool:
        """Take a newly measured rate. True at its third fall: a limit that drops explains only two."""
        latest, falling = _Measurement(rate, now, number, self._refusals), self._falling
        self._usual_streak += (last_streak - self._usual_streak) / 4
        if not falling or rate > 1.1 * falling[-1].rate:
            falling[:] = [latest]
        elif rate < 0.87 * falling[-1].rate and now - falling[-1].at >= 0.7:
            falling[:] = [*falling[-3:], latest]
        # Random refusals are scattered. Those in a streak come from a limit that is used up.
        if len(falling) < 4 or self._usual_streak > 1.8:
            return False
        share = (latest.refusals - falling[1].refusals) / max(number - falling[1].number, 1)
        if share > 0.5:
            return False
        self._found_before_at, self._found_at, self._until = self._found_at, now, now + RANDOM_FOR
        self._share, self._excess = min(1.5 * share + 0.08, 0.55), 0.0
        falling.clear()
        return True
