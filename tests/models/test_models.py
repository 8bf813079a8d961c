"""Prompt tasks, against a loopback server that misbehaves."""

import asyncio
import json
import threading
import time
from pathlib import Path

import pytest
from aiohttp import web
from model_server import completion, error
from project import QUICK, nonzero, read_json_lines, rows, wait_until
from simulation import Bucket

import batchrun

pytestmark = pytest.mark.usefixtures("project")
KEY = "very-secret-0123456789"


def run(server, count=1, task=None, **settings):
    return batchrun.run({"task": server.task(**task or {})}, rows(count), **{"retry": QUICK, **settings})


def results(batch):
    return read_json_lines(batch.files["results"])


def test_only_what_the_user_set_is_sent_and_a_presets_key_stays_home(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    task = server.task(model="openai/some/model", system="Be brief.", params={"temperature": 0})
    batch = batchrun.run({"task": task}, [{"text": "{{ 7*7 }}"}])
    (call,) = server.calls
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "{{ 7*7 }}"}]
    assert call.body == {"model": "some/model", "temperature": 0, "messages": messages}
    assert (call.path, call.headers.get("Authorization")) == ("/v1/chat/completions", None)
    assert batch.summary["tokens"] == {"input": 10, "output": 2, "cached": 0}


def test_the_one_line_form_names_the_job_after_its_input(project, server):
    project.input(rows(2), "tickets.csv")
    summary = project.json(
        "run", "tickets.csv", "--prompt", "Q: {{ Text }}", "--model", "m", "--base-url", server.url
    )
    assert (summary["job"], set(server.prompts)) == ("tickets", {"Q: row 0", "Q: row 1"})


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (lambda: error(401, f"Incorrect API key provided: {KEY}", code="invalid_api_key"), "Auth"),
        (lambda: error(429, "You exceeded your current quota", type="insufficient_quota"), "Quota"),
        (lambda: error(404, "The model does not exist", code="model_not_found"), "ModelNotFound"),
    ],
)
def test_a_dead_account_costs_one_request_and_shows_no_key(project, server, monkeypatch, reply, kind):
    monkeypatch.setenv("MY_ACCESS", KEY)
    server.reply = lambda call: reply()
    project.input(rows(2000))
    project.job(server.task(api_key_env="MY_ACCESS"), limits={"concurrency": 256})
    done = project.cli("run", "--json", "--log", "events.jsonl", code=3)

    assert [call.headers["Authorization"] for call in server.calls] == [f"Bearer {KEY}"]
    assert nonzero(json.loads(done.stdout)["counts"]) == {"pending": 2000}
    assert kind in done.stderr and len(done.stderr.splitlines()) < 10
    assert KEY not in done.stdout + done.stderr + project.cli("show", "0").stdout
    assert not [path for path in Path().rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
    server.reply = lambda call: "fine"
    assert project.run("--limit", 3)["counts"]["succeeded"] == 3


def test_a_missing_key_is_found_before_any_call(server):
    with pytest.raises(batchrun.UsageError, match="MY_KEY is not set"):
        run(server, task={"api_key_env": "MY_KEY"})
    assert not server.calls


@pytest.mark.parametrize(
    ("reply", "kind", "calls"),
    [
        (lambda: "", "Empty", 3),
        (lambda: " \n", "Empty", 3),
        (lambda: "<think>hmm</think>", "Empty", 3),
        (lambda: completion(None), "Empty", 3),
        (lambda: completion("half an ans", "length"), "Truncated", 1),
        (lambda: completion("so far", "content_filter"), "Refused", 1),
        (lambda: completion(None, refusal="I cannot"), "Refused", 1),
        (lambda: completion("so far", "insufficient_system_resource"), "Server", 3),
        (lambda: {"error": {"code": 502, "message": "upstream"}}, "Server", 3),
        (lambda: {"choices": []}, "Server", 3),
        (lambda: web.Response(text="<html><title>Gateway</title></html>"), "Server", 3),
        (lambda: error(400, "maximum context length is 8192 tokens"), "TooLong", 1),
        (lambda: error(429, "Request too large for m", code="rate_limit_exceeded"), "TooLong", 1),
        (lambda: error(400, "odd"), "BadRequest", 1),
    ],
)
def test_a_false_success_is_a_failure(server, reply, kind, calls):
    server.reply = lambda call: reply()
    (result,) = results(run(server))
    assert (result["status"], result["error"]["type"], len(server.calls)) == ("failed", kind, calls)


def test_a_model_is_asked_again_and_told_why(server):
    server.reply = lambda call: ['{"team": "nobody"}', 'Sure:\n```json\n{"team": "no"}\n```'][call.repeat - 1]
    (result,) = results(run(server, task={"output": {"team": ["yes", "no"]}}))
    assert (result["status"], result["output"]) == ("retried", {"team": "no"})
    first, second = (call.body for call in server.calls)
    assert first["response_format"]["json_schema"]["strict"] is True
    assert second["messages"][-2] == {"role": "assistant", "content": '{"team": "nobody"}'}
    assert "'nobody' is not one of" in second["messages"][-1]["content"]


def test_each_provider_gets_its_own_spelling(server):
    server.reply = lambda call: '{"n": 1}'
    run(
        server,
        task={"model": "deepseek/m", "output": {"n": "integer"}, "params": {"max_completion_tokens": 9}},
    )
    body = server.calls[0].body
    assert (body["response_format"], body["max_tokens"]) == ({"type": "json_object"}, 9)
    assert '"n"' in body["messages"][0]["content"]


def test_a_redirect_is_not_followed(server, backup):
    server.reply = lambda call: web.Response(
        status=307, headers={"Location": f"{backup.url}/chat/completions"}
    )
    assert run(server).stop_reason == "fatal"
    assert not backup.calls


def test_retry_after_is_obeyed_and_a_rate_limit_uses_no_attempt(server):
    server.reply = lambda call: error(429, headers={"retry-after-ms": "100"}) if call.repeat < 3 else "ok"
    (result,) = results(run(server, retry={"attempts": 1, "wait": 0}))
    assert (result["status"], result["attempts"]) == ("succeeded", 1)
    assert server.calls[1].at - server.calls[0].at >= 0.1


def test_a_rate_limit_ends_at_the_deadline(server):
    server.reply = lambda call: error(429)
    assert results(run(server, retry={"deadline": 0.3, "wait": 0.05}))[0]["error"]["type"] == "RateLimit"


def test_an_untold_rate_limit_is_learnt(server):
    bucket, began = Bucket(100, 10), time.monotonic()
    server.reply = lambda call: error(429) if bucket.wait(call.at - began, 1) else "ok"
    assert nonzero(run(server, 400, retry={}).counts) == {"succeeded": 400}
    assert len(server.calls) < 480


def test_rpm_and_concurrency_are_never_exceeded(server):
    async def reply(call):
        await asyncio.sleep(0.1)
        return "ok"

    server.reply = reply
    run(server, 20, concurrency=3)
    assert server.peak == 3
    server.calls.clear()
    began = time.monotonic()
    run(server, 40, limits={"rpm": 1200})
    assert server.calls[-1].at - began >= 19 / 20 - 0.02


def test_poison_rows_fail_alone_and_are_no_outage(project, server):
    server.reply = lambda call: error(500) if call.prompt.endswith("7") else "ok"
    batch = run(server, 1000, concurrency=32)
    assert (batch.state, nonzero(batch.counts)) == ("complete", {"succeeded": 900, "failed": 100})
    assert len(server.calls) == 900 + 3 * 100
    assert "breaker" not in project.json("status")["events"]
    assert batchrun.retry(batch).state == "complete"


def test_a_stretch_of_poison_rows_does_not_stop_the_batch(server):
    server.reply = lambda call: error(500) if 100 <= int(call.prompt[4:]) < 150 else "ok"
    batch = run(server, 400, concurrency=8, breaker={"cooldown": 0.05})
    assert (batch.state, batch.counts["failed"]) == ("complete", 50)


@pytest.mark.parametrize("retry", [{}, {"attempts": 1}, {"wait": 0, "deadline": 0.2}])
def test_an_outage_fails_no_row_and_is_not_hammered(project, server, retry):
    refused = []

    async def reply(call):
        if len(server.calls) > 200 and (not refused or call.at < refused[0] + 1.5):
            refused.append(call.at)
            return error(503)
        await asyncio.sleep(0.01)
        return "ok"

    server.reply = reply
    batch = run(server, 600, concurrency=32, retry=retry, breaker={"cooldown": 0.2})
    assert (batch.state, batch.counts["failed"]) == ("complete", 0)
    assert len(refused) <= 100
    assert sum(project.json("status")["events"]["breaker"].values()) == 2


def test_a_server_that_restarts_costs_no_row(server):
    def restart():
        wait_until(lambda: len(server.calls) > 50)
        server.stop()
        time.sleep(0.5)
        server.start()

    async def reply(call):
        await asyncio.sleep(0.02)
        return "ok"

    server.reply = reply
    (thread := threading.Thread(target=restart)).start()
    batch = run(server, 300, concurrency=8, breaker={"cooldown": 0.1})
    thread.join()
    assert (batch.state, batch.counts["failed"]) == ("complete", 0)


def test_a_long_outage_stops_the_run_with_rows_pending(server):
    server.reply = lambda call: "ok" if len(server.calls) <= 10 else error(503)
    batch = run(server, 500, concurrency=4, breaker={"give_up": 0.5}, fallback=[{"value": "spare"}])
    assert (batch.stop_reason, nonzero(batch.counts)) == ("outage", {"succeeded": 10, "pending": 490})


def test_an_endpoint_that_refuses_every_connection_stops_the_run(server):
    server.stop()
    batch = run(server, 3)
    assert (batch.stop_reason, nonzero(batch.counts)) == ("outage", {"pending": 3})
    assert f"cannot connect to http://127.0.0.1:{server.port}" in batch.summary["stop_message"]


def test_a_function_that_calls_an_sdk_is_classified_like_a_prompt(project, server):
    server.reply = lambda call: error(401, code="invalid_api_key")
    project.input(rows(500))
    project.code(f"""
    import openai
    client = openai.OpenAI(base_url={server.url!r}, api_key="none", max_retries=0)
    def task(row):
        return client.chat.completions.create(model="m", messages=[{{"role": "user", "content": "hi"}}])
    """)
    project.job(limits={"concurrency": 8})
    assert nonzero(project.run(code=3)["counts"]) == {"pending": 500}
    assert len(server.calls) <= 8
