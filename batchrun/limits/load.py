"""What a server's replies show about its size and its load."""

import math
from bisect import bisect_left, insort
from collections import deque

# Calls that start this close together may reach the server in either order.
ARRIVAL_JITTER = 0.005
# A rise in latency of this much is no sign of a queue, however quick the calls are.
NEGLIGIBLE_DELAY = 0.025


class SlotCount:
    """The most calls that the server has been seen to work on at once.

    A server with four slots and a queue shows about four, however much its reply times vary.
    """

    def __init__(self) -> None:
        self.seen = 1
        # When each call in flight started, in order.
        self._starts: list[float] = []
        self._shortest_latency = math.inf
        self._quick_replies_at: deque[float] = deque()

    def start(self, now: float) -> None:
        insort(self._starts, now)

    def end(self, started: float) -> None:
        del self._starts[bisect_left(self._starts, started)]

    def answered(self, started: float, now: float) -> None:
        self.end(started)
        # A queue is served in order, so every earlier call that this one has overtaken has a slot.
        overtaken = bisect_left(self._starts, started - ARRIVAL_JITTER)
        # Replies of equal length overtake nothing. But those that were about as quick as any, and came closer
        # together than a call takes, were worked on side by side.
        shortest = self._shortest_latency = min(self._shortest_latency, now - started)
        if now - started < 1.5 * shortest:
            self._quick_replies_at.append(now)
            while self._quick_replies_at[0] < now - 0.6 * shortest:
                self._quick_replies_at.popleft()
        self.seen = max(self.seen, overtaken + 1, len(self._quick_replies_at))


class Round:
    """The median latency of the first calls that start at one concurrency.

    It is known once half of them are answered, so a straggler holds nothing up.
    """

    def __init__(self, size: int, began: float) -> None:
        self.size, self.began = size, began
        self.most_in_flight = 0
        self._waiting_for: set[int] = set()
        self._last_start = began
        self._latencies: list[float] = []

    def start(self, number: int, in_flight: int, now: float) -> None:
        if len(self._waiting_for) + len(self._latencies) < self.size:
            self._waiting_for.add(number)
            self.most_in_flight, self._last_start = max(self.most_in_flight, in_flight), now

    def forget(self, number: int) -> None:
        """The next call to start takes its place."""
        self._waiting_for.discard(number)

    def end(self, number: int, latency: float, now: float) -> float | None:
        """Returns the median, once it is known."""
        if number in self._waiting_for:
            self._waiting_for.remove(number)
            insort(self._latencies, latency)
        ended = len(self._latencies)
        if ended + len(self._waiting_for) < self.size or ended <= self.size // 2:
            return None
        median = self._latencies[self.size // 2]
        # Those in flight must have had time to show that they are the slower half.
        return median if ended == self.size or now - self._last_start > 0.6 * median else None


class Latencies:
    """How much reply times vary, and what they are when the server has no queue."""

    def __init__(self) -> None:
        self.recent: deque[float] = deque(maxlen=64)
        # The standard deviation of the logarithms of the recent ones, as of the last round.
        self._spread = 0.0
        # The highest that their variance has been. It is kept because a queue evens latencies out.
        self._highest_variance = 0.0
        # By a round's size, the lowest median that one has had. A call that went alone is a round of one.
        self._lowest_medians: dict[int, float] = {}

    @property
    def widest_spread(self) -> float:
        return max(self._spread, math.sqrt(self._highest_variance))

    def add_round(self, size: int, median: float) -> None:
        self._lowest_medians[size] = min(self._lowest_medians.get(size, math.inf), median)
        logs = [math.log(latency) for latency in self.recent or [median]]
        mean = sum(logs) / len(logs)
        variance = sum((log - mean) ** 2 for log in logs) / len(logs)
        self._highest_variance = max(self._highest_variance, variance)
        # A few replies may be alike by chance, so something is added while there are few.
        self._spread = math.sqrt(variance + 0.4 / len(logs))

    def forget_rounds(self) -> None:
        self._lowest_medians.clear()

    def rise(self, median: float) -> float:
        """As a multiple of the lowest median so far, after allowing for luck in that one."""
        unloaded = min(lowest * self._luck(size) for size, lowest in self._lowest_medians.items())
        return median / (unloaded + NEGLIGIBLE_DELAY)

    def _luck(self, size: int) -> float:
        """The factor by which chance may well have lowered the median of a round."""
        return math.exp(2 * self._spread if size == 1 else self._spread / math.sqrt(size))
