"""How many calls an endpoint should have at once."""

import math
from collections import deque

AUTO_CEILING = 256
# Latency may rise to this multiple of the unloaded latency before calls count as queueing.
QUEUE_TOLERANCE = 2.0
NEGLIGIBLE_DELAY = 0.05


class AutoConcurrency:
    """Grow while latency holds, and shrink once more calls only mean a longer queue.

    Each round takes the first calls started at a level and waits for half of them. That is their median
    latency, which neither quick rows nor a straggler can bend.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self.limit = 2
        self.latency = 0.0
        self._unloaded = self._quickest = math.inf
        self._before_shrinking = 0.0
        self._begin_round(-math.inf, size=1)

    def _begin_round(self, now: float, size: int) -> None:
        self._began, self._size = now, size
        self._members = 0
        self._latencies: list[float] = []
        self._filled = False

    def start(self, busy: int) -> bool:
        """Returns whether this call is one that the round waits for."""
        self._filled |= busy > self.limit / 2
        self._members += 1
        return self._members <= self._size

    def abandoned(self, started: float) -> None:
        """A member failed, which says nothing about latency: the next call takes its place."""
        if started >= self._began:
            self._members = min(self._members, self._size) - 1

    def timed_out(self, started: float, now: float) -> None:
        # One row that hangs among quick ones is no sign of a queue.
        if started >= self._began and (not self.latency or self.latency > self._timeout / 8):
            self.limit = max(1, self.limit // 2)
            self._begin_round(now, self.limit)

    def answered(self, started: float, now: float) -> None:
        if started < self._began:
            return
        self._latencies.append(now - started)
        if len(self._latencies) > self._size // 2:
            first = not self.latency
            self.latency = max(max(self._latencies), 1e-4)
            self.limit = self._next_limit(first)
            self._begin_round(now, self.limit)

    def _next_limit(self, first: bool) -> int:
        latency, limit = self.latency, self.limit
        if self._before_shrinking and latency > 0.85 * self._before_shrinking:
            # Fewer calls were no quicker, so the rows have become slower: they are not queueing.
            self._unloaded = self._quickest = latency
        self._quickest = min(self._quickest, latency)
        # A few calls may have been lucky, so they prove less about the least that a call takes.
        self._unloaded = min(self._unloaded, latency * (1 + 2 / self._size))
        self._before_shrinking = 0.0
        # Even if every added call only queues, none should come near its timeout.
        room = self._timeout / 2 / latency
        if first:
            return int(min(max(room, 2), 8))
        slack = (QUEUE_TOLERANCE * self._unloaded + NEGLIGIBLE_DELAY) / latency
        if latency > 1.3 * self._quickest:
            slack = min(slack, room)
        if slack < 0.8 and limit > 1:
            self._before_shrinking = latency
            return max(1, int(limit * max(min(slack, 0.7), 0.5)))
        if slack > 1.1 and self._filled:
            growth = min(3 if slack > 1.4 else slack, room)
            return min(max(int(limit * growth), limit + 1), AUTO_CEILING)
        return limit


class CrowdCap:
    """Notice a limit on calls at once: refusals come only when the crowd is as large as it has ever been."""

    def __init__(self) -> None:
        self.limit = math.inf
        self._accepted: deque[int] = deque(maxlen=200)
        self._at_peak = 0
        self._quiet = 0
        self._patience = 50

    def accepted(self, crowd: int) -> None:
        self._accepted.append(crowd)
        self._quiet += 1
        if self._quiet >= self._patience and crowd >= self.limit:  # see whether it has lifted
            self.limit += 1 + self.limit // 20
            self._quiet, self._patience = 0, max(self._patience // 2, 5)

    def refused(self, crowd: int, said_so: bool) -> bool:
        """`crowd` counts the refused call too. Returns whether a cap explains the refusal."""
        peak = max(self._accepted, default=0)
        self._at_peak = self._at_peak + 1 if crowd >= max(peak, 3) else 0
        if crowd < 2 or not (said_so or self._at_peak >= 3):
            if not said_so and crowd < self.limit - 1:
                self.limit = math.inf
            return False
        self.limit = min(self.limit, crowd - 1)
        self._quiet, self._patience = 0, 50
        return True
