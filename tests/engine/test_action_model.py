"""Under any mix of edits, settings and commands, no key acts twice and no request is paid for twice."""

import csv
import json
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from groups import with_hypothesis
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from model_server import ModelServer
from project import read_csv
from protocols import use

import batchrun
from batchrun.checkpoint.folder import JobFolder
from batchrun.engine.prune import prune_job

pytestmark = with_hypothesis
POSITIONS = st.integers(0, 20)
# An action on a row with this text is cut off after it has happened.
DOUBTFUL = "doubtful"
TASKS = """
import pathlib

def pay(key, text):
    with open(pathlib.Path(__file__).with_name("paid.log"), "a") as log:
        log.write(f"{key}\\n")
    if text == "doubtful":
        raise TimeoutError
    return "paid"

def task(row):
    return pay(row["id"], row["text"])

def own_step(row, ctx):
    return ctx.step("pay", pay, str(row["id"]), row["text"], idempotent=False)

def tool(reason: str, ctx):
    return pay(ctx.row["id"], ctx.row["text"])
"""
SCRIPT = 'echo "$0" >> paid.log; if [ "$1" = doubtful ]; then kill -9 $$; fi; echo paid'


class Nights(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.server = Path(tempfile.mkdtemp()), ModelServer()
        # It asks for the action whatever it is told, in words that follow the prompt.
        self.server.reply = lambda call: (
            use("tool", reason=call.prompt.partition("\n")[0])
            if "tools" in call.body and not call.results
            else "said"
        )
        self.rows = [{"id": str(number), "text": f"text {number}"} for number in range(3)]
        self.next_id, self.edition, self.format = 3, 0, "csv"
        self.columns, self.ignores, self.on_change = {}, False, "ask"
        self.batch, self.allowed, self.wanted_fresh = None, Counter(), False

    def teardown(self):
        self.server.close()
        shutil.rmtree(self.folder)

    @initialize(
        kind=st.sampled_from(["function", "command", "steps", "own step", "agent"]), has_key=st.booleans()
    )
    def choose(self, kind, has_key):
        self.kind, self.has_key = kind, has_key
        self.run("", None)

    def task(self):
        command = {
            "command": ["sh", "-c", SCRIPT, "{{ id }}", "{{ text }}", self.edition],
            "idempotent": False,
        }
        ask = self.server.task(prompt=f"{self.edition % 2} {{{{ id }}}} {{{{ text }}}}")
        return {
            "function": {"python": "tasks.py:task", "idempotent": False},
            "command": command,
            "steps": {"steps": [{"name": "ask", **ask}, {"name": "pay", **command}]},
            "own step": {"python": "tasks.py:own_step"},
            "agent": ask | {"tools": [{"python": "tasks.py:tool", "idempotent": False}]},
        }[self.kind] | {"on_change": self.on_change}

    def write_files(self):
        records = [row | self.columns for row in self.rows]
        with open(self.folder / f"in.{self.format}", "w", newline="") as file:
            if self.format == "csv":
                writer = csv.DictWriter(file, list(records[0]))
                writer.writeheader()
                writer.writerows(records)
            else:
                file.writelines(json.dumps(row | {"id": int(row["id"])}) + "\n" for row in records)
        source = {"path": f"in.{self.format}", "ignore": list(self.columns) if self.ignores else []}
        job = {"input": source | ({"key": "id"} if self.has_key else {}), "task": self.task()}
        (self.folder / "job.yaml").write_text(json.dumps(job | {"stop": {"failure_rate": 1}}))
        (self.folder / "tasks.py").write_text(f"{TASKS}# edition {self.edition}\n")

    def paid(self):
        log = self.folder / "paid.log"
        return Counter(log.read_text().split() if log.exists() else ())

    def failures(self):
        return read_csv(self.batch.files["failures"])

    @rule(at=POSITIONS, text=st.sampled_from(["a", "b", DOUBTFUL]), is_new=st.booleans())
    def edit_or_add_a_row(self, at, text, is_new):
        if is_new:
            self.rows.append({"id": str(self.next_id), "text": text})
            self.next_id += 1
        else:
            self.rows[at % len(self.rows)]["text"] = text
        self.run("", None)

    @rule(how=st.sampled_from(["reverse", "drop"]))
    def move_rows(self, how):
        self.rows = self.rows[::-1] if how == "reverse" else self.rows[1:] or self.rows

    @rule(name=st.sampled_from(["at", "note"]), value=st.sampled_from([None, "1", "2"]))
    def change_a_column(self, name, value):
        self.columns = {key: held for key, held in (self.columns | {name: value}).items() if held}
        self.run("keep", None)

    @rule(setting=st.sampled_from(["has_key", "ignores", "format", "on_change", "task"]))
    def change_a_setting(self, setting):
        if setting == "task":
            self.edition += 1
        elif setting == "format":
            self.format = "jsonl" if self.format == "csv" else "csv"
        elif setting == "on_change":
            self.on_change = "keep" if self.on_change == "ask" else "ask"
        else:
            setattr(self, setting, not getattr(self, setting))

    @rule(flag=st.sampled_from(["", "keep", "redo"]), limit=st.sampled_from([None, None, 1]))
    def run(self, flag, limit):
        self.write_files()
        try:
            self.batch = batchrun.run(self.folder / "job.yaml", limit=limit, **{flag: True} if flag else {})
        except batchrun.UsageError as error:
            is_guard = "task has changed" in str(error) and not flag
            assert is_guard or ("input.key" in str(error) and not self.has_key), error
            return
        self.wanted_fresh |= any("afresh" in note for note in self.batch.notes)
        self.check_the_batch(is_whole=not limit)

    def check_the_batch(self, is_whole):
        lines = read_csv(self.batch.files["results"]) if self.format == "csv" else []
        good = {line["id"] for line in lines if line["_status"] in ("succeeded", "retried")}
        assert good <= self.paid().keys(), "a row is said to be done, and has not acted"
        assert {row["_error_type"] for row in self.failures()} <= {"InDoubt", "Repeat"}
        assert not (is_whole and self.batch.counts["pending"])

    @precondition(lambda self: self.batch and self.failures())
    @rule(at=POSITIONS, verdict=st.sampled_from(["done", "skip", "again", "plain retry"]))
    def answer(self, at, verdict):
        row = self.failures()[at % len(self.failures())]
        if verdict in ("done", "skip"):
            self.batch = batchrun.resolve(row["_key"], self.batch, done=verdict == "done")
            return
        try:
            self.batch = batchrun.retry(self.batch, key=[row["_key"]] if verdict == "again" else [])
        except batchrun.UsageError as error:
            assert "input." in str(error), error
        if verdict == "again":
            self.allowed[row["id"]] += 1
            self.wanted_fresh = True

    @precondition(lambda self: self.batch)
    @rule()
    def prune(self):
        prune_job(JobFolder(self.batch.files["checkpoint"].parent), keep=1, older_than=0, dry_run=False)
        # The replies of an earlier task, or of an earlier version of a row, may have gone.
        self.server.prompts.clear()

    @invariant()
    def no_key_acts_twice_without_a_persons_word(self):
        assert {key: count for key, count in self.paid().items() if count > 1 + self.allowed[key]} == {}

    @invariant()
    def no_request_is_paid_for_twice(self):
        if not self.wanted_fresh and self.kind == "steps":
            assert set(self.server.prompts.values()) <= {1}


Nights.TestCase.settings = settings(
    max_examples=30,
    stateful_step_count=15,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
)
TestNights = Nights.TestCase
