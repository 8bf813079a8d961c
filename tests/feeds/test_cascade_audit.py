"""The audit's promise, over many simulated batches."""

import functools

import numpy as np
import pytest

from batchrun.feeds.cascade.audit import allowed_wrong, most_wrong, plan_audit

RUNS = 500


def wrong_guesses(kind, rows, chance):
    """Whether each guess is wrong, the surest first."""
    place = np.linspace(0, 1, rows)
    if kind == "just too many":
        return chance.permutation(np.arange(rows) <= 0.055 * rows)
    share = {
        "easy": 0.1 * place**6,
        "hard": 0.1 + 0.6 * place,
        "sorted": np.where((place * 10).astype(int) % 3 == 1, 0.5, 0.0),
        "badly calibrated": 0.4 * (1 - place) ** 2,
    }[kind]
    return chance.random(rows) < share


def audited(wrong, plan, chance):
    """The wrong guesses that become results, the bound on them, and how many guesses do."""
    sampled = chance.random(len(wrong)) < plan.rate
    cut, found = plan.cut(np.flatnonzero(wrong & sampled).tolist())
    accepted = ~sampled & (np.arange(len(wrong)) < cut)
    return (wrong & accepted).sum(), most_wrong(plan.rate, found, int(accepted.sum())), accepted.sum()


@pytest.mark.parametrize("rows", [300, 5000])
@pytest.mark.parametrize("kind", ["easy", "hard", "sorted", "badly calibrated", "just too many"])
def test_the_target_and_the_bound_are_missed_in_at_most_one_run_in_twenty(kind, rows):
    allowed = allowed_wrong(0.95, rows)
    plan = plan_audit(allowed, rows)
    chances = map(np.random.default_rng, range(RUNS))
    wrong, bound, accepted = np.transpose([audited(wrong_guesses(kind, rows, c), plan, c) for c in chances])
    assert (bound <= allowed).all()
    assert (wrong > bound).mean() <= 0.05
    # An audit that is needlessly strict would pass the lines above.
    assert accepted.mean() > 0.55 * rows if kind == "easy" else wrong.mean() > 0.15 * allowed


@pytest.mark.parametrize(("agreement", "rows", "allowed"), [(0.9, 10, 1), (0.95, 19, 0), (0.95, 1500, 75)])
def test_the_allowance_is_rounded_down(agreement, rows, allowed):
    assert allowed_wrong(agreement, rows) == allowed


@pytest.mark.parametrize("allowed", [-3, 0, 1])
def test_no_audit_is_planned_where_most_guesses_would_have_to_be_checked(allowed):
    assert plan_audit(allowed, 1000) is None


def test_a_batch_with_guesses_from_two_audits_misses_no_more_often():
    """The second may use whatever part of the allowance the first has left."""
    rows, misses = 2000, 0
    plan_for = functools.cache(lambda allowed: plan_audit(allowed, rows))
    for chance in map(np.random.default_rng, range(RUNS)):
        first, bound, _ = audited(wrong_guesses("hard", rows, chance), plan_for(100), chance)
        second, _, _ = audited(wrong_guesses("hard", rows, chance), plan_for(200 - bound), chance)
        if first + second > allowed_wrong(0.95, 2 * rows):
            misses += 1
    assert misses <= 0.05 * RUNS


def test_many_wrong_guesses_do_not_make_the_sample_so_large_that_little_is_saved():
    assert plan_audit(650, 11_000, expected_wrong=1700).rate < 0.15
