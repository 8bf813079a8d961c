"""Any mix of commands and edits does what a small model of the identity rules says."""

import functools
import shutil
import signal
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import pytest
from groups import with_hypothesis
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from project import read_json_lines

import batchrun
from batchrun.checkpoint.folder import JobFolder
from batchrun.engine.prune import prune_job

pytestmark = with_hypothesis
TEXTS = st.sampled_from(["a", "b", "c", "broken", "flaky", "unwanted"])
ERRORS = {"broken": batchrun.PermanentError, "flaky": batchrun.TransientError, "unwanted": batchrun.Skip}


def task(row, *, version, calls, interrupts):
    calls.append(row["text"])
    if interrupts and interrupts.pop():
        signal.raise_signal(signal.SIGINT)
    if row["text"] in ERRORS:
        raise ERRORS[row["text"]]("no")
    return f"{row['text']} v{version}"


class Outcome(NamedTuple):
    status: str
    output: str | None
    version: int
    could_pass: bool
    run: int
    by_hand: bool = False


@dataclass(eq=False)
class Lineage:
    version: int
    is_open_redo: bool
    kept_for: int | None = None
    # Work is a text and which occurrence of it. A batch is its texts, and the outcomes too old for it.
    work: dict = field(default_factory=dict)
    batches: dict = field(default_factory=dict)


