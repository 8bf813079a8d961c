"""Learn from 429s that a server takes only so many calls at once."""

import math
from collections import deque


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
        # How many calls had been sent when the last refusal came back.
        self._sent_before_refusal = -1
        # Answers until the next raise, and its size. The interval doubles after each raise that fails.
        self._answers_to_raise = self._raise_interval = 0
        self._raise_by = 1

    def accepted(self, in_flight: int) -> None:
        self._accepted_at.append(in_flight)
        self._answers_to_raise -= 1
        if in_flight >= self.limit and self._answers_to_raise <= 0:
            self._known_good = self.limit
            self.limit += self._raise_by
            self._raise_by *= 2
            self._answers_to_raise = 5

    def explains(self, number: int, sent: int, in_flight: int, *, server_says_so: bool) -> bool:
        """Count the refusal of call `number` of those `sent`, and say whether a cap is its cause."""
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
        if has_cap:
            # It was refused below the cap, so that was no cap.
            self.limit, self._raise_interval = math.inf, 0
            self._refused_at.clear()
        # A rate limit that is used up also refuses a run of calls at much the same number in flight.
        return not follows_a_refusal and self._completes_a_pattern(in_flight)

    def _completes_a_pattern(self, in_flight: int) -> bool:
        refused, accepted = self._refused_at, self._accepted_at
        refused.append(in_flight)
        least = min(refused)
        are_alike = len(refused) == refused.maxlen and max(refused) <= least * 1.03 + 1
        # Our count includes replies on their way back, so a few calls over the cap do get through.
        is_seldom_accepted = len([other for other in accepted if other >= least]) <= len(accepted) / 10
        if least > 1 and are_alike and is_seldom_accepted:
            self._lower(least - 1)
            return True
        return False

    def _lower(self, limit: float) -> None:
        if limit < self.limit:
            self.limit = self._known_good = limit
            self._answers_to_raise = self._raise_interval = min(max(self._raise_interval * 2, 20), 200)
            self._raise_by = 1
