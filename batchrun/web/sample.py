"""Which items a report lists."""

from ..checkpoint import trends
from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint
from ..review.summary import Summary

ITEMS_LISTED = 500
SPOT_CHECKS = 8
# The places that each kind is sure of. Those left over go to the kinds in this order.
_PLACES = {"failed": 200, "fallback": 100, "retried": 50, "skipped": 20, "pending": 20, "succeeded": 50}


def kind_counts(summary: Summary) -> dict[str, int]:
    """The statuses, with fallback results told apart from the other retried ones."""
    counts = summary["counts"] | {"fallback": summary["fallbacks"]}
    counts["retried"] -= counts["fallback"]
    return {kind: counts[kind] for kind in _PLACES}


def choose_rows(
    db: Checkpoint, batch: StoredBatch, counts: dict[str, int], examples: dict[str, list[int]]
) -> dict[str, list[int]]:
    """By kind. `examples` come first, since other sections link to them."""
    places = {kind: min(count, _PLACES[kind]) for kind, count in counts.items()}
    chosen = {}
    for kind, count in counts.items():
        places[kind] = most = min(count, places[kind] + ITEMS_LISTED - sum(places.values()))
        spread = trends.sample_rows(db, batch, kind, most) if most else []
        chosen[kind] = list(dict.fromkeys([*examples.get(kind, ()), *spread]))[:most]
    return chosen


def spot_checks(rows: list[int], examples: list[int]) -> list[int]:
    """The examples, and others from all through the input."""
    others = sorted(set(rows) - set(examples))
    room = min(SPOT_CHECKS - len(examples), len(others))
    return sorted([*examples, *(others[(index + 1) * len(others) // room - 1] for index in range(room))])
