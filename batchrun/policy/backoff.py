"""Waits that grow."""


def backoff(first: float, factor: float, earlier_waits: int, longest: float) -> float:
    """The wait that follows so many earlier ones, where each is `factor` times the one before."""
    # The exponent is bounded so that a very long series cannot overflow.
    return min(first * factor ** min(earlier_waits, 200), longest)
