"""Statuses, retries, rules, false successes and the failure-rate stop."""

import asyncio
import re
import time
from collections import Counter

import pytest
from project import QUICK, nonzero, read_csv, read_json_lines, rows

import batchrun

pytestmark = pytest.mark.usefixtures("project")


def outcome(function, **settings):
    return read_json_lines(batchrun.run(function, rows(1), **{"retry": QUICK, **settings}).files["results"])[
        0
    ]


def test_each_status_and_every_failed_attempt_is_kept(project):
    project.input(rows(6))
    project.code("""
    def task(row, ctx):
        ran(row["id"])
        print("chatter")
        if row["id"] == "1" and ctx.attempt < 3 or row["id"] == "2":
            raise batchrun.TransientError(f"blip {ctx.attempt}")
        if row["id"] == "3":
            raise batchrun.Skip("not ours")
        return {"length": 1 // (row["id"] != "4")}
    """)
    project.job(input={"skip_if": "id == '5'"}, retry=QUICK)
    summary = project.run("--log", "events.jsonl", code=1)

    assert [
        (row["_status"], row["_attempts"], row["_error"]) for row in read_csv(summary["files"]["results"])
    ] == [
        ("succeeded", "1", ""),
        ("retried", "3", ""),
        ("failed", "3", "Transient: blip 3"),
        ("skipped", "1", "Skip: not ours"),
        ("failed", "1", "ZeroDivisionError: division by zero"),
        ("skipped", "0", "Skip: skip_if: id == '5'"),
    ]
    assert project.ran() == {"0": 1, "1": 3, "2": 3, "3": 1, "4": 1}
    assert [(row["_key"], row["_retryable"]) for row in read_csv(summary["files"]["failures"])] == [
        ("2", "true"),
        ("4", "false"),
    ]
    story = project.cli("show", "2").stdout
    assert all(text in story for text in ("blip 1", "blip 2", "blip 3", "tasks.py", "Traceback"))
    events = [event for event in read_json_lines("events.jsonl") if event["key"] == "1"]
    assert [(e["kind"], e["attempt"], e["error_type"], e["rule"]) for e in events] == [
        ("retry", n, "Transient", "default") for n in (1, 2)
    ]
    assert project.json("status")["events"]["retry"] == {"Transient": 4}


def test_retry_uses_the_job_as_it_is_now_and_can_pick(project):
    project.input(rows(4))
    project.code("def task(row):\n    return [1, {}, None][int(row['id'])]")
    project.job()
    project.run("-o", "out.jsonl", code=1)
    project.code("def task(row):\n    ran(row['id'])\n    return 'fixed'")

    assert "IndexError" in project.cli("retry", "--error", "IndexErorr", code=2).stderr
    project.cli("retry", "--error", "IndexError", code=1)
    project.cli("retry", "job.yaml", "--key", "1", code=1)
    assert project.ran() == {"3": 1, "1": 1}
    summary = project.json("retry")
    assert read_csv(summary["files"]["failures"]) == []
    assert [(line["status"], line["output"]) for line in read_json_lines("out.jsonl")] == [
        ("succeeded", 1),
        *[("retried", "fixed")] * 3,
    ]
    assert project.run()["state"] == "complete"


@pytest.mark.parametrize(
    ("value", "error"),
    [
        *[(value, "Empty") for value in (None, "", " \n", {})],
        *[(value, None) for value in (0, False, [], "0")],
        *[(value, "Invalid") for value in (float("nan"), {1, 2}, b"x", "\ud800", object())],
    ],
    ids=lambda value: type(value).__name__,
)
def test_only_a_real_output_is_a_success(value, error):
    result = outcome(lambda row: value)
    assert (result["error"] or {}).get("type") == error
    assert result["attempts"] == 1
    assert result["output"] == (None if error else value)


def test_a_function_annotated_none_may_return_nothing():
    def task(row) -> None:
        pass

    assert outcome(task)["status"] == "succeeded"


def test_empty_is_the_jobs_to_define():
    assert outcome(lambda row: "N/A", task={"empty": ["N/A"]})["error"]["type"] == "Empty"


def test_the_schema_and_the_check_reject():
    def check(output, row):
        assert output["n"] < 5, f"{row['text']} is too large"

    values = {"0": {"n": 1}, "1": {"n": "1"}, "2": {"n": 7}}
    batch = batchrun.run(
        lambda row: values[row["id"]], rows(3), task={"output": {"n": "integer"}, "check": check}
    )
    errors = [line["error"] and line["error"]["message"] for line in read_json_lines(batch.files["results"])]
    assert errors[:2] == [None, "output.n: '1' is not of type 'integer'"]
    assert errors[2].startswith("check: row 2 is too large")


@pytest.mark.parametrize(
    "error", [SystemExit(3), KeyboardInterrupt(), asyncio.CancelledError(), StopIteration()]
)
def test_any_exception_costs_only_its_row(error):
    def plain(row):
        raise error

    async def coroutine(row):
        raise error

    assert outcome(plain)["status"] == outcome(coroutine)["status"] == "failed"


