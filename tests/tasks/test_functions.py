"""Checks' verdicts, and functions that spawn, block or run out of threads."""

import fcntl
import functools
import re
import sqlite3
import time

import numpy as np
import pytest
from project import nonzero, read_json_lines, rows

import batchrun
from batchrun.engine.plan import Plan

pytestmark = pytest.mark.usefixtures("project")


def raises(output):
    assert output == "row 0"


def objects(output):  # noqa: RET503
    if output != "row 0":
        return False


def approves(output):  # noqa: RET503
    if output == "row 0":
        return True


async def matches(output):
    return re.fullmatch(".*0", output)


@functools.wraps(raises)
def decorated(output):
    return raises(output)


def run_checked(check, **settings):
    batch = batchrun.run(lambda row: row["text"], rows(2), task={"check": check}, **settings)
    return [row["status"] for row in read_json_lines(batch.files["results"])]


@pytest.mark.parametrize(
    "check",
    [
        *(raises, objects, approves, matches, decorated, functools.partial(objects)),
        lambda output: np.bool_(output == "row 0"),
        lambda output: re.findall("0", output),
        lambda output: np.array([1] if output == "row 0" else [1, 1]),
    ],
)
def test_a_check_accepts_by_a_true_value_or_by_having_none_to_give(check):
    assert run_checked(check) == ["succeeded", "failed"]


def test_a_worker_process_gives_the_same_verdicts():
    verdicts = run_checked(lambda output: re.fullmatch(".*0", output), executor="process", concurrency=1)
    assert verdicts == ["succeeded", "failed"]


@pytest.mark.parametrize(("executor", "method"), [("thread", "spawn"), ("process", "forkserver")])
def test_a_task_may_use_multiprocessing(project, executor, method):
    project.input(rows(1))
    project.code(f"""
    import multiprocessing
    def double(n): return 2 * n
    def task(row):
        with multiprocessing.get_context({method!r}).Pool(1) as pool:
            return pool.map(double, [1, 2])
    """)
    project.job({"timeout": 30}, executor=executor, retry={"attempts": 1})
    assert nonzero(project.run()["counts"]) == {"succeeded": 1}


def test_an_async_function_that_blocks_is_named(monkeypatch):
    plans, prepare = [], Plan.notes
    monkeypatch.setattr(Plan, "notes", lambda plan: plans.append(plan) or prepare(plan))

    async def fetch(row):
        deadline = time.monotonic() + 30
        while not plans[0].executors.blocking.hint and time.monotonic() < deadline:
            time.sleep(0.05)
        return 1

    (note,) = batchrun.run(fetch, rows(1), keep=True).notes
    assert re.match(r"The async function fetch \(test_functions.py, line \d+\) blocks", note)


def test_running_out_of_threads_stops_the_run_and_says_what_to_do(project):
    project.input(rows(3))
    # No thread can have a stack of that size.
    project.code("""
    import threading
    if os.path.exists("at_once"):
        threading.stack_size(1 << 60)
    async def first(row):
        threading.stack_size(1 << 60)
        return 1
    def task(row): return 1
    """)
    project.job(
        {"steps": [{"name": "a", "python": "tasks.py:first"}, {"name": "b", "python": "tasks.py:task"}]}
    )
    summary = project.run(code=3)
    assert "Lower limits.concurrency" in summary["stop_message"] and summary["counts"]["pending"] == 3
    project.write("at_once", "")
    assert "no more threads" in project.cli("run", code=2).stderr


def test_an_old_sqlite_is_named(monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(batchrun.UsageError, match=r"needs 3\.35 or later"):
        batchrun.run(lambda row: 1, rows(1))


def test_an_intent_is_flushed_from_the_drives_cache_where_the_system_can(monkeypatch):
    events, real = [], fcntl.fcntl
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", -51, raising=False)
    monkeypatch.setattr(
        fcntl, "fcntl", lambda *given: events.append("flush") if given[1] == -51 else real(*given)
    )
    batchrun.run(lambda row: events.append("act") or 1, rows(1), task={"idempotent": False})
    assert "flush" in events[: events.index("act")]
