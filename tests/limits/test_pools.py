"""`task.endpoints`: on a simulated clock with simulated servers, and then over HTTP."""

import asyncio
import json
import math
import random
from collections import Counter

import pytest
from model_server import completion, error, first_prompt
from project import nonzero, read_json_lines, rows
from protocols import use
from simulated_loop import SimulatedLoop

import batchrun
from batchrun.errors import Failure, UsageError
from batchrun.models.transport import Response

NO_CREDIT = Response(429, {}, b'{"error": {"message": "No credit.", "code": "insufficient_quota"}}')
DEAD_KEY = Response(401, {}, b"bad key")
UNAVAILABLE = Response(503, {}, b"unavailable")
REFUSED = object()


class Server:
    """`trouble(row, now)` gives what it sends in place of an answer, if anything."""

    def __init__(self, seconds=1.0, slots=4, trouble=lambda row, now: None):
        self.seconds, self.slots, self.trouble = seconds, slots, trouble
        self.calls, self.answers, self.busy, self.peak = [], [], 0, 0
        self._slots, self._chance = asyncio.Semaphore(slots), random.Random(slots)

    async def post(self, body):
        clock, row = asyncio.get_running_loop().time, int(first_prompt(body))
        self.calls.append((row, clock()))
        self.busy += 1
        self.peak = max(self.peak, self.busy)
        try:
            await asyncio.sleep(0.01)
            if (trouble := self.trouble(row, clock())) is REFUSED:
                raise Failure("Connection", "connection refused", unsent=True)
            if trouble:
                return trouble
            async with self._slots:
                await asyncio.sleep(self.seconds * self._chance.uniform(0.5, 1.5))
            if self.trouble(row, clock()) is REFUSED:
                raise Failure("Connection", "connection reset", uncertain=True)
            self.answers.append(clock())
            return Response(200, {}, completion("ok"))
        finally:
            self.busy -= 1


def failing(how, start=0.0, end=math.inf, **options):
    return Server(trouble=lambda row, now: how if start <= now < end else None, **options)


@pytest.fixture
def run(project, monkeypatch):
    monkeypatch.setattr("batchrun.engine.driver.AwakeLoop", SimulatedLoop)

    def run(servers, count, in_steps=False, members=(), **settings):
        async def post(transport, body, *_):
            return await servers[transport.url.port - 1].post(body)

        monkeypatch.setattr("batchrun.models.transport.Transport.post", post)
        endpoints = [{"base_url": f"http://127.0.0.1:{port + 1}/v1"} for port in range(len(servers))]
        for endpoint, own in zip(endpoints, members, strict=False):
            endpoint.update(own)
        prompt = {"prompt": "{{ id }}"}
        task = {"model": "m", "endpoints": endpoints}
        task |= {"steps": [{"name": "only", **prompt}]} if in_steps else prompt
        return batchrun.run({"name": "job", "task": task}, rows(count), key="id", log="log", **settings)

    return run


def changes():
    return [event["action"] for event in read_json_lines("log") if event["kind"] == "pool"]


def test_four_unlike_endpoints_finish_near_their_joint_capacity(run):
    fast, slow, dying, spent = (
        Server(1, 16),
        Server(4, 4),
        failing(UNAVAILABLE, 30, slots=8),
        failing(NO_CREDIT),
    )
    batch = run([fast, slow, dying, spent], 2000)
    assert nonzero(batch.counts) == {"succeeded": 2000} and batch.summary["fallbacks"] == 0
    ideal = (2000 - 8 * 30) / (16 + 1)
    assert max(fast.answers + slow.answers) < 1.25 * ideal
    assert len(fast.answers) > 10 * len(slow.answers) > 500
    assert len(spent.calls) == 1 and sum(now > 30 for _, now in dying.calls) < 50
    assert changes() == [
        "endpoints.3 (127.0.0.1:4) has dropped out, 3 of 4 left",
        "endpoints.2 (127.0.0.1:3) has dropped out, 2 of 4 left",
    ]
    assert sum("is out of the pool" in note for note in batch.notes) == 2


