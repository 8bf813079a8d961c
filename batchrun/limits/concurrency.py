"""How many calls an endpoint should have at once."""

import math
from bisect import insort
from collections import deque

AUTO_CEILING = 256
# After shrinking, this many rounds pass before growth may risk a timeout again.
WARY_ROUNDS = 4
# Latency may rise to this multiple of the unloaded latency before calls count as queueing.
QUEUE_TOLERANCE = 2.0
NEGLIGIBLE_DELAY = 0.025


class AutoConcurrency:
    """Grow while latency holds, and shrink once more calls only mean a longer queue.

    Each round takes the first calls started at a level and waits for half of them. That is their median
    latency, which neither quick rows nor a straggler can bend.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self.limit = 2
        self.latency = self._latest = 0.0
        self._unloaded = math.inf
        # The limit and latency at which the present run of shrinking began.
        self._before_shrinking: tuple[int, float] | None = None
        self._wary_rounds = 0
        self._begin_round(-math.inf)
        self._size = 1

    def _begin_round(self, now: float) -> None:
        self._began, self._size = now, max(self.limit, 5)
        self._members = self._crowd = 0
        self._last_joined = now
        self._latencies: list[float] = []

    def start(self, busy: int, now: float) -> bool:
        """Returns whether this call is one that the round waits for."""
        if self._members >= self._size:
            return False
        self._members += 1
        self._crowd, self._last_joined = max(self._crowd, busy), now
        return True

    def abandoned(self, started: float) -> None:
        """A member failed, which says nothing about latency: the next call takes its place."""
        if started >= self._began:
            self._members -= 1

    def timed_out(self, started: float, now: float) -> None:
        # One row that hangs among quick ones is no sign of a queue.
        usual = max(self.latency, self._latest) or math.inf
        if started >= self._began and usual > self._timeout / 8:
            self.limit, self._wary_rounds = max(1, self.limit // 2), WARY_ROUNDS
            self._begin_round(now)

    def answered(self, started: float, now: float) -> None:
        if started < self._began:
            return
        insort(self._latencies, now - started)
        if now - started < self._timeout:
            self._latest = now - started
        if self._members < self._size or len(self._latencies) <= self._size // 2:
            return
        median = self._latencies[self._size // 2]
        # Those still out must have had time to show that they are the slower half.
        if len(self._latencies) == self._size or now - self._last_joined > 0.6 * median:
            self.latency = max(median, 1e-4)
            self.limit = self._next_limit()
            self._begin_round(now)

    def _next_limit(self) -> int:
        latency, limit = self.latency, self.limit
        crowded, slow = self._before_shrinking or (limit, latency)
        if limit <= max(crowded / 4, 1) and latency > 0.7 * slow:
            # Far fewer calls were no quicker, so the rows have become slower: they are not queueing.
            self._unloaded = latency
        # A few calls may have been lucky, so they prove less about the least that a call takes.
        self._unloaded = min(self._unloaded, latency * (1 + 0.6 / self._size**0.5))
        self._wary_rounds -= 1
        rise = latency / (self._unloaded + NEGLIGIBLE_DELAY)
        # Even if every added call only queues, none should come near its timeout.
        room = self._timeout / 4 / latency
        if rise > 2.5 or (rise > 1.4 and room < 0.75):
            self._before_shrinking = crowded, slow
            self._wary_rounds = WARY_ROUNDS
            return max(1, int(limit * 0.6))
        self._before_shrinking = None
        # The slower the calls, the longer a queue built by mistake takes to drain.
        fastest = min(max(20 / latency, 4), 16)
        growth = min(fastest if rise < 1.3 else QUEUE_TOLERANCE / rise, room)
        # No sign of a queue at all is worth some risk, or a short timeout would stop all growth.
        if rise < 1.15 and self._wary_rounds < 0:
            growth = max(growth, 1.5)
        # From the calls really made: a limit that was not reached has not been tested.
        return min(max(round(self._crowd * growth), limit), AUTO_CEILING)


class CrowdCap:
    """Notice a limit on calls at once: refusals keep coming at one size of crowd, seldom accepted."""

    def __init__(self) -> None:
        self.limit = math.inf
        # The limit before it was last raised to see whether the cap has lifted.
        self._safe = 0.0
        self._accepted: deque[int] = deque(maxlen=100)
        self._refused: deque[int] = deque(maxlen=3)
        # How many calls had been sent when the last refusal came back.
        self._known_at = -1
        # Answers to wait for before the next raise, and after a raise that fails.
        self._wait = self._patience = 0
        self._step = 1

    def accepted(self, crowd: int) -> None:
        self._accepted.append(crowd)
        self._wait -= 1
        if self._wait <= 0 and crowd >= self.limit:
            self._safe = self.limit
            self.limit += self._step
            self._step *= 2
            self._wait = 5

    def refused(self, crowd: int, said_so: bool, call: int, calls: int) -> bool:
        """Whether a cap explains it. `crowd` counts the refused call; it is number `call` of `calls` sent."""
        if self._safe < self.limit < math.inf:  # the raise was in vain
            self._known_at = calls
            return self._lower(max(crowd - 1, self._safe))
        if call <= self._known_at and self.limit < math.inf:  # sent before the limit was lowered
            return self._lower(crowd - 1) if said_so and crowd > self.limit / 2 + 1 else True
        if said_so and crowd > 1:
            self._known_at = calls
            return self._lower(crowd - 1)
        if call <= self._known_at:
            return False
        in_a_row, self._known_at = call == self._known_at + 1, calls
        if self.limit < math.inf:  # refused below the cap, so it was no cap
            self.limit, self._patience = math.inf, 0
            self._refused.clear()
        if in_a_row:  # a used-up window refuses a run of calls, all at much the same crowd
            return False
        self._refused.append(crowd)
        least = min(self._refused)
        alike = len(self._refused) == 3 and max(self._refused) <= least * 1.03 + 1
        # The client counts replies in transit too, so a few crowds over the cap do get through.
        seldom = sum(other >= least for other in self._accepted) <= len(self._accepted) / 10
        return least > 1 and alike and seldom and self._lower(least - 1)

    def _lower(self, limit: float) -> bool:
        if limit < self.limit:
            self.limit = self._safe = limit
            self._wait = self._patience = min(max(self._patience * 2, 20), 200)
            self._step = 1
        return True
