"""Outages among few rows, unlucky failure rates, useless answers, a suspend, and state that disappears."""

import asyncio
import json
import random
import re
import shutil
import signal
import threading
import time

import pytest
from model_server import error
from project import QUICK, nonzero, read_json_lines, rows, wait_until

import batchrun
from batchrun.policy.stop import FailureRate

pytestmark = pytest.mark.usefixtures("project")
# The defaults, some fifty times as fast.
BRISK = {"retry": {"wait": 0.02}, "breaker": {"cooldown": 0.02, "give_up": 20}}


def run(server, records, **settings):
    return batchrun.run({"name": "job", "task": server.task()}, records, key="id", **BRISK | settings)


@pytest.mark.parametrize(
    ("count", "healthy_calls", "status"),
    [(1, 0, 503), (5, 0, 503), (5, 0, 500), (60, 57, 500), (60, 59, 502)],
)
def test_an_outage_among_few_rows_fails_none(server, count, healthy_calls, status):
    # It lasts until the rows that it meets have used twice their attempts.
    down = range(healthy_calls, healthy_calls + 6 * (count - healthy_calls))
    server.reply = lambda call: error(status) if len(server.calls) - 1 in down else "ok"
    batch = run(server, rows(count), concurrency=1 if healthy_calls else 5)
    assert (batch.state, batch.counts["failed"]) == ("complete", 0)


@pytest.mark.parametrize("poison", [{"row 0"}, {"row 4"}, {"row 3", "row 4"}])
def test_rows_that_always_get_a_500_still_fail_alone(server, poison):
    server.reply = lambda call: error(500) if call.prompt in poison else "ok"
    batch = run(server, rows(5), concurrency=1, breaker={"cooldown": 0.02, "give_up": 0.3})
    assert (batch.state, batch.counts["failed"]) == ("complete", len(poison))
    if len(poison) == 1:
        assert len(server.calls) == 4 + 3


@pytest.mark.parametrize(("count", "status"), [(5, 503), (30, 503), (30, 500)])
def test_an_outage_that_spans_runs_leaves_nothing_stuck(server, count, status):
    server.reply = lambda call: error(status)
    settings = {"breaker": {"cooldown": 0.005, "give_up": 0.3}, "retry": {"wait": 0.001}}
    for _ in range(2):
        batch = run(server, rows(count), **settings)
        assert (batch.stop_reason, nonzero(batch.counts)) == ("outage", {"pending": count})
    # However long it goes on, and even once its rows have been given up on.
    assert "failure_rate" not in {run(server, rows(count), **settings).stop_reason for _ in range(3)}
    server.reply = lambda call: "ok"
    batch = run(server, rows(count), **settings)
    assert (batch.state, batch.counts["failed"]) == ("complete", 0)


def test_an_answer_to_a_call_that_was_under_way_does_not_show_that_an_outage_is_over(server):
    refusals, all_sent = [], asyncio.Barrier(4)

    async def reply(call):
        if call.prompt != "row 0" and call.repeat == 1:
            await all_sent.wait()
        if call.prompt in ("row 0", "row 4") or len(refusals) > 18:
            return "ok"
        refusals.append(call)
        return error(503)

    server.reply = reply
    batch = run(server, rows(5), concurrency=5)
    assert (batch.state, batch.counts["failed"]) == ("complete", 0)


def test_many_rows_that_always_get_a_500_hold_the_job_up_for_few_runs(server):
    server.reply = lambda call: error(500) if int(call.prompt.split()[1]) >= 10 else "ok"
    settings = {"breaker": {"cooldown": 0.005, "give_up": 1}, "retry": {"wait": 0.001}, "concurrency": 8}
    # Two runs to try every row, and three that stop over them.
    batches = [run(server, rows(40), **settings) for _ in range(5)]
    assert nonzero(batches[-1].counts) == {"succeeded": 10, "failed": 30}


def stops(rate, items, seed, minimum=None):
    judge, chance = FailureRate(0.5, 200, minimum), random.Random(seed)
    for _ in range(items):
        number = judge.start()
        if chance.random() < rate:
            judge.fail(number)
        if judge.passed:
            return number
    return None


def test_by_default_only_what_chance_cannot_explain_stops_a_run():
    assert not any(stops(rate, 1500, seed) for rate in (0.3, 0.4) for seed in range(30))
    assert all(stops(0.6, 400, seed) for seed in range(30))
    assert stops(1, 400, 0) == 20
    assert any(stops(0.4, 100, seed, minimum=20) for seed in range(30))


