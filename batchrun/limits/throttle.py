"""Learn the rate that an endpoint sustains from its 429s.

At a refusal the server's allowance is spent, so the calls that it accepted just before show its limit. Calls
go just under that rate and creep up, slowly at first and then quickly, until a refusal measures it again.
"""

import math
from collections import deque
from typing import NamedTuple

from .spacing import CallHistory, Spacing

MARGIN = 0.98
# Fewer calls than this are too few to count by the second.
ENOUGH_CALLS = 20
# A Retry-After up to this is often a far shorter wait, rounded up.
ROUNDED_WAIT = 2.0
LONGEST_GUESSED_PAUSE = 8.0
# This many refusals in a row are no accident.
LONG_STREAK = 4
SLOWEST_RATE = 1 / 60
NOISE_REMEMBERED_FOR = 300.0


class Step(NamedTuple):
    limit: float
    at: float
    call: int
    refusals: int


class Noise:
    """Recognise refusals that have nothing to do with pace.

    A limit lets the same number of calls through however fast they are sent. If fewer and fewer get through
    as the pace falls, slowing down is no cure.
    """

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._last_call = self._refusals = 0
        # The share of calls that may be refused, and how many refusals there have been beyond it.
        self._tolerated = self._excess = 0.0
        self._until = self._found_at = -math.inf
        # Whether it has been found twice.
        self._confirmed = False
        self._usual_streak = 1.0

    def explains(self, call: int, now: float) -> bool:
        """Count a refusal. True while they come about as often as the known background."""
        calls, self._last_call = max(call - self._last_call, 0), max(call, self._last_call)
        self._refusals += 1
        self._excess = max(self._excess - calls * self._tolerated, 0) + 1
        if self._excess <= 12:
            return now < self._until
        # A real limit. Noise that was found only once may have been that limit all along.
        self._excess = 9
        if not self._confirmed:
            self._until = -math.inf
        return False

    def found(self, limit: float, call: int, now: float, last_streak: int) -> bool:
        """Take a new measure of the limit. True at its third fall: a limit that drops explains only two."""
        step, steps = Step(limit, now, call, self._refusals), self._steps
        self._usual_streak += (last_streak - self._usual_streak) / 4
        if not steps or limit > 1.1 * steps[-1].limit:
            steps[:] = [step]
        elif limit < 0.87 * steps[-1].limit and now - steps[-1].at >= 0.7:
            steps[:] = [*steps[-3:], step]
        # Refusals in runs are a window that is used up: noise is scattered.
        if len(steps) < 4 or self._usual_streak > 1.8:
            return False
        share = (step.refusals - steps[1].refusals) / max(call - steps[1].call, 1)
        if share > 0.5:
            return False
        self._confirmed, self._found_at = now < self._found_at + 2 * NOISE_REMEMBERED_FOR, now
        self._tolerated, self._excess = min(1.5 * share + 0.08, 0.55), 0.0
        self._until = now + NOISE_REMEMBERED_FOR
        steps.clear()
        return True


