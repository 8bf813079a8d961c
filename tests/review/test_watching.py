"""What `status`, `show` and progress say during a run, and `stop`."""

import io
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from project import nonzero, rows, wait_until

import batchrun
from batchrun.checkpoint.folder import JobFolder
from batchrun.checkpoint.live import StopRequest
from batchrun.events import RowInFlight
from batchrun.review.live import live_status, rows_text

NOTHING = {"in_flight": [], "waiting": None, "rate": None, "seconds_left": None, "stopping": False}
HOLDS = """
def task(row):
    ran(row["id"])
    if row["id"] != "0":
        hold()
    return 1
"""


def folder_of(project):
    return JobFolder(project.folder / "batches" / "job")


def live(project):
    folder = folder_of(project)
    return live_status(folder, (folder.path / "latest").resolve().name)


def steps(project):
    return [(row["key"], row["step"], row["waiting"]) for row in live(project)["in_flight"]]


def test_rows_in_flight_are_named_with_their_step_until_the_run_is_killed(project):
    project.input(rows(4))
    project.code("""
        def first(row):
            if row["id"] == "2":
                raise batchrun.TransientError("later")
            return 1

        def second(row):
            if row["id"] == "3":
                return None
            return task(row)
    """)
    project.write("tasks.py", (project.folder / "tasks.py").read_text() + HOLDS)
    backup = {"name": "backup", "python": "tasks.py:task"}
    first, second = ({"name": name, "python": f"tasks.py:{name}"} for name in ("first", "second"))
    project.job({"steps": [first, second | {"fallback": [backup]}]}, retry={"wait": "1m"})
    process = project.start()
    expected = [("1", "second", False), ("2", "first", True), ("3", "second/backup", False)]
    wait_until(lambda: steps(project) == expected)
    ages = [row["seconds"] for row in project.json("status")["in_flight"]]
    assert len(ages) == 3 and ages == sorted(ages, reverse=True) and ages[-1] > 0
    assert "In flight 1 (second, " in project.cli("status").stdout
    assert project.cli("show", "2").stdout.startswith("2: in flight (row 3, first, waiting, ")
    process.kill()
    process.wait()
    assert project.json("status").items() >= NOTHING.items()
    assert project.cli("show", "1").stdout.startswith("1: pending")
    with folder_of(project).locked():  # as by the next run, while it reads its input
        assert live(project) == NOTHING


def test_a_blocked_loop_is_named_and_stop_ends_it_after_the_grace(project):
    project.input(rows(2))
    project.code('async def task(row):\n    while row["id"] == "1": time.sleep(0.1)\n    return 1')
    project.job(stop={"grace": "100ms"}, limits={"concurrency": 1})
    process = project.start()
    wait_until(lambda: "blocks the event loop" in (live(project)["waiting"] or ""))
    status = live(project)
    assert "task (tasks.py, line" in status["waiting"] and status["seconds_left"] is None
    assert steps(project) == [("1", "task", False)]
    assert project.json("stop") == {"job": "job", "stopped": True}
    assert not folder_of(project).is_locked()
    assert process.wait() == 143 and "calls in flight get 100ms" in process.stderr.read()
    assert nonzero(json.load(process.stdout)["counts"]) == {"succeeded": 1, "pending": 1}
    assert project.cli("stop", "job.yaml").stdout == "job: no run is under way.\n"
    assert "no batch or job 'jbo'" in project.cli("stop", "jbo", code=2).stderr


@pytest.mark.parametrize(("now", "succeeded"), [(False, 2), (True, 1)])
def test_stop_reaches_a_run_on_a_thread_and_asking_twice_loses_no_call(project, now, succeeded):
    project.input(rows(4))
    project.code(HOLDS)
    project.job(limits={"concurrency": 1})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(batchrun.run, "job.yaml")
        wait_until(lambda: "1" in project.ran())
        for _ in range(2):
            assert batchrun.stop(wait=False)
            wait_until(lambda: not StopRequest(folder_of(project)).is_waiting)
        wait_until(lambda: live(project)["stopping"])
        assert live(project)["seconds_left"] is None
        if now:
            assert batchrun.stop("job", now=True)
        project.write("go", "")
        interrupted = running.exception()
    assert interrupted.signal == signal.SIGTERM
    assert nonzero(interrupted.batch.counts) == {"succeeded": succeeded, "pending": 4 - succeeded}
    assert not batchrun.stop(interrupted.batch)


