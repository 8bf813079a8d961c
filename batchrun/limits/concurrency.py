"""`concurrency: auto`: as many calls at once as a model's server will work on, and only a short queue.

A large provider gets the ceiling at its first reply. Any other server starts with a few calls, and gets more
as it shows that it works on them side by side and that its latency holds.
"""

import enum
import math

from .load import Latencies, Round, SlotCount

AUTO_CEILING = 256
# A server that is taken to be a large provider has this many replies in which to show its slots.
TRUSTED_REPLIES = AUTO_CEILING // 2
# After a first call that went alone, a server gets as many calls as one slot would clear in this many
# seconds, up to the most that four slots can queue without harm.
FIRST_QUEUE_SECONDS, LONGEST_FIRST_QUEUE = 20.0, 16
# Calls in flight, for each slot that the server has shown. No call should wait ten times the usual reply
# time, so the more that reply times vary, the nearer this is to the fewest.
FEWEST_PER_SLOT, MOST_PER_SLOT = 2.5, 8.0
# Rises in latency. Below the first there is no sign of a queue, growth aims at the second, and above the
# third the concurrency shrinks.
NO_QUEUE, SHORT_QUEUE, LONG_QUEUE = 1.4, 2.0, 2.5
# After shrinking, this many rounds pass before growth may risk a timeout again.
CAUTIOUS_ROUNDS = 4


class Hosting(enum.Enum):
    """What a model's name and address say about the size of its server."""

    # A hosted provider's own address.
    PROVIDER = enum.auto()
    # A hosted provider's name or an https address: a large service, or a gateway to a small server.
    POSSIBLE_PROVIDER = enum.auto()
    UNKNOWN = enum.auto()


def _first_limit(timeout: float, hosting: Hosting) -> int:
    """Until the first reply. It is also the most that a key which is refused slowly can cost."""
    if hosting is not Hosting.UNKNOWN:
        return 8
    # With one slot and a short timeout, the last in the queue could time out.
    return 4 if timeout > 60 else 2


class AutoConcurrency:
    """`limit` is the lower of two bounds: a few calls for each slot shown, and what keeps latency down.

    The slots are nearly exact, but only for a server that queues. The latency is noisy, but it also shows a
    server that takes on every call and gets slower at each.
    """

    def __init__(self, timeout: float, hosting: Hosting) -> None:
        self._timeout, self._hosting = timeout, hosting
        self.has_rate_limit_headers = False
        self.limit = self._latency_bound = _first_limit(timeout, hosting)
        # The last round's median; until there is one, the first reply's. 0 before that.
        self.latency = 0.0
        self._slots, self._latencies, self._round = SlotCount(), Latencies(), Round(self.limit, -math.inf)
        # None until a round has given the server a chance to show its slots.
        self._calls_per_slot: float | None = None
        self._trusted_replies_left = 0
        # The limit and the latency at which the present run of shrinking began.
        self._before_shrinking: tuple[int, float] | None = None
        self._cautious_rounds = 0

    @property
    def fastest_pace(self) -> float:
        """In calls a second. It spreads out the calls that growth adds, so that a 429 stops most of them."""
        if not self.latency:
            return math.inf
        steady_pace = self.limit / self.latency
        if self._trusted_replies_left > 0:
            return math.inf if self.has_rate_limit_headers else steady_pace
        return 3 * steady_pace

    def start(self, number: int, in_flight: int, now: float) -> None:
        self._slots.start(now)
        self._round.start(number, in_flight, now)

    def forget(self, number: int, started: float) -> None:
        """The call failed or was never made, which says nothing about latency."""
        self._slots.end(started)
        self._round.forget(number)

    def answered(self, number: int, started: float, now: float) -> None:
        latency = max(now - started, 1e-4)
        self._slots.answered(started, now)
        self._trusted_replies_left -= 1
        if not self._latencies.recent:
            self._take_first_reply(latency, now)
        self._latencies.recent.append(latency)
        self._adjust(number, latency, now)

    def timed_out(self, number: int, started: float, now: float) -> None:
        self._slots.end(started)
        # One row that hangs among quick ones is no sign of a queue.
        recent = self._latencies.recent
        is_usually_quick = bool(recent) and max(self.latency, recent[-1]) <= self._timeout / 8
        if is_usually_quick or started < self._round.began:
            self._adjust(number, now - started, now)
        else:
            self.limit = self._latency_bound = max(self.limit // 2, 1)
            self._cautious_rounds = CAUTIOUS_ROUNDS
            self._begin_round(now)

    def _take_first_reply(self, latency: float, now: float) -> None:
        """It shows that the key is good, what the rate limits are, and roughly how long a call takes."""
        self.latency = latency
        # The servers that people run themselves send no rate-limit headers.
        is_confirmed = self._hosting is Hosting.POSSIBLE_PROVIDER and self.has_rate_limit_headers
        if is_confirmed or self._hosting is Hosting.PROVIDER:
            self._latency_bound, self._trusted_replies_left = AUTO_CEILING, TRUSTED_REPLIES
        elif self._round.most_in_flight == 1:
            self._latencies.add_round(1, latency)
            soon_cleared = int(min(FIRST_QUEUE_SECONDS, self._timeout / 4) / latency)
            self.limit = self._latency_bound = max(self.limit, min(soon_cleared, LONGEST_FIRST_QUEUE))
            self._begin_round(now)

    def _adjust(self, number: int, latency: float, now: float) -> None:
        if median := self._round.end(number, latency, now):
            self._end_round(median)
        self.limit = self._latency_bound
        if self._calls_per_slot and self._trusted_replies_left <= 0:
            # Any server shows one slot, and one call in its queue is enough to keep that busy.
            self.limit = min(self.limit, 2 + int(self._calls_per_slot * (self._slots.seen - 1)))
        if median:
            self._begin_round(now)

    def _begin_round(self, now: float) -> None:
        self._round = Round(max(self.limit, 5), now)

    def _end_round(self, median: float) -> None:
        latencies, self.latency = self._latencies, median
        limit_before, latency_before = self._before_shrinking or (self.limit, median)
        if self.limit <= max(limit_before / 4, 1) and median > 0.7 * latency_before:
            # Far fewer calls were no quicker, so the rows have become slower: they are not queueing.
            latencies.forget_rounds()
        latencies.add_round(self._round.size, median)
        self._calls_per_slot = max(MOST_PER_SLOT / math.exp(latencies.widest_spread), FEWEST_PER_SLOT)
        # Even if every added call only queues, none should come near its timeout.
        rise, safe_growth = latencies.rise(median), self._timeout / 4 / median
        if rise > LONG_QUEUE or (rise > NO_QUEUE and safe_growth < 0.75):
            self._before_shrinking, self._cautious_rounds = (limit_before, latency_before), CAUTIOUS_ROUNDS
            self._latency_bound = max(int(self.limit * 0.6), 1)
            return
        self._before_shrinking = None
        self._cautious_rounds -= 1
        growth = min(self._calls_per_slot if rise < NO_QUEUE else SHORT_QUEUE / rise, safe_growth)
        # An unchanged latency is worth some risk, or a short timeout would stop all growth.
        if rise < 1.15 and self._cautious_rounds < 0:
            growth = max(growth, 1.5)
        # From the calls really made: a limit that was not reached has not been tested.
        grown = round(self._round.most_in_flight * growth)
        self._latency_bound = min(max(grown, self.limit), AUTO_CEILING)
