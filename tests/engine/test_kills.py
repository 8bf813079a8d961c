"""A few dozen of the kills that `make soak` does a thousand of, and proof that the harness can fail."""

import random
import sys

import pytest
from soak import KINDS, Round, soak

SABOTAGE = """
from batchrun.checkpoint.journal import Journal
from batchrun.cli import main
from batchrun.engine.row_actions import RowActions
{}
main()
"""
NO_COMMITS = "Journal.commit = lambda self, in_flight=(): None"


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("soak.ROWS", 40)


@pytest.mark.parametrize("kind", KINDS)
def test_random_kills_lose_nothing(kind):
    assert soak(3, seed=len(kind), kinds=[kind], fork=True).total() == 3


@pytest.mark.parametrize(
    ("kind", "change", "complaint"),
    [
        ("prompt", NO_COMMITS, "more was repeated"),
        ("own steps", NO_COMMITS, "happened twice"),
        ("approval", "RowActions.use_approval = lambda self, wanted: True", "done unapproved"),
    ],
)
def test_the_harness_notices_a_broken_promise(tmp_path, server, kind, change, complaint):
    batch = Round(tmp_path, server, random.Random(1), kind, [sys.executable, "-c", SABOTAGE.format(change)])
    batch.moment = lambda: (lambda: batch.activity() >= 20, 0)
    with pytest.raises(AssertionError, match=complaint):
        batch.run_once(kills=True)
        batch.run_once(kills=False)
