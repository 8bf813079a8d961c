"""A few dozen of the kills that `make soak` does a thousand of, and proof that the harness can fail."""

import sys

import pytest
from soak import soak

SABOTAGE = """
from batchrun.checkpoint.journal import Journal
from batchrun.cli import main
commit, put_step = Journal.commit, Journal.put_step
{}
main()
"""


@pytest.mark.parametrize("kind", ["prompt", "agent", "steps", "own steps"])
def test_random_kills_lose_nothing(kind):
    assert soak(8, seed=len(kind), kinds=[kind]).total() == 8


@pytest.mark.parametrize(
    ("kind", "change", "complaint"),
    [
        # Slots are reused before their items are committed.
        ("prompt", "Journal.commit = lambda self, flying=(): flying or commit(self)", "more was repeated"),
        # An action goes ahead of its intent.
        (
            "own steps",
            "Journal.put_step = lambda self, work, step: step.state == 'intended' or put_step(self, "
            "work, step)",
            "happened twice",
        ),
    ],
)
def test_the_harness_notices_a_broken_commit_order(kind, change, complaint):
    with pytest.raises(AssertionError, match=complaint):
        soak(60, seed=1, kinds=[kind], program=[sys.executable, "-c", SABOTAGE.format(change)])