def test_the_last_rows_do_not_queue_at_a_slow_member(run):
    fast, slow = Server(1, 8), Server(10, 1)
    run([fast, slow], 600, members=[{"concurrency": 8}, {"concurrency": 4}])
    assert len(slow.answers) > 3 and max(slow.answers) < max(fast.answers) + 15


def test_a_slow_member_gets_the_last_rows_after_all_if_the_fast_one_hangs(run):
    def hang(row, now):
        fast.seconds = 10_000 if now > 3 else 0.1

    fast, slow = Server(0.1, 8, hang), Server(2, 8)
    batch = run([fast, slow], 300, members=[{"concurrency": 8}] * 2, **{"task.timeout": 60})
    assert nonzero(batch.counts) == {"succeeded": 300}
    assert sum(now > 60 for now in slow.answers) <= 8


@pytest.mark.parametrize("count", [1, 5])
def test_a_small_batch_uses_no_attempt_on_members_that_are_out(run, count):
    broken = [failing(how) for how in (UNAVAILABLE, DEAD_KEY, REFUSED, Response(500, {}, b"oops"))]
    batch = run([*broken, Server(20, slots=1)], count, members=[{}] * 4 + [{"concurrency": 1}])
    assert nonzero(batch.counts) == {"succeeded": count}


def test_a_server_comes_back(run):
    steady, returning = Server(), failing(REFUSED, 10, 40)
    assert nonzero(run([steady, returning], 500, in_steps=True).counts) == {"succeeded": 500}
    assert sum(now > 40 for now in returning.answers) > 50
    assert changes()[1:] == ["endpoints.1 (127.0.0.1:2) is back"]


def test_a_server_that_hangs_costs_no_attempt(run):
    steady, hanging = Server(), Server(10_000)
    batch = run([hanging, steady], 300, **{"task.timeout": 30})
    assert nonzero(batch.counts) == {"succeeded": 300} and len(hanging.calls) < 20


def test_an_outage_of_all_is_waited_out(run):
    servers = [failing(UNAVAILABLE, 5, 60), failing(REFUSED, 8), failing(NO_CREDIT, 20)]
    assert nonzero(run(servers, 200).counts) == {"succeeded": 200}


@pytest.mark.parametrize(("last", "reason"), [(NO_CREDIT, "fatal"), (UNAVAILABLE, "outage")])
def test_the_run_stops_only_once_all_have_dropped_out(run, last, reason):
    servers = [failing(DEAD_KEY), failing(last, 20), failing(NO_CREDIT, 5)]
    batch = run(servers, 400, breaker={"give_up": 20})
    done = sum(len(server.answers) for server in servers)
    assert batch.summary["stop_reason"] == reason and max(servers[1].answers) > 19
    assert nonzero(batch.counts) == {"succeeded": done, "pending": 400 - done}


def test_a_fallback_is_for_when_all_have_dropped_out(run):
    servers = [failing(NO_CREDIT), failing(NO_CREDIT, 10)]
    rule = {"when": "Quota", "then": "fallback"}
    batch = run(servers, 100, errors=[rule], fallback=[{"python": later_guess}])
    assert nonzero(batch.counts) == {
        "succeeded": len(servers[1].answers),
        "retried": batch.summary["fallbacks"],
    }
    assert 30 < len(servers[1].answers) < 100


async def later_guess(row):
    return "guess"


@pytest.mark.parametrize("status", [500, 403])
def test_a_row_that_fails_everywhere_fails_alone_and_puts_no_member_out(run, status):
    def trouble(row, now):
        return Response(status, {}, b"not this one") if row == 50 else None

    servers = [Server(trouble=trouble) for _ in range(3)]
    batch = run(servers, 200, errors=[{"when": 403, "then": "fail"}])
    assert nonzero(batch.counts) == {"succeeded": 199, "failed": 1} and changes() == []
    assert sum(row == 50 for server in servers for row, _ in server.calls) <= (5 if status == 500 else 1)


