import asyncio
import threading

import pandas as pd
import pytest
from project import nonzero, rows

import batchrun

pytestmark = pytest.mark.usefixtures("project")


def test_a_dataframe_goes_in_and_comes_back_with_its_values():
    frame = pd.DataFrame(
        {
            "code": ["007", "=1+1"],
            "big": pd.array([2**60 + 1, None], "Int64"),
            "price": [1.5, float("nan")],
            "day": pd.to_datetime(["2024-01-02", None]),
        },
        index=pd.Index(["a", "b"], name="id"),
    )
    found = batchrun.run(lambda row: {"seen": row["price"], "on": row["day"]}, frame, key="id").to_pandas()
    assert found.loc[0].tolist()[:8] == [
        "a",
        "007",
        2**60 + 1,
        1.5,
        "2024-01-02T00:00:00",
        1.5,
        "2024-01-02T00:00:00",
        "succeeded",
    ]
    assert found.loc[1, "code"] == "=1+1"
    assert found.loc[1, ["big", "price", "day", "seen"]].isna().all()


def test_it_works_inside_a_running_event_loop_and_off_the_main_thread():
    async def task(row):
        await asyncio.sleep(0)
        return row["text"]

    async def notebook():
        return batchrun.run(task, iter(rows(3))), await asyncio.to_thread(batchrun.run, task, rows(4))

    first, second = asyncio.run(notebook())
    assert (nonzero(first.counts), second.summary["reused"]) == ({"succeeded": 3}, 3)


def test_a_second_run_in_the_same_process_is_locked_out():
    started, release = threading.Event(), threading.Event()

    def task(row):
        started.set()
        return release.wait()

    (first := threading.Thread(target=batchrun.run, args=(task, rows(1)))).start()
    assert started.wait(30)
    try:
        with pytest.raises(batchrun.JobLocked):
            batchrun.run(task, rows(1))
        assert batchrun.load("task").state == "running"
    finally:
        release.set()
        first.join()


def test_an_edited_function_or_constant_is_a_changed_task():
    def make(factor):
        return lambda row: int(row["id"]) * factor

    batchrun.run(make(2), rows(2))
    with pytest.raises(batchrun.UsageError, match="task has changed"):
        batchrun.run(make(3), rows(2))


def test_the_command_line_cannot_resume_a_programs_function_but_a_program_can(project):
    def task(row):
        return "ok"

    batchrun.run(task, rows(3), limit=1)
    assert "job=function" in project.cli("resume", code=2).stderr
    assert batchrun.resume("task", job=task).state == "complete"


def test_rows_that_are_not_dicts_are_named():
    with pytest.raises(batchrun.UsageError, match="Row 1 is a str"):
        batchrun.run(len, ["text"])
