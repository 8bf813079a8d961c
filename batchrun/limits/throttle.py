"""Learn from its 429s the rate that an endpoint sustains.

At a refusal the server's allowance is spent, so the calls that it accepted just before show its limit. After
a pause, calls go just under that rate and speed up, until a refusal measures it again.
"""

import enum
import math
from collections import deque

from ..events import Wait, WaitKind
from .refusals import CallHistory, RandomRefusals
from .spacing import SpacedLimit

# Calls resume at this share of the measured rate.
MARGIN = 0.98
# Fewer calls than this are too few to count by the second.
ENOUGH_CALLS = 20
# A Retry-After up to this is often a far shorter wait, rounded up.
ROUNDED_WAIT = 2.0
LONGEST_GUESSED_PAUSE = 8.0
# This many refusals with no call accepted between them are no accident.
LONG_STREAK = 4
SLOWEST_RATE = 1 / 60


class _Growth(enum.Enum):
    # The measured rate is a mere guess, so the pace doubles again and again.
    DOUBLING = enum.auto()
    # The measured rate is believed, so the pace stays near it for a while.
    CREEPING = enum.auto()


class Throttle(SpacedLimit):
    wait = Wait(WaitKind.RATE_LIMIT, "rate limit")

    def __init__(self, max_wait: float) -> None:
        super().__init__()
        self.history = CallHistory()
        # Calls a second: as they go now, and as last measured. Both are infinite until the first refusal.
        self.rate = self._measured_rate = math.inf
        self._max_wait = max_wait
        self._random = RandomRefusals()
        self._growth = _Growth.DOUBLING
        self._earlier_rates: deque[float] = deque(maxlen=4)
        # The refused calls at which the rate was measured.
        self._measured_at: deque[int] = deque(maxlen=32)
        # How many measurements in a row have agreed, from 1 to 4. The more, the slower the creep.
        self._agreeing = 1
        self._streak, self._streak_began = 0, 0.0
        # The longest that every call has been refused for. The server may count over as long.
        self._longest_block = 0.0
        # The last pause: the calls sent before it, its end, and how long the first call after it goes alone.
        self._sent_before_pause, self.resumes_at, self._alone_for = 0, 0.0, 0.0

    def take(self, number: int, tokens: float, now: float) -> None:
        # Growth is counted in calls as well as time, so that a low limit is not tested every few calls.
        calls, seconds = number - self._sent_before_pause, now - self.resumes_at
        if self._growth is _Growth.DOUBLING:
            self.rate = self._measured_rate * 2 ** min(seconds * 4, calls / 3, 30)
        else:
            doublings = min(seconds * 7 / (self._agreeing + 1), calls / 4 / self._agreeing, 30)
            self.rate = self._measured_rate * (MARGIN + 0.002 * 2**doublings)
        self._leave_gap(1 / self.rate, now)
        if calls == 1:
            self._next_at = max(self._next_at, now + self._alone_for)

    def refused(self, number: int, started: float, now: float, retry_after: float | None) -> bool:
        """Returns whether the pace has changed."""
        history = self.history
        history.refuse(number)
        if self._random.explains(number, now) or number <= self._sent_before_pause:
            return False
        is_first = not self._measured_at
        is_long_wait = retry_after is not None and retry_after > ROUNDED_WAIT
        if not is_first and not history.accepted(self._sent_before_pause, number):
            self._streak += 1
            if self._streak >= LONG_STREAK:
                self._growth = _Growth.CREEPING
        elif is_first or is_long_wait or not self._may_be_a_stray(number):
            self._measure(number, started, now)
        else:
            return False
        trusts_server = self._streak >= LONG_STREAK or (is_first and is_long_wait)
        self._pause(self._pause_length(now, retry_after, trusts_server), started, now)
        return True

    def _may_be_a_stray(self, number: int) -> bool:
        """One refusal can be passed over while doubling: if it is the limit, another soon follows."""
        return self._growth is _Growth.DOUBLING and self.history.accepted(number - 3, number) == 3

    def _measure(self, number: int, started: float, now: float) -> None:
        rate = max(self._recent_rate(number, started), self._long_average(number, started), SLOWEST_RATE)
        agrees = any(0.88 < rate / earlier < 1.12 for earlier in self._earlier_rates)
        self._agreeing = min(self._agreeing + 1, 4) if agrees else 1
        is_a_guess = self._random.shown_by(rate, number, now, self._streak) or not self._measured_at
        self._growth = _Growth.DOUBLING if is_a_guess else _Growth.CREEPING
        self._measured_rate = rate
        self._earlier_rates.append(rate)
        self._measured_at.append(number)
        self._streak, self._streak_began = 1, started

    def _recent_rate(self, number: int, started: float) -> float:
        """The rate that was accepted just before this call."""
        history, measured_at = self.history, self._measured_at
        second_ago = started - 1
        count = history.accepted(history.first_since(second_ago), number)
        if not measured_at:
            return max(count, 2)
        if count < ENOUGH_CALLS:
            # From one refusal to another is exact, since the allowance was equally spent at both.
            older = [refused for refused in measured_at if history.started(refused) <= second_ago]
            first = max([number - 4 * ENOUGH_CALLS, history.oldest, *older])
            least = count - 1.0
            if number - measured_at[-1] > ENOUGH_CALLS and self._growth is _Growth.CREEPING:
                # The average of a creep is below the rate at which it ended.
                least = max(least, 0.93 * self.rate)
            return min(max(history.rate(first, number), least), self.rate)
        rate = count / max(started - max(second_ago, history.started(history.oldest)), 0.001)
        if len(measured_at) >= 3 and history.started(measured_at[-3]) > second_ago:
            # Refusals keep coming, so the count includes a saved-up burst or a limit that has since dropped.
            return min(max(history.rate(measured_at[-3], number), 0.65 * rate), rate)
        return rate

    def _long_average(self, number: int, started: float) -> float:
        """A limit per minute frees calls as unevenly as they were spent, so one second may show too few."""
        if self._longest_block < 2 * ROUNDED_WAIT:
            return 0.0
        seconds = 1.1 * self._longest_block
        return self.history.accepted(self.history.first_since(started - seconds), number) / seconds

    def _pause_length(self, now: float, retry_after: float | None, trusts_server: bool) -> float:
        """For all other calls. The refused row itself always waits as it was told."""
        gap = 1 / self._measured_rate
        # Two gaps, where that is cheap, let the server save up for a call of many tokens. A streak of
        # refusals lengthens the pause.
        guess = max(gap, min(2 * gap, 0.15), min(0.6 * (now - self._streak_began), LONGEST_GUESSED_PAUSE))
        if not retry_after:
            return guess
        may_be_rounded = retry_after <= ROUNDED_WAIT and retry_after % 1 == 0
        return retry_after if trusts_server and not may_be_rounded else min(guess, max(retry_after, 2 * gap))

    def _pause(self, seconds: float, started: float, now: float) -> None:
        seconds = min(seconds, self._max_wait)
        self._longest_block = max(self._longest_block, now - self._streak_began + seconds)
        # If the next call is likely to be refused too, it goes alone for as long as a refusal takes.
        self._alone_for = min(1.5 * (now - started), seconds) if self._streak > 1 else 0.0
        self._sent_before_pause = self.history.sent
        self._next_at = self.resumes_at = now + seconds
        self.rate = self._measured_rate * MARGIN