def test_a_stop_agrees_with_its_summary_and_says_how_to_get_past_the_bad_rows(project):
    project.input(rows(500))
    project.code("def task(row):\n    return 1 / (int(row['id']) >= 300)")
    project.job()
    done = project.cli("run", "--json", code=3)
    summary = json.loads(done.stdout)
    assert summary["stop_message"].startswith(f"{summary['counts']['failed']} of ")
    command = re.search(r"batchrun (.*?) +# go on past", done.stderr)[1]
    assert nonzero(project.json(*command.split(), code=1)["counts"]) == {"failed": 300, "succeeded": 200}


def guess(row):
    return "guess"


def test_a_model_that_gives_only_blanks_is_passed_over_and_asked_again_in_the_next_batch(server):
    server.reply = lambda call: ""
    settings = {
        "fallback": [{"python": guess}],
        "concurrency": 4,
        "retry": QUICK,
        "breaker": {"cooldown": 60},
    }
    assert run(server, rows(300), **settings).summary["fallbacks"] == 300
    assert len(server.calls) < 3 * 60
    server.reply = lambda call: "ok"
    assert run(server, rows(301), **settings).summary["fallbacks"] < 60


def test_a_stretch_of_blanks_costs_few_good_rows_their_answer(server):
    server.reply = lambda call: "" if 50 <= int(call.prompt[4:]) < 90 else "ok"
    batch = run(server, rows(400), fallback=[{"python": guess}], concurrency=2)
    assert 40 <= batch.summary["fallbacks"] <= 50


def test_a_blank_row_is_skipped_even_while_its_model_is_down(server):
    server.stop()
    records = [*rows(3), {"id": "blank", "text": " "}]
    batch = run(server, records, fallback=[{"python": guess}], concurrency=1, breaker={"cooldown": 60})
    assert nonzero(batch.counts) == {"retried": 3, "skipped": 1}


def test_a_functions_guess_from_an_outage_is_replaced_in_the_next_batch_and_no_other_is(server):
    server.reply = lambda call: error(503) if call.prompt == "row 0" else ""
    run(server, rows(2), fallback=[{"python": guess}])
    server.reply = lambda call: "ok"
    batch = run(server, rows(3), fallback=[{"python": guess}])
    assert [line["output"] for line in read_json_lines(batch.files["results"])] == ["ok", "guess", "ok"]


@pytest.mark.parametrize("limit", [{"timeout": 2}, {"stream": True, "idle_timeout": 2}])
def test_answers_that_arrive_during_a_suspend_are_kept(project, server, limit):
    suspended = threading.Event()

    async def reply(call):
        if call.prompt != "row 0":
            await asyncio.to_thread(suspended.wait, 60)
        return "ok"

    server.reply = reply
    project.input(rows(3))
    project.job(server.task(**limit), limits={"concurrency": 3})
    process = project.start()
    wait_until(lambda: len(server.calls) == 3)
    process.send_signal(signal.SIGSTOP)
    suspended.set()
    time.sleep(2.2)  # the suspend itself, which no other process's clock can be told of
    process.send_signal(signal.SIGCONT)
    summary = json.loads(process.communicate()[0])
    assert (nonzero(summary["counts"]), len(server.calls)) == ({"succeeded": 3}, 3)


@pytest.mark.parametrize("deleted", ["batches", "batches/job/checkpoint.db"])
def test_state_that_is_deleted_during_a_run_stops_it_and_is_put_back(project, deleted):
    project.input(rows(5))
    project.code("def task(row):\n    ran(row['id'])\n    if row['id'] == '2':\n        hold()\n    return 1")
    project.job(limits={"concurrency": 1})
    process = project.start()
    wait_until(lambda: "2" in project.ran())
    path = project.folder / deleted
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    project.write("go", "")
    summary = json.loads(process.communicate()[0])
    assert (process.returncode, summary["stop_reason"]) == (3, "write_failed")
    assert "deleted" in summary["stop_message"]
    assert (project.run()["counts"]["succeeded"], project.ran().total()) == (5, 5)


def test_a_row_whose_thread_hangs_in_an_outage_does_not_probe_beside_it():
    lock, running, overlaps, back = threading.Lock(), set(), [], threading.Event()

    def task(row):
        with lock:
            overlaps.append(row["id"] in running)
            running.add(row["id"])
        if len(overlaps) > 20:
            back.set()
        back.wait(1)
        running.discard(row["id"])
        return "ok"

    job = {"name": "job", "task": {"python": task, "timeout": 0.1}}
    batch = batchrun.run(job, rows(20), key="id", concurrency=40, keep=True, **BRISK)
    assert batch.counts["failed"] == 0 and not any(overlaps)
