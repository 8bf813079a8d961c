"""A cascade's first stage, and what it gives for a row."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from ... import jsontext
from ...checkpoint.queue import QueuedItem

# Has the job's model do these rows, and returns once their outcomes are on record.
type Ask = Callable[[Sequence[int]], Awaitable[None]]


class Guess(NamedTuple):
    # JSON.
    output: str
    # Higher is surer. Only the order matters, so it need not be a probability.
    confidence: float


def is_same(guess: str, answer: str) -> bool:
    """Both are JSON, whose fields may come in any order."""
    return bool(jsontext.loads(guess) == jsontext.loads(answer))


class Guesser(ABC):
    """Its methods raise RunStopped. Nothing that it does can weaken an audit, which is drawn afterwards."""

    # Its own estimate of how many of its guesses are wrong.
    expected_wrong: float | None = None
    # What it is doing, while no row is running.
    busy_with: str | None = None

    @abstractmethod
    async def prepare(self, rows: Sequence[int], allowed_wrong: int, ask: Ask) -> bool:
        """Get ready to guess these rows, of which it may `ask` some. False if that is not worth it."""

    @abstractmethod
    async def guess(self, rows: Sequence[QueuedItem]) -> list[Guess | None]:
        """None for a row that the job's model has to do."""
