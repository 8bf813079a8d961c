"""Learn from 429s that a server takes only so many calls at once."""

import math
from collections import deque
from statistics import fmean

# Where a refusal takes this share of a reply's time, as on a busy machine, many calls start and end while it
# is on its way. Our count of those in flight is then only roughly the server's.
SLOW_REFUSAL = 0.1
# A cap that was found from a rough count is cut to this share, so many times, before it is given up.
CUT, MOST_CUTS = 0.9, 3


class ServerCap:
    """A cap shows as refusals that keep coming at one number in flight, a number that is seldom accepted.

    Once one is found, it is raised from time to time, to see whether it has lifted.
    """

    def __init__(self) -> None:
        self.limit = math.inf
        # What the limit was before its last raise.
        self._known_good = 0.0
        # The number in flight at recent calls of each kind.
        self._accepted_at: deque[int] = deque(maxlen=100)
        self._refused_at: deque[int] = deque(maxlen=3)
        # The seconds that they took.
        self._reply_times: deque[float] = deque(maxlen=20)
        self._refusal_times: deque[float] = deque(maxlen=10)
        self._cuts = 0
        # How many calls had been sent when the last refusal came back.
        self._sent_before_refusal = -1
        # Answers until the next raise, and its size. The interval doubles after each raise that fails.
        self._answers_to_raise = self._raise_interval = 0
        self._raise_by = 1

    def accepted(self, in_flight: int, seconds: float) -> None:
        self._accepted_at.append(in_flight)
        self._reply_times.append(seconds)
        self._answers_to_raise -= 1
        if in_flight >= self.limit and self._answers_to_raise <= 0:
            self._known_good = self.limit
            self.limit += self._raise_by
            self._raise_by *= 2
            self._answers_to_raise, self._cuts = 5, 0

    def explains(
        self, number: int, sent: int, in_flight: int, seconds: float, *, server_says_so: bool
    ) -> bool:
        """Count the refusal of call `number` of those `sent`, and say whether a cap is its cause."""
        self._refusal_times.append(seconds)
        has_cap, is_old_news = self.limit < math.inf, number <= self._sent_before_refusal
        if has_cap and self.limit > self._known_good:
            # The last raise went too far.
            self._sent_before_refusal = sent
            self._lower(max(in_flight - 1, self._known_good))
            return True
        if has_cap and is_old_news:
            if server_says_so and in_flight > self.limit / 2 + 1:
                self._lower(in_flight - 1)
            return True
        if server_says_so and in_flight > 1:
            self._sent_before_refusal = sent
            self._lower(in_flight - 1)
            return True
        if is_old_news:
            return False
        follows_a_refusal, self._sent_before_refusal = number == self._sent_before_refusal + 1, sent
        if has_cap and self.limit > 1 and self._count_is_rough and self._cuts < MOST_CUTS:
            self._cuts += 1
            self._lower(int(self.limit * CUT))
            return True
        if has_cap:
            # It was refused below the cap, so that was no cap.
            self.limit, self._raise_interval, self._cuts = math.inf, 0, 0
            self._refused_at.clear()
        # A rate limit that is used up also refuses a run of calls at much the same number in flight.
        return not follows_a_refusal and self._completes_a_pattern(in_flight)

    @property
    def _count_is_rough(self) -> bool:
        replies = self._reply_times
        return bool(replies) and fmean(self._refusal_times) > SLOW_REFUSAL * fmean(replies)

    def _completes_a_pattern(self, in_flight: int) -> bool:
        refused, accepted = self._refused_at, self._accepted_at
        refused.append(in_flight)
        least = min(refused)
        # Our count includes replies on their way back, so some calls over the cap do get through.
        if self._count_is_rough:
            are_alike, most_accepted = len(refused) >= 2 and max(refused) <= least * 2 + 1, 0.25
        else:
            are_alike, most_accepted = len(refused) == 3 and max(refused) <= least * 1.03 + 1, 0.1
        is_seldom_accepted = len([other for other in accepted if other >= least]) <= most_accepted * len(
            accepted
        )
        if least > 1 and are_alike and is_seldom_accepted:
            self._lower(least - 1)
            return True
        return False

    def _lower(self, limit: float) -> None:
        if limit < self.limit:
            self.limit = self._known_good = limit
            self._answers_to_raise = self._raise_interval = min(max(self._raise_interval * 2, 20), 200)
            self._raise_by = 1