class Throttle:
    def __init__(self, max_wait: float) -> None:
        self.spacing = Spacing()
        self._max_wait = max_wait
        self._history = CallHistory()
        self._noise = Noise()
        # The limit as last measured; infinite until there is a reason to slow down.
        self._limit = math.inf
        # The latest measures, and the refused calls that measures were taken at.
        self._measures: deque[float] = deque(maxlen=4)
        self._marks: deque[int] = deque(maxlen=32)
        # 1 to 4: the more measures have agreed, the slower the creep.
        self._trust = 1
        # While the limit is a mere guess, the pace doubles and doubles.
        self._searching = False
        # The longest that every call has been refused for: the server may count over as long.
        self._longest_block = 0.0
        self._streak = self._last_before_pause = 0
        self._streak_began = self._resumed_at = self._probe_wait = 0.0

    @property
    def rate(self) -> float:
        return self.spacing.per_second

    def start(self, now: float) -> None:
        self._history.start(now)
        if self._limit == math.inf:
            return
        # Growth is counted in calls as well as time, so that a low limit is not tested every few calls.
        calls, seconds = self._history.calls - self._last_before_pause, now - self._resumed_at
        if self._searching:
            growth = 2 ** min(seconds * 2, calls / 3, 30)
        else:
            growth = MARGIN + 0.002 * 2 ** min(seconds * 7 / (self._trust + 1), calls / 4 / self._trust, 30)
        self.spacing.per_second = self._limit * growth
        self.spacing.take(1, now)
        if calls == 1:
            self.spacing.hold(now + self._probe_wait)

    def refused(self, call: int, started: float, now: float, retry_after: float | None) -> bool:
        """`call` numbers the refused call among all that were sent. Returns whether the pace changed."""
        history = self._history
        history.refuse(call)
        if self._noise.explains(call, now) or call <= self._last_before_pause:
            return False
        first = self._limit == math.inf
        told_to_wait = retry_after is not None and retry_after > ROUNDED_WAIT
        if not first and not history.accepted(self._last_before_pause, call):
            self._streak += 1
            self._searching &= self._streak < LONG_STREAK
        elif self._searching and not told_to_wait and history.accepted(call - 3, call) == 3:
            return False  # it may be a stray; a search that has passed the limit soon meets another
        else:
            limit = max(self._measure(call, started), self._long_average(call, started), SLOWEST_RATE)
            agrees = any(0.88 < limit / earlier < 1.12 for earlier in self._measures)
            self._trust = min(self._trust + 1, 4) if agrees else 1
            self._limit = limit
            self._measures.append(limit)
            self._marks.append(call)
            self._searching = self._noise.found(limit, call, now, self._streak) or first
            self._streak, self._streak_began = 1, started
        self._pause(started, now, retry_after, obey=self._streak >= LONG_STREAK or (first and told_to_wait))
        return True

    def _pause(self, started: float, now: float, retry_after: float | None, obey: bool) -> None:
        """Refusals in a row lengthen the pause. The refused row itself always waits as it was told."""
        blocked = now - self._streak_began
        # Two gaps, where that is cheap, let the server save up for a dear call.
        pause = max(1 / self._limit, min(2 / self._limit, 0.15), min(0.6 * blocked, LONGEST_GUESSED_PAUSE))
        if retry_after:
            exact = retry_after > ROUNDED_WAIT or retry_after % 1
            pause = retry_after if obey and exact else min(pause, max(retry_after, 2 / self._limit))
        pause = min(pause, self._max_wait)
        self._longest_block = max(self._longest_block, blocked + pause)
        # If the next call is likely to be refused too, it goes alone for as long as a refusal takes.
        self._probe_wait = min(1.5 * (now - started), pause) if self._streak > 1 else 0.0
        self._resumed_at, self._last_before_pause = now + pause, self._history.calls
        self.spacing.per_second, self.spacing.free_at = self._limit * MARGIN, self._resumed_at

    def _long_average(self, call: int, started: float) -> float:
        """A limit per minute frees calls as unevenly as they were spent, so one second may show too few."""
        if self._longest_block < 2 * ROUNDED_WAIT:
            return 0.0
        seconds = 1.1 * self._longest_block
        return self._history.accepted(self._history.first_since(started - seconds), call) / seconds

    def _measure(self, call: int, started: float) -> float:
        history = self._history
        since = started - 1
        count = history.accepted(history.first_since(since), call)
        if self._limit == math.inf:
            return max(count, 2)
        if count < ENOUGH_CALLS:
            # From one refusal to another is exact, since the allowance was equally spent at both.
            older = [mark for mark in self._marks if history.started(mark) <= since]
            mark = max([call - 4 * ENOUGH_CALLS, history.oldest, *older])
            least = count - 1.0
            if call - self._marks[-1] > ENOUGH_CALLS and not self._searching:
                least = max(least, 0.93 * self.rate)  # the average of a creep is below where it ended
            return min(max(history.rate(mark, call), least), self.rate)
        rate = count / max(started - max(since, history.started(history.oldest)), 0.001)
        if len(self._marks) >= 3 and history.started(self._marks[-3]) > since:
            # Refusals keep coming, so the count includes a saved-up burst or a limit that has since dropped.
            return min(max(history.rate(self._marks[-3], call), 0.65 * rate), rate)
        return rate