def test_a_member_that_answers_only_blanks_fails_no_row(run):
    blank = failing(Response(200, {}, completion("")))
    assert run([blank, Server()], 200).counts["failed"] == 0


def test_a_usage_limit_puts_out_one_key_until_its_wait_is_over_and_pauses_the_job_with_the_last(run):
    first, second = failing(NO_CREDIT, 5, 100), failing(NO_CREDIT, 20, 100)
    rule = {"when": "Quota", "then": "pause", "wait": 30}
    batch = run([first, second, failing(DEAD_KEY, 25)], 600, errors=[rule], breaker={"give_up": 10})
    assert nonzero(batch.counts) == {"succeeded": 600}
    assert sum(6 < now < 20 for now in second.answers) > 40
    assert sum(30 < now < 100 for _, now in first.calls + second.calls) <= 6
    assert min(sum(now > 100 for now in server.answers) for server in (first, second)) > 20


def test_a_small_batch_waits_for_a_key_at_its_limit_while_the_other_member_is_down(run):
    servers = [failing(UNAVAILABLE), failing(NO_CREDIT, end=60)]
    batch = run(servers, 5, errors=[{"when": "Quota", "then": "pause", "wait": "3s"}])
    assert len(servers[1].answers) == 5 and not batch.counts["failed"]


def test_concurrency_is_for_the_pool_and_rpm_for_each_member(run):
    servers = [Server(10, 99) for _ in range(3)]
    run(servers, 6, concurrency=5, members=[{"concurrency": 1}])
    assert servers[0].peak == 1 and sum(now < 5 for server in servers for _, now in server.calls) == 5
    servers = [Server(0.1), Server(0.1)]
    run(servers, 90, limits={"rpm": 60}, members=[{"rpm": 120}], batch="again")
    assert [len(server.calls) for server in servers] == pytest.approx([60, 30], abs=2)
    assert max(servers[0].answers) == pytest.approx(30, abs=2)


def test_each_key_goes_to_its_own_server_and_is_never_shown(project, server, backup, monkeypatch):
    keys = {"ONE": "first-credential", "TWO": "second-credential", "OPENAI_API_KEY": "never-sent"}
    for name, value in keys.items():
        monkeypatch.setenv(name, value)
    server.reply = lambda call: (
        error(401, "first-credential is no good") if "Authorization" in call.headers else "ok"
    )
    endpoints = [
        {"base_url": server.url, "api_key_env": "ONE"},
        {"base_url": backup.url, "api_key_env": "TWO", "headers": {"x-team": "b"}},
        {"base_url": server.url},
    ]
    task = {"prompt": "{{ text }}", "model": "openai/m", "headers": {"X-Team": "a"}}
    project.input(rows(30))
    project.job(task | {"endpoints": endpoints})
    done = project.cli("run", "job.yaml", "--json", "--log", "log")
    assert nonzero(json.loads(done.stdout)["counts"]) == {"succeeded": 30}
    assert "ONE) has dropped out, 2 of 3 left. Auth: HTTP 401: [redacted] is no good" in done.stderr

    def senders(calls):
        headers = ({name.lower(): value for name, value in call.headers.items()} for call in calls)
        return {(each.get("authorization"), each["x-team"]) for each in headers}

    assert senders(server.calls) == {("Bearer first-credential", "a"), (None, "a")}
    assert senders(backup.calls) == {("Bearer second-credential", "b")}
    assert not any(
        b"-credential" in path.read_bytes() for path in project.folder.rglob("*.*") if path.is_file()
    )

    # Another pool is the same task, and makes the same requests.
    calls = len(server.calls) + len(backup.calls)
    project.input([row | {"note": "new"} for row in rows(31)])
    project.job(task | {"base_url": backup.url})
    assert batchrun.run("job.yaml").summary["replayed"] == 30
    assert len(server.calls) + len(backup.calls) == calls + 1


