"""Learn the rate that an endpoint sustains from its 429s.

At one refusal and at a later one the server's allowance is equally spent, so the calls accepted in between,
over the time in between, are its limit. Calls go just under that rate and creep up, slowly at first and then
quickly, until the next refusal measures it again.
"""

import math
from collections import deque
from dataclasses import dataclass

from .spacing import Spacing

SHORTEST_MEASURE = 0.9
# A Retry-After up to this is often a far shorter wait, rounded up.
ROUNDED_WAIT = 2.0
LONGEST_GUESSED_PAUSE = 15.0


@dataclass
class Mark:
    """A refusal that later ones are measured against."""

    call: int
    at: float
    refusals: int
    rate: float


class Throttle:
    def __init__(self, max_wait: float) -> None:
        self._max_wait = max_wait
        self.spacing = Spacing()
        self.paused_until = -math.inf
        self._starts: deque[float] = deque(maxlen=4096)
        # The rate that growth starts from; infinite until there is a reason to slow down.
        self._base = math.inf
        self._searching = True
        self._changed_at = -math.inf
        self._accepted = 0
        self._refusals = 0
        self._last_refused = -1
        self._streak = 0
        self._measure = self._descent = Mark(0, 0.0, 0, 0.0)
        # The share of recent calls refused, and the share that slowing down has failed to cure.
        self._share = self._tolerated = 0.0

    @property
    def rate(self) -> float:
        return self.spacing.per_second

    def start(self, now: float) -> None:
        self._starts.append(now)
        if self._base < math.inf:
            self.spacing.take(1, now)

    def accepted(self, started: float, now: float) -> None:
        self._share *= 0.98
        if self._share < 0.0001:
            self._tolerated = 0.0
        if self._base == math.inf or started < self._changed_at:
            return
        self._accepted += 1
        elapsed = now - max(self._changed_at, self.paused_until)
        if self._searching:
            growth = min(1 + self._accepted * 2 / self._base, 4 ** min(elapsed + 0.1, 20))
        else:
            # Counted in calls too, so that a low limit is not tested every few calls.
            growth = 0.97 + 0.005 * 2 ** min(elapsed * 1.25, self._accepted / 12, 40)
        self.spacing.per_second = self._base * growth

    def refused(self, call: int, started: float, now: float, retry_after: float | None) -> bool:
        """`call` numbers the refused call among all that were sent. Returns whether the pace changed."""
        self._refusals += 1
        in_a_row, self._last_refused = call == self._last_refused + 1, call
        self._share += 0.02 * (1 - self._share)
        # Either it went at a pace already given up, or it is the usual background.
        if started < self._changed_at or self._share < self._tolerated:
            return False
        self._streak = self._streak + 1 if in_a_row else 1
        mark = Mark(call, started, self._refusals, self.rate)
        if self._base == math.inf:
            pause = 0.25 if retry_after is None else retry_after
            self._base = max(self._sent_in_second_to(started) / (1 + min(pause, 1)), 2)
            self._searching, self._tolerated = True, 0.0
            self._measure, self._descent = mark, Mark(call, started, self._refusals, 0.0)
        else:
            pause = self._pause(retry_after)
            if self._streak == 1:
                self._adjust(mark)
            self._watch_descent(mark)
        self.paused_until = now + min(pause, self._max_wait)
        self.spacing.per_second = self._base * (1 if self._searching else 0.975)
        self.spacing.free_at = now
        self._changed_at, self._accepted = now, 0
        return True

    def release(self) -> None:
        """The refusals were not about the rate after all."""
        self._base = self.spacing.per_second = math.inf
        self.spacing.free_at = -math.inf

    def _pause(self, retry_after: float | None) -> float:
        guess = min(max(1 / self.rate, 0.01) * 2.0 ** min(self._streak - 1, 20), LONGEST_GUESSED_PAUSE)
        if retry_after is None:
            return guess
        return retry_after if retry_after > ROUNDED_WAIT else min(guess, retry_after)

    def _sent_in_second_to(self, moment: float) -> int:
        return sum(1 for start in self._starts if moment - 1 < start <= moment) - 1

    def _adjust(self, mark: Mark) -> None:
        since = self._measure
        span, accepted = mark.at - since.at, (mark.call - since.call) - (mark.refusals - since.refusals)
        climbed, self._searching = self.rate > 1.4 * self._base, False
        if span < SHORTEST_MEASURE or accepted < 1:
            self._base = self.rate * (0.7 if climbed else 0.95)
            return
        measured = accepted / span
        if climbed:  # the average of a climb is far below where it ended
            measured = max(measured, min(self._sent_in_second_to(mark.at), self.rate * 0.7))
        # A few calls measure little, so they may only halve the pace.
        self._base = max(measured, self.rate / 2) if accepted < 4 else measured
        self._measure = mark

    def _watch_descent(self, mark: Mark) -> None:
        """Scattered refusals that go on at a third of the pace are not about the pace."""
        top = self._descent
        calls, refusals = mark.call - top.call, mark.refusals - top.refusals
        if mark.rate >= top.rate or self._streak > 3:
            self._descent = mark
        elif mark.rate < top.rate / 3 and 8 <= refusals <= calls * 0.55:
            self._share = refusals / calls
            self._tolerated = self._share * 1.5 + 0.1
            self._base = math.inf
