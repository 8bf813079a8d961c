"""A few dozen of the kills that `make soak` does a thousand of, and proof that the harness can fail."""

import sys

import pytest
from soak import KINDS, soak

SABOTAGE = """
from batchrun.checkpoint.journal import Journal
from batchrun.cli import main
from batchrun.engine.row_actions import RowActions
commit, put_action = Journal.commit, Journal.put_action
{}
main()
"""


@pytest.mark.parametrize("kind", KINDS)
def test_random_kills_lose_nothing(kind, monkeypatch):
    monkeypatch.setattr("soak.ROWS", 50)
    assert soak(4, seed=len(kind), kinds=[kind]).total() == 4


@pytest.mark.parametrize(
    ("kind", "change", "complaint"),
    [
        # Slots are reused before their items are committed.
        ("prompt", "Journal.commit = lambda self, flying=(): flying or commit(self)", "more was repeated"),
        # An action goes ahead of its intent.
        (
            "own steps",
            "Journal.put_action = lambda self, act: act.state == 'intended' or put_action(self, act)",
            "happened twice",
        ),
        ("approval", "RowActions.use_approval = lambda self, wanted: True", "done unapproved"),
    ],
)
def test_the_harness_notices_a_broken_promise(kind, change, complaint):
    with pytest.raises(AssertionError, match=complaint):
        soak(60, seed=1, kinds=[kind], program=[sys.executable, "-c", SABOTAGE.format(change)])
