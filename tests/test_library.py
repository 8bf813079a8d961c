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
    assert found.loc["a", ["seen", "on", "_status"]].tolist() == [1.5, "2024-01-02T00:00:00", "succeeded"]
    assert found.loc["b", ["seen", "on"]].isna().all()
    for returned in (found, batchrun.load().to_pandas()):
        pd.testing.assert_frame_equal(returned.iloc[:, :4], frame)


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([2, 0, 1]),
        pd.Index([7, 7, 3]),
        pd.Index(["z", "y", "x"]),
        pd.to_datetime(["2024-03-01", "2024-01-01", "2024-02-01"]).tz_localize("Europe/Zurich"),
        pd.MultiIndex.from_tuples([("b", 2), ("a", 9), ("a", 1)], names=["shop", None]),
        pd.Index(["c", "a", "b"], name="text"),
    ],
    ids=lambda index: str(index[0]),
)
def test_results_land_on_the_rows_of_a_shuffled_frame(index):
    size = pd.Categorical(["s", "l", None], ["s", "m", "l"], ordered=True)
    frame = pd.DataFrame({"text": ["c", "a", "b"], "size": size, "n": pd.array([1, 2, 3], "int8")}, index)
    batch = batchrun.run(lambda row: {"x": row["text"].upper()}, frame, limit=1)
    for found in (batchrun.resume(batch).to_pandas(), batchrun.load().to_pandas()):
        pd.testing.assert_frame_equal(found.iloc[:, :3], frame)
        assert list(frame.assign(x=found["x"])["x"]) == ["C", "A", "B"]


def test_the_same_rows_under_another_index_are_reused_and_each_batch_keeps_its_own():
    def task(row):
        return row["text"]

    frame = pd.DataFrame({"text": ["a", "b"]}, [5, 3])
    inputs = (frame, frame.set_axis([8, 9]), frame.to_dict("records"))
    batches = [batchrun.run(task, data) for data in inputs]
    assert len({batch.id for batch in batches}) == 1
    assert [list(batch.to_pandas().index) for batch in batches] == [[5, 3], [8, 9], [0, 1]]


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


def test_annotations_may_name_what_only_a_type_checker_imports(project):
    project.input(rows(2))
    project.code("""
        def task(row: Row, ctx: Context) -> Answer:
            return 1

        def check(output: Answer) -> None:
            assert output == 1
    """)
    project.job({"python": "tasks.py:task", "check": "tasks.py:check"})
    assert batchrun.run("job.yaml").counts["succeeded"] == 2
