"""A run's recent rate, and its time left where that can be told."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

# The rate is that of the last so many seconds, or of the last so many seconds in which a row ended.
WINDOW = 30
# A row is slow once it has taken this many times as long as is usual, and at least this many seconds.
SLOW_FACTOR, SLOW_SECONDS = 3, 3.0
# A row that is under way is expected to need at least this share of its age again.
SHARE_TO_COME = 0.25


class Estimate(NamedTuple):
    # Rows a second.
    rate: float
    seconds_left: float | None
    # How many slow rows the time left depends on.
    slow_rows: int = 0


class TimeLeft:
    def __init__(self, now: float) -> None:
        # A time, and how many rows had ended by then.
        self._marks = deque([(now, 0)], maxlen=WINDOW)
        self._latest = self._marks[0]

    def estimate(self, now: float, finished: int, left: int, usual: float, ages: Sequence[float]) -> Estimate:
        """`usual` is how long a finished row has taken. `ages` are of the rows in flight, oldest first."""
        if finished > self._latest[1]:
            self._latest = now, finished
            if now - self._marks[-1][0] >= 1:
                self._marks.append(self._latest)
        (began, before), last_end = self._marks[0], self._latest[0]
        if last_end <= began:
            return Estimate(0.0, None)
        too_long = max(SLOW_FACTOR * usual, SLOW_SECONDS)
        slow_rows = sum(1 for age in ages if age > too_long)
        usual_gap = (last_end - began) / max(len(self._marks) - 1, 1)
        if now - last_end > max(too_long, SLOW_FACTOR * usual_gap):
            return Estimate(0.0, None, slow_rows)
        # Long rows end in waves, and the time between two waves is no drop in the rate.
        rate = (finished - before) / (max(last_end, now - usual) - began)
        if slow_rows and ages[0] > left / rate:
            return Estimate(rate, None, slow_rows)
        if not ages:
            return Estimate(rate, left / rate)
        # The last row takes its whole time, however many slots are free.
        last_row = usual if left > len(ages) else usual - ages[-1]
        return Estimate(rate, max(left / rate, last_row, SHARE_TO_COME * ages[0]))
