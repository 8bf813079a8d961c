"""A person's answers: they stand over the task's, for as long as the row is unchanged."""

import json
import math
from collections import Counter

import pytest
from project import nonzero, read_csv, read_json_lines, rows, wait_until
from protocols import use

import batchrun
from batchrun import UsageError

TEAMS = {"team": ["billing", "tech", "other"]}
CODE = """
def task(row):
    ran(row["id"])
    if row["text"] == "slow":
        hold()
    if row["text"] == "bad":
        raise batchrun.PermanentError("no")
    return {"team": "other"}
"""


@pytest.fixture(autouse=True)
def job(project):
    project.code(CODE)
    project.input(rows(5))
    project.job({"output": TEAMS})


def answer(key, team):
    return batchrun.resolve(key, output={"team": team})


def by_person(batch=None):
    results = read_csv((batch or batchrun.load()).files["results"])
    return {row["id"]: row["team"] for row in results if row.get("_by") == "person"}


def test_an_answer_is_marked_keeps_the_tasks_in_the_history_and_can_be_taken_back(project):
    before = batchrun.run("job.yaml").files["results"].read_bytes()
    assert b"_by" not in before
    assert project.json("resolve", "1", "--output", '{"team": "tech"}')["by_person"] == 1
    assert by_person() == {"1": "tech"}
    batchrun.load().export("out.jsonl")
    assert [line["by"] for line in read_json_lines("out.jsonl")] == [None, "person", None, None, None]
    story = project.cli("show", "1").stdout
    assert "answered by a person" in story and '{"team":"other"}' in story and '"tech"' in story
    with pytest.raises(UsageError, match="resolve 1 --undo"):
        batchrun.retry(key="1")

    project.cli("resolve", "1", "--undo")
    assert batchrun.load().files["results"].read_bytes() == before
    assert project.ran().total() == 5


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"output": {"team": "sales"}}, "output.team: 'sales' is not one of"),
        ({"output": {"team": "tech"}, "undo": True}, "Give one of"),
        ({"undo": True}, "no answer by a person"),
    ],
)
def test_a_bad_answer_changes_nothing(arguments, said):
    batchrun.run("job.yaml")
    with pytest.raises(UsageError, match=said):
        batchrun.resolve("1", **arguments)
    assert not by_person()


def test_answers_outlive_a_redo_a_new_task_a_new_column_and_prune_but_not_an_edit(project):
    batchrun.run("job.yaml")
    answer(["1", "2"], "tech")
    assert by_person(batchrun.run("job.yaml", redo=True)) == {"1": "tech", "2": "tech"}
    project.code(CODE.replace('"other"', '"billing"'))
    assert project.run("--redo")["by_person"] == 2
    project.input([row | {"region": "north"} for row in rows(5)])
    assert project.run("--dry-run")["rows"]["reused"] == 2
    project.run()
    project.cli("prune", "--keep", "1")
    project.input([row | {"region": "south" if row["id"] == "2" else "north"} for row in rows(6)])
    project.run()
    assert by_person() == {"1": "tech"}
    assert (project.ran()["0"], project.ran()["1"], project.ran()["2"]) == (4, 1, 2)

    assert batchrun.resolve("1", undo=True).counts["pending"] == 1
    project.run()
    assert read_csv(batchrun.load().files["results"])[1]["team"] == "billing"


def test_an_answer_that_a_new_schema_forbids_is_set_aside_until_it_fits_again(project):
    batchrun.run("job.yaml")
    answer("1", "tech")
    answer("2", "billing")
    project.job({"output": {"team": ["billing", "other"]}})
    batch = batchrun.run("job.yaml", redo=True)
    assert "no longer allows a person's answer in 1 row (1: output.team" in batch.notes[-1]
    assert by_person() == {"2": "billing"} and read_csv(batch.files["results"])[1]["team"] == "other"
    assert '{"team":"tech"}' in project.cli("show", "1").stdout

    project.job({"output": {"team": ["billing", "tech", "other", "sales"]}})
    assert by_person(batchrun.run("job.yaml", redo=True)) == {"1": "tech", "2": "billing"}


