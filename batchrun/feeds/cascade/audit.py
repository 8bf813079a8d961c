"""The arithmetic of an audit: how many guesses to check, and what the checks then prove.

Guesses are ranked, surest first, and each is drawn for the sample with the same chance, the rate. They are
accepted in that order until the sample has shown more wrong ones than the tolerance. Wherever the wrong
guesses lie, the number that slip past unsampled is at most the failures before success number
`tolerance + 1` in coin flips at that rate. So nothing is assumed of the input's order or of the ranking.
"""

import bisect
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

CONFIDENCE = 0.95
# A little under what the confidence allows, so that a count of misses over many batches stays within it.
RISK = 0.035
# These three only size the sample, and need not be exact. The surest share `s` of the guesses is taken
# to hold the share `s ** _STEEPNESS` of the wrong ones.
_STEEPNESS = 2.5
# The share of guesses that are taken to be wrong, where the guesser has no estimate.
_USUALLY_WRONG = 0.2
# With less, a few sure but wrong guesses in the sample would throw most of the saving away.
_LEAST_TOLERANCE = 3
# With a larger sample, too little would be saved.
_HIGHEST_RATE = 0.6
_RATE_STEPS = 1_000_000
_TOLERANCES = sorted({round(1.2**power) - 1 for power in range(40)})


class AuditPlan(NamedTuple):
    rate: float
    tolerance: int

    @property
    def reach(self) -> float:
        """About this many wrong guesses are met, in the sample or not, before accepting stops."""
        return (self.tolerance + 1) / self.rate

    def cut(self, wrong_ranks: Sequence[int]) -> tuple[float, int]:
        """Given the sample's wrong guesses: the rank that accepting stops at, and how many come before it."""
        if len(wrong_ranks) > self.tolerance:
            return wrong_ranks[self.tolerance], self.tolerance
        return math.inf, len(wrong_ranks)


def allowed_wrong(agreement: float, rows: int) -> int:
    # Rounding first keeps 1 - 0.9, which is a little under 0.1, from losing a row.
    return math.floor(round((1 - agreement) * rows, 6))


def plan_audit(allowed: int, guesses: int, expected_wrong: float | None = None) -> AuditPlan | None:
    """The sample that should cost the fewest calls in all. None if no sample is worth taking."""
    if allowed <= 0:
        return None
    plans = []
    for tolerance in _TOLERANCES:
        plan = AuditPlan(_lowest_rate(allowed, tolerance), tolerance)
        if plan.rate > _HIGHEST_RATE:
            break
        plans.append(plan)

    if expected_wrong is None:
        expected_wrong = _USUALLY_WRONG * guesses

    # The estimate may be well out, either way.
    estimates = [max(factor * expected_wrong, 1) for factor in (0.6, 1, 1.5)]

    def share_saved(plan: AuditPlan) -> float:
        accepted = statistics.fmean(min(plan.reach / wrong, 1) ** (1 / _STEEPNESS) for wrong in estimates)
        return (1 - plan.rate) * accepted

    steady = [plan for plan in plans if plan.tolerance >= _LEAST_TOLERANCE]
    return max(steady or plans, key=share_saved, default=None)


def most_wrong(rate: float, found: int, unsampled: int) -> int:
    """The confidence bound on the wrong ones among `unsampled` guesses, whose sample had `found` wrong."""
    return bisect.bisect_left(range(unsampled), True, key=lambda most: _risk(most, found, rate) <= RISK)


def _lowest_rate(allowed: int, tolerance: int) -> float:
    steps = range(1, _RATE_STEPS)
    index = bisect.bisect_left(steps, True, key=lambda n: _risk(allowed, tolerance, n / _RATE_STEPS) <= RISK)
    return (index + 1) / _RATE_STEPS


def _risk(allowed: int, tolerance: int, rate: float) -> float:
    """The chance that more than `allowed` wrong guesses slip past: a binomial's lower tail."""
    flips = allowed + tolerance + 1
    return sum(
        math.exp(
            math.lgamma(flips + 1)
            - math.lgamma(found + 1)
            - math.lgamma(flips - found + 1)
            + found * math.log(rate)
            + (flips - found) * math.log1p(-rate)
        )
        for found in range(tolerance + 1)
    )
