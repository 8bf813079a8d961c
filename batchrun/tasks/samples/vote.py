"""The count of one row's samples: which answer leads, and whether more samples could change that."""

from collections.abc import Callable, Hashable
from typing import Any


class Vote:
    def __init__(self, samples: int, compared: Callable[[Any], Hashable]) -> None:
        """`compared` gives the same value for outputs that count as the same answer."""
        self._samples, self._compared = samples, compared
        self._majority = samples // 2 + 1
        # The outputs that gave each answer. Both are in the order of the samples.
        self._outputs: dict[Hashable, list[Any]] = {}
        self.asked = self._unusable = 0

    def add(self, output: Any) -> None:
        self.asked += 1
        self._outputs.setdefault(self._compared(output), []).append(output)

    def add_unusable(self) -> None:
        self.asked += 1
        self._unusable += 1

    @property
    def has_failed(self) -> bool:
        """Most of the samples have given no usable answer."""
        return self._unusable >= self._majority

    @property
    def left(self) -> int:
        return self._samples - self.asked

    @property
    def needed(self) -> int:
        """How many more samples have to be asked, whatever they answer. At 0 the vote is over."""
        first, second, *_ = sorted([0, 0, *map(len, self._outputs.values())], reverse=True)
        # It ends soonest if they all agree with the leader, until the runner-up can no longer draw level.
        to_settle = (second + self.left - first) // 2 + 1
        to_fail = self._majority - self._unusable
        return max(min(to_settle, to_fail, self.left), 0)

    @property
    def _winners(self) -> list[Any]:
        """In a tie, the answer that was given first wins."""
        return max(self._outputs.values(), key=len)

    @property
    def output(self) -> Any:
        """One sample's, unchanged, so it has passed the schema and `check` as a whole."""
        return self._winners[0]

    @property
    def agreement(self) -> float:
        return round(len(self._winners) / self.asked, 4)