def test_a_request_that_is_not_answered_is_reported_and_spares_the_next_run(project, monkeypatch):
    monkeypatch.setattr("batchrun.stopping.ANSWER_TIME", 0)
    with pytest.raises(batchrun.UsageError, match="There is no job"):
        batchrun.stop()
    batch = batchrun.run(lambda row: 1, rows(3), name="job", limit=1)
    with (
        folder_of(project).locked(),
        pytest.raises(batchrun.JobLocked, match=r"\(pid \d+, .*has not answered"),
    ):
        batchrun.stop()
    assert batchrun.resume(batch).state == "complete"


def test_stop_while_a_program_reads_its_input_starts_no_row(project):
    def arriving():
        yield from rows(3)
        assert batchrun.stop("job", wait=False)

    project.code(HOLDS)
    with pytest.raises(batchrun.Interrupted) as raised:
        batchrun.run({"task": {"python": "tasks.py:task"}}, arriving(), name="job")
    assert nonzero(raised.value.batch.counts) == {"pending": 3} and not project.ran()


def test_the_log_names_a_row_that_hangs_and_gives_no_time_left(project, monkeypatch):
    monkeypatch.setattr("batchrun.review.progress.FIRST_LINE_AFTER", 0.1)
    monkeypatch.setattr("batchrun.review.progress.NAMED_AFTER", 0)
    monkeypatch.setattr("batchrun.review.progress.LONGEST_SILENCE", 0.1)
    monkeypatch.setattr("batchrun.policy.time_left.SLOW_SECONDS", 0.1)
    monkeypatch.setattr("sys.stderr", log := io.StringIO())
    said = r"time left unknown; waiting: 1 slow row; 1 in flight: a\x1b[2J\nb (task, "

    def task(row):
        if row["id"] != "0":
            wait_until(lambda: said in log.getvalue())
        return 1

    batch = batchrun.run(task, [{"id": "0"}, {"id": "a\x1b[2J\nb"}], key="id", progress=True)
    assert nonzero(batch.counts) == {"succeeded": 2}


@pytest.mark.parametrize(
    ("rule", "count", "wait"), [({"then": "pause"}, 3, "usage limit"), ({"attempts": 2}, 2, "to retry")]
)
def test_a_pause_or_a_wait_of_all_the_last_rows_has_no_time_left(project, rule, count, wait):
    project.input(rows(count))
    project.code('def task(row):\n    return 1 / (1 - int(row["id"]))')
    rule = {"when": "ZeroDivisionError", "wait": "1m", **rule}
    project.job(errors=[rule], limits={"concurrency": 1})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(batchrun.run, "job.yaml")
        wait_until(lambda: wait in (live(project)["waiting"] or ""))
        status = live(project)
        batchrun.stop()
    assert status["seconds_left"] is None and isinstance(running.exception(), batchrun.Interrupted)


def test_long_keys_keep_their_ends_their_step_and_their_age_within_the_line():
    long = [RowInFlight(f"https://{'x' * 5000}/{n}.pdf", "task", 125, n, False) for n in range(9)]
    line = rows_text(long, 80)
    assert len(line) <= 80 and line.startswith("9 in flight: https://")
    assert line.endswith("x/0.pdf (task, 2m5s), ...")


def test_a_key_of_wide_or_turning_characters_leaves_the_age_readable():
    line = rows_text([RowInFlight("語" * 50 + "\u202e", "task", 5, 1, False)], 80)
    assert len(line) + line.count("語") <= 80 and line.endswith(r"語\u202e (task, 5s)")