def look_up(order: str):
    return "found"


def test_turns_reviewers_and_fallbacks_inherit_the_pool_unless_they_have_an_address(project, server, backup):
    def reply(call):
        if call.body["model"] == "reviewer":
            return json.dumps({"pass": True, "problems": ""})
        if call.body["model"] != "last":
            return error(400, "context_length_exceeded")
        return "done" if call.results else use("look_up", order="1")

    server.reply = backup.reply = reply
    task = {
        "prompt": "{{ text }}",
        "model": "first",
        "endpoints": [{"base_url": server.url}, {"base_url": backup.url}],
        "tools": [{"python": look_up, "idempotent": True}],
    }
    fallbacks = [
        {"model": "alone", "base_url": backup.url},
        {"model": "last", "reflect": {"model": "reviewer"}},
    ]
    batch = batchrun.run({"task": task, "fallback": fallbacks}, rows(20), name="job")
    assert nonzero(batch.counts) == {"retried": 20}
    models = [Counter(call.body["model"] for call in each.calls) for each in (server, backup)]
    assert set(models[0]) == set(models[1]) - {"alone"} == {"first", "last", "reviewer"}
    assert all("tools" in call.body for call in server.calls + backup.calls if call.body["model"] == "last")


def test_each_member_gets_the_token_cap_under_the_name_that_it_takes(project, monkeypatch):
    caps = {}

    async def post(transport, body, *_):
        caps[transport.url.host] = body.keys() - {"model", "messages"}
        return Response(200, {}, completion("ok"))

    monkeypatch.setattr("batchrun.models.transport.Transport.post", post)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    endpoints = [{}, {"base_url": "http://127.0.0.1:1/v1"}]
    task = {"prompt": "{{ text }}", "model": "openai/m", "params": {"max_tokens": 9}, "endpoints": endpoints}
    batchrun.run({"task": task}, rows(4), name="job")
    assert caps == {"api.openai.com": {"max_completion_tokens"}, "127.0.0.1": {"max_tokens"}}


URL = {"base_url": "http://127.0.0.1:1/v1"}


@pytest.mark.parametrize(
    ("task", "fallback", "message"),
    [
        ({"endpoints": []}, None, "task.endpoints must be a list of servers or keys"),
        ({"endpoints": [{"url": "x"}]}, None, "Unknown key 'task.endpoints.0.url'"),
        ({"endpoints": [URL, URL]}, None, "task.endpoints.1 is the same as task.endpoints.0"),
        ({"endpoints": [URL, {"api_key_env": "HOME"}]}, None, "come with task.endpoints.1.base_url"),
        ({"endpoints": [URL | {"api_key_env": "UNSET_KEY"}]}, None, "UNSET_KEY is not set"),
        ({"endpoints": [URL], **URL}, None, "task.base_url cannot go with `endpoints`"),
        ({"endpoints": [URL], "headers": {"Api-Key": "${HOME}"}}, None, "task.headers.Api-Key cannot go"),
        ({"endpoints": [URL], "via": "batch"}, None, "via: batch submits to one account"),
        ({"endpoints": [URL]}, {"api_key_env": "HOME"}, "fallback.0.api_key_env cannot go with"),
        (URL, {"model": "openai/m", "endpoints": [{"api_key_env": "HOME"}]}, "Give each entry a base_url"),
    ],
)
def test_a_bad_pool_is_refused(project, task, fallback, message):
    job = {"task": {"prompt": "{{ text }}", "model": "m", **task}, "fallback": [fallback] if fallback else []}
    with pytest.raises(UsageError, match=message):
        batchrun.run(job, rows(1), name="job")