def test_a_run_takes_answers_in_and_overwrites_none(project):
    texts = ["good", "bad", "slow", "queued", "queued"]
    project.input([{"id": str(number), "text": text} for number, text in enumerate(texts)])
    project.job({"output": TEAMS}, limits={"concurrency": 1})
    running = project.start()
    wait_until(lambda: project.ran()["2"])
    assert answer(["0", "1", "2", "3"], "tech").state == "running"
    project.write("go", "")
    summary = json.loads(running.communicate()[0])
    assert (running.returncode, nonzero(summary["counts"])) == (0, {"succeeded": 5})
    assert by_person() == dict.fromkeys("0123", "tech")
    assert project.ran() == Counter("0124")


def test_an_answer_stays_with_its_row_when_there_is_no_key_and_rows_move(project):
    def run(data, **options):
        return batchrun.run("job.yaml", data, key=None, **options)

    run(rows(5))
    batchrun.load().export("review.csv", where="id == '2'")
    project.write("review.csv", (project.folder / "review.csv").read_text().replace("other", "tech"))
    batchrun.resolve(edited="review.csv")
    run(list(reversed(rows(6))), redo=True).export("out.csv")
    assert [row["id"] for row in read_csv("out.csv") if row["_by"] == "person"] == ["2"]


def test_an_answer_and_taking_it_back_repeat_no_action(project):
    project.job({"output": TEAMS, "idempotent": False})
    batchrun.run("job.yaml")
    answer("1", "tech")
    batchrun.run("job.yaml", redo=True)
    batchrun.resolve("1", undo=True)
    assert read_csv(batchrun.run("job.yaml").files["results"])[1]["team"] == "other"
    assert project.ran() == Counter("01234")


def test_taking_back_the_answer_that_settled_an_action_asks_whether_it_happened(project):
    project.job({"output": TEAMS, "idempotent": False})
    project.input([{"id": "1", "text": "bad"}])
    batchrun.run("job.yaml")
    answer("1", "tech")
    batchrun.resolve("1", undo=True)
    assert [error["type"] for error in batchrun.run("job.yaml", redo=True).summary["errors"]] == ["InDoubt"]
    assert project.ran() == {"1": 1}


def test_a_row_that_has_not_run_takes_an_answer_within_bounds_but_cannot_be_called_done():
    job = {"task": {"python": lambda row: 1, "output": {"type": "number", "minimum": 0, "maximum": math.inf}}}
    batch = batchrun.run(job, rows(2), key="id", limit=1)
    with pytest.raises(UsageError, match="has not run yet"):
        batchrun.resolve("1", batch, done=True)
    with pytest.raises(UsageError, match="less than the minimum"):
        batchrun.resolve("1", batch, output=-1)
    assert batchrun.resolve("1", batch, output=5).state == "complete"


def test_a_person_may_give_an_answer_that_the_check_would_reject(project):
    project.code(CODE + "def check(output, row):\n    return output['team'] != 'tech'\n")
    project.job({"output": TEAMS, "check": "tasks.py:check"})
    batchrun.run("job.yaml")
    answer("1", "tech")
    assert by_person(batchrun.run("job.yaml", redo=True)) == {"1": "tech"}


@pytest.mark.parametrize("taking_back", [{"undo": True}, {"done": False}])
@pytest.mark.parametrize("kind", ["tool", "step", "ctx.step"])
def test_taking_back_an_answer_brings_back_the_doubt_that_it_settled(server, kind, taking_back):
    calls = []

    def refund(row=None):
        calls.append(1)
        raise TimeoutError

    action = {"python": refund, "name": "refund", "idempotent": False}
    server.reply = lambda call: "done" if call.results else use("refund")
    task = {
        "tool": server.task(tools=[action]),
        "step": {"steps": [action, {"name": "last", "python": lambda row: "done"}]},
        "ctx.step": {"python": lambda row, ctx: ctx.step("refund", refund, idempotent=False)},
    }[kind]

    def errors(**options):
        batch = batchrun.run({"task": task}, rows(1), key="id", **options)
        return [error["type"] for error in batch.summary["errors"]]

    assert errors() == ["InDoubt"]
    batchrun.resolve("0", output="a slip")
    batchrun.resolve("0", output="another")
    batchrun.resolve("0", **taking_back)
    assert errors(redo=True) == ["InDoubt"]
    assert calls == [1]
