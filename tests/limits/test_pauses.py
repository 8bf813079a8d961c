"""`then: pause` and `matches`: on a simulated clock, and then with real commands, models and signals."""

import asyncio
import json
import signal
import time

import pytest
from model_server import error
from project import nonzero, read_json_lines, rows, wait_until
from protocols import use
from simulated_loop import SimulatedLoop

import batchrun
from batchrun.errors import UsageError

PAUSE = {"matches": "USAGE limit", "then": "pause", "wait": 20}


@pytest.fixture
def simulated(project, monkeypatch):
    monkeypatch.setattr("batchrun.engine.driver.AwakeLoop", SimulatedLoop)


class Service:
    """`refuses(row, now)` says whether a call meets the limit."""

    def __init__(self, refuses=lambda row, now: False, message="Usage limit reached"):
        self.refuses, self.message, self.calls = refuses, message, []

    async def call(self, row, ctx):
        self.calls.append(now := asyncio.get_running_loop().time())
        if self.refuses(int(row["id"]), now):
            await asyncio.sleep(0.1)
            raise RuntimeError(self.message)
        await asyncio.sleep(1)
        return ctx.attempt

    def between(self, start, end):
        return [round(now) for now in self.calls if start < now < end]


def run(task, count, rule=PAUSE, **settings):
    job = {"name": "job", "task": task if isinstance(task, dict) else {"python": task.call}}
    return batchrun.run(job, rows(count), key="id", keep=True, errors=[rule], log="log", **settings)


def outputs(batch):
    batch.export("out.jsonl")
    return {row["output"] for row in read_json_lines("out.jsonl")}


def limited(start, end, **options):
    return Service(lambda row, now: start <= now < end, **options)


@pytest.mark.parametrize("count", [5, 60])
def test_a_limit_holds_the_job_and_one_row_probes_after_each_wait(simulated, count):
    service = limited(1, 70)
    settings = {"concurrency": 4, "breaker": {"give_up": 5}, "retry": {"attempts": 1, "deadline": 5}}
    batch = run(service, count, fallback=[{"value": 0}], **settings)
    assert nonzero(batch.counts) == {"succeeded": count}
    assert outputs(batch) == {1}
    assert service.between(2, 82) == [21, 41, 61, 82] and max(service.calls) < 98
    told = [event["action"][:12] for event in read_json_lines("log") if event["kind"] == "pause"]
    assert told == ["paused until"] * 4 + ["the limit ha"]


def test_the_reset_time_in_a_message_comes_before_the_wait(simulated):
    service = limited(0, 100, message="usage limit; try again in 2 minutes 5 seconds")
    assert nonzero(run(service, 5).counts) == {"succeeded": 5}
    assert service.between(1, 126) == [125]


def test_a_steps_limit_holds_the_other_steps_and_no_timeout_counts_the_wait(simulated):
    first, second = Service(), limited(2.5, 30)
    steps = [{"name": "first", "python": first.call}, {"name": "second", "python": second.call}]
    batch = run({"steps": steps, "timeout": 10}, 30, concurrency=4)
    assert nonzero(batch.counts) == {"succeeded": 30} and len(first.calls) == 30
    assert first.between(4, 44) == [23] and second.between(4, 44) == [23, 43]


def test_a_fallbacks_limit_pauses_too(simulated):
    main, spare = Service(lambda row, now: row == 0, "no luck"), limited(0, 10)
    errors = [PAUSE, {"when": "RuntimeError", "matches": "luck$", "then": "fallback"}]
    job = {"name": "job", "task": {"python": main.call}, "fallback": [{"python": spare.call}]}
    batch = batchrun.run(job, rows(20), keep=True, errors=errors)
    assert nonzero(batch.counts) == {"succeeded": 19, "retried": 1} and main.between(0.5, 20) == []


