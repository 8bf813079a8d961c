"""`idempotent: false`: no row acts twice."""

import asyncio
import threading
from collections import Counter

import pytest
from project import QUICK, nonzero, read_csv, read_json_lines, rows

import batchrun

pytestmark = pytest.mark.usefixtures("project")

SEND = """
def task(row):
    ran(row["id"])
    if os.path.exists("hang-" + row["id"]):
        hold()
    return "sent"

def was_sent(row):
    return row["id"] in open("ran.log").read().split()
"""


def kill_with_rows_cut_off(project, *keys):
    for key in keys:
        project.write(f"hang-{key}", "")
    project.kill_when(lambda: set(keys) <= set(project.ran()))


def run(function, confirm=None, **settings):
    extra = {"confirm": confirm} if confirm else {}
    batch = batchrun.run(
        function,
        rows(1),
        **{
            "retry": QUICK,
            "key": "id",
            **settings,
            "task": {"idempotent": False, **extra, **settings.get("task", {})},
        },
    )
    return batch, read_json_lines(batch.files["results"])[0]


def test_two_kills_a_longer_input_and_a_retry_repeat_no_action(project):
    project.input(rows(60))
    project.code(SEND)
    project.job({"idempotent": False}, limits={"concurrency": 2}, fallback=[{"value": "spare"}])
    kill_with_rows_cut_off(project, "10", "11")
    kill_with_rows_cut_off(project, "30", "31")
    project.input(rows(80))
    project.run(code=1)
    summary = project.json("retry", code=1)

    assert project.ran() == {str(number): 1 for number in range(80)}
    assert {
        row["_key"]: row["_error_type"] for row in read_csv(summary["files"]["failures"])
    } == dict.fromkeys(("10", "11", "30", "31"), "InDoubt")

    project.write("go", "")
    project.cli("resolve", "10", "--done", "--output", '{"by": "hand"}', code=1)
    project.cli("resolve", "11", "--skip", code=1)
    assert "no answer" in project.cli("resolve", "11", "--undo", code=2).stderr
    project.cli("retry", "--key", "30", code=1)
    results = read_csv(project.json("retry", "--error", "InDoubt")["files"]["results"])
    assert [(results[n]["_status"], results[n]["by"]) for n in (10, 11)] == [
        ("succeeded", "hand"),
        ("skipped", ""),
    ]
    assert {key for key, count in project.ran().items() if count > 1} == {"30", "31"}

    before = project.ran()
    assert nonzero(project.run("--redo", code=1)["counts"]) == {"succeeded": 79, "failed": 1}
    assert project.ran() == before


def test_many_cut_off_rows_do_not_trip_the_failure_rate(project):
    project.input(rows(100))
    project.code(SEND)
    project.job({"idempotent": False}, limits={"concurrency": 30})
    kill_with_rows_cut_off(project, *map(str, range(30)))
    assert nonzero(project.run(code=1)["counts"]) == {"succeeded": 70, "failed": 30}


def test_confirm_settles_a_kill(project):
    project.input(rows(4))
    project.code(SEND)
    project.job({"idempotent": False, "confirm": "tasks.py:was_sent"}, limits={"concurrency": 1})
    kill_with_rows_cut_off(project, "2")
    assert nonzero(project.run()["counts"]) == {"succeeded": 4}
    assert set(project.ran().values()) == {1}


@pytest.mark.parametrize(
    ("error", "confirm", "calls", "ending"),
    [
        (ConnectionResetError(), None, 1, "InDoubt"),
        (TimeoutError(), lambda row: None, 1, "InDoubt"),
        (TimeoutError(), lambda row: 1 / 0, 1, "InDoubt"),
        (TimeoutError(), lambda row: False, 2, "sent"),
        (TimeoutError(), lambda row, ctx: {"receipt": ctx.key}, 1, {"receipt": "0"}),
        (ConnectionRefusedError(), None, 2, "sent"),
        (batchrun.TransientError(), None, 2, "sent"),
    ],
)
def test_only_an_action_known_not_to_have_happened_is_repeated(error, confirm, calls, ending):
    keys = Counter()

    def task(row, ctx):
        keys[ctx.idempotency_key] += 1
        if keys.total() == 1:
            raise error
        return "sent"

    rules = [{"when": "Exception", "attempts": 5, "then": "fallback"}]
    _, result = run(task, confirm, errors=rules, fallback=[{"value": "spare"}])
    assert (list(keys.values()), result["attempts"]) == ([calls], calls)
    assert (result["output"] or result["error"]["type"]) == ending


def test_batchruns_own_timeout_is_in_doubt():
    async def task(row):
        await asyncio.sleep(60)

    assert run(task, task={"timeout": 0.1})[1]["error"]["type"] == "InDoubt"


def test_not_yet_is_no_answer_while_the_thread_still_runs():
    release, calls = threading.Event(), []

    def task(row):
        calls.append(row)
        release.wait()

    _, result = run(task, lambda row: False, task={"timeout": 0.1})
    release.set()
    assert (result["error"]["type"], len(calls)) == ("InDoubt", 1)


def test_a_finished_action_with_a_rejected_output_is_replayed_not_repeated():
    calls = []

    def task(row):
        calls.append("task")
        return "sent"

    def other_way(row):
        calls.append("fallback")
        return "sent too"

    batch, result = run(task, task={"check": lambda output: False}, fallback=[{"python": other_way}])
    assert result["error"]["type"] == "Invalid"
    assert list(batchrun.retry(batch, task={"check": lambda output: True}).to_pandas()["output"]) == ["sent"]
    assert calls == ["task"]


def test_try_shows_an_action_without_running_it(project):
    project.input(rows(2))
    project.job({"command": ["touch", "sent {{ id }}"], "idempotent": False})
    assert "would run touch 'sent 1'" in project.cli("try").stdout
    assert not list(project.folder.glob("sent*"))