class Identity(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.state = tempfile.mkdtemp()
        self.version = self.runs = 0
        self.batch = self.latest = None
        # A person's answers are for every lineage.
        self.answered = set()
        # The latest first.
        self.lineages = [Lineage(0, is_open_redo=False)]
        self.use(self.lineages[0])

    def teardown(self):
        shutil.rmtree(self.state)

    def use(self, lineage):
        self.lineage, self.work, self.batches = lineage, lineage.work, lineage.batches

    def current_lineage(self):
        for lineage in self.lineages:
            if lineage.batches and (
                lineage.version == self.version or any(o.output for o in lineage.work.values())
            ):
                return lineage
        return self.lineages[0]

    def good_versions(self, texts):
        outcomes = filter(None, (self.outcome(texts, item) for item in self.items(texts)))
        return {found.version for found in outcomes if found.status == "good" and not found.by_hand}

    def is_guarded(self):
        latest = next(filter(None, map(self.good_versions, reversed(self.batches))), set())
        at_stake = self.good_versions(self.texts) | latest
        return at_stake - {self.version} and self.lineage.kept_for != self.version

    def items(self, texts):
        return [(text, texts[:index].count(text)) for index, text in enumerate(texts)]

    def outcome(self, texts, item):
        if item in self.answered:
            return Outcome("good", "by hand", self.version, False, 0, True)
        found = self.work.get(item)
        is_outdated = found in self.batches[texts] if texts in self.batches else found and found.could_pass
        return None if is_outdated else found

    def call(self, command, interrupts=False, **options):
        """Returns the texts that the task was called with, and whether the run was interrupted."""
        calls = []
        job = functools.partial(task, version=self.version, calls=calls, interrupts=[interrupts])
        options |= {
            "state": self.state,
            "concurrency": 1,
            "retry": {"attempts": 1},
            "stop": {"failure_rate": 1},
        }
        try:
            if command == "run":
                self.batch = batchrun.run(job, [{"text": text} for text in self.texts], **options)
            else:
                self.batch = batchrun.retry(self.batch, job=job, **options)
        except batchrun.Interrupted as interrupted:
            self.batch = interrupted.batch
            return calls, True
        return calls, False

    def settle(self, due, calls, was_interrupted):
        self.runs += 1
        assert calls == [text for text, _ in due][: len(calls) if was_interrupted else None]
        for text, occurrence in due[: len(calls)]:
            status = "skipped" if text == "unwanted" else "failed" if text in ERRORS else "good"
            output = f"{text} v{self.version}" if status == "good" else None
            self.work[text, occurrence] = Outcome(status, output, self.version, text == "flaky", self.runs)
        if not self.batch.counts["pending"]:
            self.lineage.is_open_redo = False
        self.compare()

    def compare(self):
        outcomes = [self.outcome(self.latest, item) for item in self.items(self.latest)]
        self.results = read_json_lines(self.batch.files["results"])
        found = [
            ({"succeeded": "good", "retried": "good"}.get(r["status"], r["status"]), r["output"])
            for r in self.results
        ]
        assert found == [outcome[:2] if outcome else ("pending", None) for outcome in outcomes]
        assert Counter(r["status"] for r in self.results) == +Counter(self.batch.counts | {"total": 0})

    @initialize(texts=st.lists(TEXTS, min_size=2, max_size=5))
    def write_input(self, texts):
        self.texts = tuple(texts)

    @rule(text=TEXTS, how=st.sampled_from(["append", "replace", "reverse", "drop"]))
    def edit_input(self, text, how):
        texts = self.texts
        self.texts = {
            "append": (*texts, text),
            "replace": (text, *texts[1:]),
            "reverse": texts[::-1],
            "drop": texts[1:] or texts,
        }[how]

    @rule()
    def edit_task(self):
        self.version += 1

    @rule(
        flag=st.sampled_from(["", "", "keep", "redo"]),
        limit=st.sampled_from([None, None, 1, 2]),
        interrupts=st.booleans(),
    )
    def run(self, flag, limit, interrupts):
        before, lineage = self.lineage, self.current_lineage()
        if flag == "redo" and not (lineage.is_open_redo and lineage.version == self.version):
            lineage = Lineage(self.version, is_open_redo=True)
        elif not lineage.batches:
            lineage.version = self.version
        self.use(lineage)
        if flag != "keep" and self.is_guarded():
            with pytest.raises(batchrun.UsageError, match="--keep"):
                self.call("run", redo=flag == "redo")
            self.use(before)
            return
        self.lineages = [lineage, *(other for other in self.lineages if other is not lineage)]
        if flag == "keep" or lineage.kept_for != self.version:
            lineage.kept_for = self.version if flag == "keep" else None
        too_old = self.batches.pop(self.texts, {found for found in self.work.values() if found.could_pass})
        # A failure or a skip is its task's, unless a person gave it.
        self.batches[self.texts] = too_old | {
            found
            for found in self.work.values()
            if found.status != "good" and found.version != self.version and not found.by_hand
        }
        self.latest, self.batch_version = self.texts, self.version
        due = [item for item in self.items(self.texts) if not self.outcome(self.texts, item)]
        self.settle(due[:limit], *self.call("run", interrupts, limit=limit, **{flag: True} if flag else {}))

    @precondition(lambda self: self.batch)
    @rule()
    def retry(self):
        self.lineage.kept_for = self.batch_version = self.version
        outcomes = {item: self.outcome(self.latest, item) for item in self.items(self.latest)}
        self.settle(
            [item for item, found in outcomes.items() if not found or found.status == "failed"],
            *self.call("retry"),
        )

    @precondition(lambda self: self.batch and self.batch.counts["failed"])
    @rule(done=st.booleans())
    def resolve(self, done):
        index = next(index for index, result in enumerate(self.results) if result["status"] == "failed")
        self.batch = batchrun.resolve(
            self.results[index]["key"], self.batch, done=done, output="by hand" if done else None
        )
        self.runs += 1
        item = self.items(self.latest)[index]
        if done:
            self.answered.add(item)
        else:
            self.work[item] = Outcome("skipped", None, self.batch_version, False, self.runs, True)
        self.compare()

    @precondition(lambda self: self.batch)
    @rule()
    def prune(self):
        prune_job(JobFolder(self.batch.files["checkpoint"].parent), keep=1, older_than=0, dry_run=False)
        for texts in set(self.batches) - {self.latest}:
            del self.batches[texts]
        self.lineages = [self.lineage]


Identity.TestCase.settings = settings(
    max_examples=25,
    stateful_step_count=20,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
)
TestIdentity = Identity.TestCase