def test_a_small_allowance_fails_no_row(simulated):
    served = []

    def refuses(row, now):
        if served.count(window := now // 20) == 3:
            return True
        served.append(window)
        return False

    assert nonzero(run(Service(refuses), 30).counts) == {"succeeded": 30}


@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_row_whose_own_error_matches_holds_the_job_once_and_fails(simulated, concurrency):
    service = Service(lambda row, now: row == 2)
    batch = run(service, 40, concurrency=concurrency)
    assert nonzero(batch.counts) == {"succeeded": 39, "failed": 1}
    assert max(service.calls) < 20 + 40 / concurrency + 10


def test_max_runtime_ends_a_pause_and_the_next_run_goes_on(simulated):
    service = limited(1, 1000)
    batch = run(service, 20, {"when": "RuntimeError", "then": "pause"}, limits={"max_runtime": 60})
    assert nonzero(batch.counts) == {"succeeded": 8, "pending": 12} and service.between(2, 99) == []
    assert batch.summary["stop_reason"] == "max_runtime"
    assert "It was waiting: usage limit, until" in batch.summary["stop_message"]
    service.refuses = lambda row, now: False
    assert nonzero(run(service, 20).counts) == {"succeeded": 20}


def test_a_pause_ends_by_the_wall_clock_after_the_machine_has_slept(simulated, monkeypatch):
    def refuses(row, now):
        asyncio.get_running_loop().call_later(5, monkeypatch.setattr, time, "time", lambda: woken)
        return now < 1

    service, woken = Service(refuses), time.time() + 3600
    run(service, 1, PAUSE | {"wait": "30m"})
    assert service.between(1, 9999) == [5]


def test_a_models_quota_and_a_tools_limit_are_waited_out(project, server):
    refusals = {"model": 2, "tool": 2}

    def look_up(order: str):
        if (left := refusals["tool"]) > 0:
            refusals["tool"] = left - 1
            raise RuntimeError("usage limit reached")
        return "found"

    def reply(call):
        if refusals["model"]:
            refusals["model"] -= 1
            return error(429, "No credit.", {"Retry-After": "0.1"}, code="insufficient_quota")
        return call.results[0] if call.results else use("look_up", order="1")

    server.reply = reply
    task = server.task(tools=[{"python": look_up, "idempotent": False}])
    errors = [{"when": "Quota", "then": "pause"}, PAUSE | {"wait": 0.05}]
    batch = batchrun.run({"name": "job", "task": task}, rows(5), key="id", keep=True, errors=errors)
    assert nonzero(batch.counts) == {"succeeded": 5} and len(server.calls) == 12
    assert outputs(batch) == {"found"}


def test_a_stored_reply_is_not_paid_for_again_when_its_check_meets_a_limit(project, server):
    batchrun.run({"name": "job", "task": server.task()}, rows(2))
    refusals = [RuntimeError("usage limit reached")] * 3

    def check(output):
        if refusals:
            raise refusals.pop()
        return True

    job = {"name": "job", "task": server.task(check=check), "errors": [PAUSE | {"wait": 0.05}]}
    assert nonzero(batchrun.run(job, rows(2), redo=True).counts) == {"succeeded": 2}
    assert len(server.calls) == 2 and not refusals


def test_a_command_says_why_it_waits_and_a_signal_leaves_its_rows_pending(project):
    script = '[ -e lifted ] || { echo "Usage limit reached|$(cat reset)"; exit 1; }; echo $BATCHRUN_ATTEMPT'
    script = f"echo a warning >&2; {script}"
    project.write("reset", str(reset := int(time.time()) + 7200))
    project.input(rows(5))
    project.job({"command": ["sh", "-c", script]}, errors=[{"when": "CommandFailed", **PAUSE}])
    policy = project.run("--dry-run")["policy"]
    assert policy[0]["when"] == "CommandFailed matching 'USAGE limit'"
    assert policy[0]["action"].startswith("pause the job") and policy[0]["action"].endswith("every 20s")
    assert any("CommandFailed" in rule["when"] for rule in policy if rule["action"] == "fail")

    tried = project.cli("try", "job.yaml", code=3)
    assert "A run would pause here for" in tried.stdout + tried.stderr

    process = project.start("run", "job.yaml", "--log", "log")
    log = project.folder / "log"
    wait_until(lambda: log.exists() and "paused until" in log.read_text())
    process.send_signal(signal.SIGTERM)
    summary, said = process.communicate(timeout=60)
    assert process.returncode == 143 and nonzero(json.loads(summary)["counts"]) == {"pending": 5}
    assert time.strftime("%H:%M", time.localtime(reset)) in said.partition("task: paused until")[2]
    assert "CommandFailed: exit 1: a warning" in said

    project.write("lifted", "")
    batch = batchrun.run("job.yaml")
    assert nonzero(batch.counts) == {"succeeded": 5} and outputs(batch) == {"1"}


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (
            PAUSE | {"matches": "limit (reached"},
            r"errors.0.matches is 'limit \(reached', which is no regular",
        ),
        (PAUSE | {"matches": ""}, "errors.0.matches is ''"),
        (PAUSE | {"attempts": 3}, "errors.0.attempts cannot go with `then: pause`"),
        ({"when": "InDoubt", "then": "pause"}, "InDoubt takes only"),
    ],
)
def test_a_bad_rule_is_refused(project, rule, message):
    with pytest.raises(UsageError, match=message):
        run(Service(), 1, rule)