def test_a_timeout_is_for_one_attempt_and_starts_with_it():
    async def task(row, ctx):
        await asyncio.sleep(60 if (row["id"], ctx.attempt) == ("0", 1) else 0.1)
        return "ok"

    batch = batchrun.run(task, rows(10), concurrency=1, task={"timeout": 0.7}, retry=QUICK)
    assert nonzero(batch.counts) == {"succeeded": 9, "retried": 1}


def test_a_waiting_item_frees_its_slot_and_no_attempt_sees_anothers_changes():
    order = []

    def task(row, ctx):
        order.append(row.pop("id"))
        if len(order) == 1:
            raise batchrun.TransientError
        return "ok"

    batchrun.run(task, rows(3), concurrency=1, retry={"wait": 0.3})
    assert order == ["0", "1", "2", "0"]


def test_rules_apply_in_order():
    calls = Counter()
    errors = [KeyError("k"), ValueError("again"), ValueError("other"), TimeoutError(), OSError("disk")]

    def task(row):
        calls[row["id"]] += 1
        raise errors[int(row["id"])]

    rules = [
        {"when": "LookupError", "then": "skip"},
        {"when": lambda error: "again" in error.message, "attempts": 5},
        {"when": ["ValueError", "OSError"], "attempts": 2, "then": "fallback"},
    ]
    rules.insert(0, {"when": "Timeout", "attempts": 1, "then": "fail"})
    batch = batchrun.run(task, rows(5), retry=QUICK, errors=rules, fallback=[{"value": "spare"}])
    assert list(batch.to_pandas()["_status"]) == ["skipped", "failed", "retried", "failed", "retried"]
    assert calls == {"0": 1, "1": 5, "2": 2, "3": 1, "4": 2}


def test_a_fatal_row_stops_the_run_stays_pending_and_goes_last():
    calls = []

    def task(row):
        calls.append(row["id"])
        if row["id"] == "1":
            raise batchrun.FatalError("no database")
        return "ok"

    first = batchrun.run(task, rows(4), concurrency=1)
    assert (first.stop_reason, nonzero(first.counts)) == ("fatal", {"succeeded": 1, "pending": 3})
    assert nonzero(batchrun.run(task, rows(4), concurrency=1).counts) == {"succeeded": 3, "pending": 1}
    assert calls == ["0", "1", "2", "3", "1"]


@pytest.mark.parametrize("error", ["ValueError", "batchrun.TransientError"])
def test_a_task_that_always_fails_stops_early_and_stays_stopped(project, error):
    project.input(rows(5000))
    project.code(f"def task(row):\n    ran(row['id'])\n    raise {error}('no such table')")
    project.job(retry={"wait": 0.02})
    said = project.cli("run", code=3).stderr

    assert 20 <= len(tried := project.ran()) <= 20 + 4 * 8
    # Jitter decides which item's failure passes the limit, and so how many are judged.
    failed, judged = map(int, re.search(r"(\d+) of (\d+) items failed", said).groups())
    assert 20 <= judged <= len(tried)
    assert judged / 2 < failed <= judged
    assert all(text in said for text in ("50%", "no such table", "batchrun resume job"))
    summary = project.run(code=3)
    assert project.ran() == tried
    assert len(read_csv(summary["files"]["failures"])) == summary["counts"]["failed"] > 10
    project.cli("resume", code=3)
    assert project.ran().total() > tried.total()
    assert project.run("--max-failure-rate", 1, "--limit", 30, code=1)["state"] == "partial"


def test_quick_failures_among_slow_successes_do_not_stop_a_healthy_batch():
    async def task(row):
        if int(row["id"]) % 8 == 0:
            raise ValueError("bad")
        await asyncio.sleep(0.5)
        return "ok"

    batch = batchrun.run(task, rows(2000), concurrency=400, stop={"failure_rate": 0.25})
    assert (batch.state, nonzero(batch.counts)) == ("complete", {"succeeded": 1750, "failed": 250})


def test_skips_and_earlier_failures_do_not_count_towards_the_rate():
    def task(row):
        raise ValueError("bad") if int(row["id"]) % 4 == 0 else batchrun.Skip("no")

    first = batchrun.run(task, rows(1000))
    assert first.stop_reason == "failure_rate"
    assert batchrun.run(task, rows(1000), stop={"failure_rate": 1}).state == "complete"
    again = batchrun.retry(first)
    assert (again.state, again.counts["failed"], again.summary["new_failures"]) == ("complete", 250, 0)


def test_max_failures_and_max_runtime_stop_but_run_goes_on():
    def task(row):
        time.sleep(0.02)
        return 1 / (int(row["id"]) % 10)

    first = batchrun.run(task, rows(500), concurrency=1, stop={"max_failures": 2})
    assert (first.stop_reason, nonzero(first.counts)) == (
        "max_failures",
        {"succeeded": 9, "failed": 2, "pending": 489},
    )
    second = batchrun.run(task, rows(500), concurrency=1, limits={"max_runtime": 0.2})
    assert second.stop_reason == "max_runtime"
    assert 0 < second.counts["pending"] < 489
