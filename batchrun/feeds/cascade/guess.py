"""What a cascade's first stage gives for a row."""

from typing import NamedTuple


class Guess(NamedTuple):
    # JSON.
    output: str
    # Higher is surer. Only the order matters, so it need not be a probability.
    confidence: float
