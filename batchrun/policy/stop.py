"""Why a run stops, and failure rates, which are judged in starting order.

Failures return faster than successes, so the order of finishing would make a healthy batch look sick.
"""

import enum
import math
from array import array
from bisect import bisect_left, bisect_right, insort
from typing import NamedTuple

from ..errors import Failure, WriteError
from ..job.values import show_duration

# Unless the job says, no fewer items than this are judged.
FEWEST_ITEMS = 20
CHANCE = 0.005


class StopReason(enum.StrEnum):
    FAILURE_RATE = "failure_rate"
    MAX_FAILURES = "max_failures"
    MAX_COST = "max_cost"
    MAX_RUNTIME = "max_runtime"
    FATAL = "fatal"
    OUTAGE = "outage"
    STUCK_THREADS = "stuck_threads"
    WRITE_FAILED = "write_failed"
    INTERRUPTED = "interrupted"


class Stop(NamedTuple):
    reason: StopReason
    message: str
    # KEY=VALUE for `--set`, where a plain `resume` would stop again at once.
    setting: str | None = None

    @classmethod
    def for_outage(cls, seconds: float, cause: Failure) -> Stop:
        message = f"No answer for {show_duration(seconds)}. {cause}\nCheck that the server is up."
        return cls(StopReason.OUTAGE, message)

    @classmethod
    def for_write_error(cls, error: WriteError) -> Stop:
        message = f"{error}\nWhat was recorded is safe. {error.remedy}."
        return cls(StopReason.WRITE_FAILED, message)


class Span(NamedTuple):
    first: int
    last: int
    size: int


class StartOrder:
    """Numbers things as they start. What has not finished counts as not failed."""

    def __init__(self, window: int, minimum: int) -> None:
        self.started = 0
        self._window = max(window, minimum)
        self._minimum = minimum
        self._failed = array("q")
        self._dropped = array("q")

    def start(self) -> int:
        self.started += 1
        return self.started

    def drop(self, number: int) -> None:
        """Leave one out, as if it had never started."""
        insort(self._dropped, number)

    def fail(self, number: int) -> None:
        insort(self._failed, number)

    def span(self, number: int) -> Span | None:
        """The window that ends at this one; None until the minimum have started."""
        last = max(self._rank(number), self._minimum)
        if last > self._rank(self.started):
            return None
        size = min(last, self._window)
        numbers = range(self.started + 1)
        first = bisect_left(numbers, last - size + 1, key=self._rank)
        return Span(first, bisect_left(numbers, last, key=self._rank), size)

    def failures(self, span: Span) -> int:
        return bisect_right(self._failed, span.last) - bisect_left(self._failed, span.first)

    def _rank(self, number: int) -> int:
        return number - bisect_right(self._dropped, number)


class FailureRate(StartOrder):
    """With no `minimum`, a share above the threshold counts only where chance cannot explain it."""

    def __init__(self, threshold: float, window: int, minimum: int | None) -> None:
        super().__init__(window, minimum or min(FEWEST_ITEMS, window))
        self._threshold, self._allows_for_chance = threshold, minimum is None
        self._unjudged = 0
        self.passed: Span | None = None

    def start(self) -> int:
        self.started += 1
        if self._unjudged:  # a failure came before the minimum had started
            self._judge(self._unjudged)
        return self.started

    def fail(self, number: int) -> None:
        super().fail(number)
        self._judge(number)

    def _judge(self, number: int) -> None:
        span = self.span(number)
        self._unjudged = 0 if span else number
        if span and not self.passed and self._is_too_many(span):
            self.passed = span

    def _is_too_many(self, span: Span) -> bool:
        share = self.failures(span) / span.size
        if share <= self._threshold:
            return False
        if not self._allows_for_chance or chance_of(share, span.size, self._threshold) < CHANCE:
            return True
        # A full window is taken at its word if the whole run so far agrees with it.
        whole = Span(1, span.last, self._rank(span.last))
        return span.size == self._window and self.failures(whole) / whole.size > self._threshold


def chance_of(share: float, size: int, rate: float) -> float:
    """At most this often do `size` items that fail at `rate` show a share so high (Chernoff's bound)."""
    if rate == 0:
        return 0.0
    divergence = share * math.log(share / rate)
    if share < 1:
        divergence += (1 - share) * math.log((1 - share) / (1 - rate))
    return math.exp(-size * divergence)
