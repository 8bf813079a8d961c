"""How long items' calls took."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

BARS = 30
# Anything quicker shares the first bar.
QUICKEST = 1e-5
_PERCENTILES = {"Median": 0.5, "90th": 0.9, "99th": 0.99, "Slowest": 1.0}


class Bar(NamedTuple):
    low: float
    high: float
    items: int


class Latency(NamedTuple):
    items: int
    percentiles: dict[str, float]
    bars: list[Bar]
    # Each round number of seconds, after its place along the axis in percent.
    ticks: list[tuple[float, float]]


def latency_of(timings: Iterable[float]) -> Latency | None:
    """The scale is logarithmic, or one timeout would squeeze every other item into one bar."""
    seconds = pd.Series(np.fromiter(timings, float))
    if seconds.empty:
        return None
    percentiles = seconds.quantile(list(_PERCENTILES.values()), interpolation="nearest")
    seconds = seconds.clip(lower=QUICKEST)
    low, high = seconds.min() / 1.6, seconds.max() * 1.6
    edges = np.geomspace(low, high, BARS + 1).tolist()
    counts = pd.cut(seconds, edges).value_counts(sort=False)
    return Latency(
        len(seconds),
        dict(zip(_PERCENTILES, percentiles, strict=True)),
        list(map(Bar, edges, edges[1:], counts, strict=False)),
        [(100 * math.log(tick / low, high / low), tick) for tick in _ticks(low, high)],
    )


def _ticks(low: float, high: float) -> list[float]:
    round_numbers = [digit * 10.0**power for power in range(-5, 1) for digit in (1, 2, 5)]
    round_numbers += [10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 18000, 36000]
    within = [tick for tick in round_numbers if low <= tick <= high]
    return within[:: max(math.ceil(len(within) / 6), 1)]
