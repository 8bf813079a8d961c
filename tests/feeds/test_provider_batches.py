"""`task.via: batch`."""

import asyncio
import io
import json
import sqlite3
import tempfile
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest
from batch_server import BatchServer
from groups import with_sdks
from model_server import error
from project import QUICK, nonzero, read_csv, rows

import batchrun
from batchrun.models.batch_apis import OpenAiBatches

pytestmark = pytest.mark.usefixtures("project")
both = pytest.mark.parametrize("protocol", ["chat", "messages"])
# A live reply then costs $0.00014.
PRICE = {"input": 10, "output": 20}


@pytest.fixture
def provider():
    with closing(BatchServer()) as made:
        yield made


def set_up(project, provider, protocol="chat", count=20, **settings):
    project.input(rows(count))
    project.job(provider.task(via="batch", protocol=protocol, price=PRICE), retry=QUICK, **settings)


def paid_once(provider, count=20):
    return provider.prompts + provider.submitted == {f"row {n}": 1 for n in range(count)}


@with_sdks
def test_the_sdks_batch_clients_accept_the_test_server(provider):
    import anthropic
    import openai

    options = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
    body = {"model": "m", "max_tokens": 5, "messages": [{"role": "user", "content": "hi"}]}
    client = openai.OpenAI(base_url=provider.url, **options)
    line = json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body})
    file = client.files.create(file=("in.jsonl", line.encode()), purpose="batch")
    made = client.batches.create(
        input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
    )
    result = client.files.content(client.batches.retrieve(made.id).output_file_id).json()
    assert result["response"]["body"]["choices"][0]["message"]["content"] == "re: hi"
    assert [batch.id for batch in client.batches.list()] == [made.id]
    assert client.files.delete(file.id).deleted

    provider.batches.clear()
    batches = anthropic.Anthropic(base_url=provider.url[:-3], **options).messages.batches
    made = batches.create(requests=[{"custom_id": "a", "params": body}])
    assert [line.result.message.content[0].text for line in batches.results(made.id)] == ["re: hi"]
    assert [batch.id for batch in batches.list()] == [made.id]
    assert batches.delete(made.id).id == made.id


@pytest.mark.parametrize("protocol", ["chat", "messages", "responses"])
def test_a_few_rows_go_live_and_the_rest_at_half_price(project, provider, protocol):
    set_up(project, provider, protocol)
    summary = project.run()
    assert [row["output"] for row in read_csv(summary["files"]["results"])] == [
        f"re: row {n}" for n in range(20)
    ]
    assert len(provider.calls) == 3 and paid_once(provider)
    assert summary["cost_usd"] == pytest.approx((3 + 17 / 2) * 0.00014)


@both
def test_replies_meet_the_same_checks_rules_and_fallbacks_and_expired_rows_go_again(
    project, provider, protocol
):
    odd = {"row 5": "", "row 6": 500, "row 7": 400, "row 8": None, "row 9": " "}
    provider.answer = lambda prompt: (
        odd.get(prompt, "ok") if provider.submitted[prompt] == 1 else "second time"
    )
    provider.reply = lambda call: "" if call.prompt == "row 9" else "live"
    set_up(project, provider, protocol, fallback=[{"value": "spare"}])
    results = read_csv(project.run(code=1)["files"]["results"])
    assert [(row["_status"], row["output"]) for row in results[5:10]] == [
        ("retried", "live"),
        ("retried", "live"),
        ("failed", ""),
        ("succeeded", "second time"),
        ("retried", "spare"),
    ]


@pytest.mark.parametrize(("status", "reason"), [(401, "fatal"), (400, "failure_rate")])
def test_a_broken_job_submits_nothing(project, provider, status, reason):
    provider.reply = lambda call: error(status)
    set_up(project, provider, count=500)
    assert (project.run(code=3)["stop_reason"], provider.batches) == (reason, []) and len(provider.calls) < 25


@both
def test_no_wait_submits_and_a_later_run_collects_even_with_a_longer_input(project, provider, protocol):
    provider.is_done = False
    set_up(project, provider, protocol)
    for _ in range(2):
        summary = project.run("--no-wait")
        assert (summary["state"], summary["submitted"], summary["counts"]["pending"]) == ("partial", 17, 17)
    project.input(rows(25))
    assert project.run("--no-wait")["submitted"] == 22
    provider.is_done = True
    assert nonzero(project.run("--no-wait")["counts"]) == {"succeeded": 25} and paid_once(provider, 25)


@pytest.mark.parametrize(
    ("protocol", "stage"),
    [
        ("chat", "uploaded"),
        *((p, s) for p in ("chat", "messages") for s in ("arriving", "created", "downloading")),
    ],
)
def test_a_kill_at_any_stage_pays_for_no_row_twice(project, provider, protocol, stage):
    reached = []
    provider.at[stage] = lambda: reached.append(1) or asyncio.sleep(99)
    set_up(project, provider, protocol)
    project.kill_when(lambda: reached)
    provider.at.clear()
    with closing(sqlite3.connect("batches/job/checkpoint.db")) as db, db:
        db.execute("UPDATE submissions SET intended_at = intended_at - 60")
    assert nonzero(project.run()["counts"]) == {"succeeded": 20} and paid_once(provider)
    # The id of an upload whose answer was lost is never known.
    assert provider.files.keys() - provider.deleted == ({"file-0"} if stage == "uploaded" else set())


@with_sdks
def test_where_it_cannot_tell_whether_a_submission_arrived_it_says_so_and_waits(project, provider):
    import anthropic

    async def lost():
        return error(502)

    async def forbidden():
        return error(403)

    provider.is_done, provider.at = False, {"created": lost, "listing": forbidden}
    set_up(project, provider, "messages")
    assert "is not known" in project.run(code=3)["stop_message"]
    provider.at.clear()
    with closing(sqlite3.connect("batches/job/checkpoint.db")) as db, db:
        db.execute("UPDATE submissions SET intended_at = intended_at - 60")
    assert "will tell whether a submission arrived" in project.cli("run", "--no-wait").stderr
    # Someone else's batch of the same size is not taken for ours.
    theirs = [
        {"custom_id": f"x-{n}", "params": {"messages": [{"role": "user", "content": "theirs"}]}}
        for n in range(17)
    ]
    anthropic.Anthropic(base_url=provider.url[:-3], api_key="none").messages.batches.create(requests=theirs)
    del provider.submitted["theirs"]
    provider.is_done = True
    assert "theirs" not in str(read_csv(project.run()["files"]["results"])) and paid_once(provider)


@both
def test_no_two_threads_race_to_close_a_file_of_requests(provider, protocol, monkeypatch):
    closers, make = set(), tempfile.TemporaryFile

    class Watched(io.BufferedRandom):
        def close(self):
            closers.add(threading.current_thread())
            super().close()

    monkeypatch.setattr(
        "batchrun.feeds.provider_batches.files.tempfile",
        SimpleNamespace(TemporaryFile=lambda: Watched(make(buffering=0))),
    )
    batchrun.run({"task": provider.task(via="batch", protocol=protocol)}, rows(20))
    assert len(closers) == 1 and paid_once(provider)


def test_submissions_are_split_at_the_providers_limits_and_for_a_full_queue(provider, monkeypatch):
    monkeypatch.setattr(OpenAiBatches, "most_requests", 10)
    provider.queue_limit = 7
    batch = batchrun.run({"task": provider.task(via="batch")}, rows(20))
    assert batch.counts["succeeded"] == 20 and paid_once(provider)
    assert [batch["size"] for batch in provider.batches] == [10, 7, 5, 5]


@pytest.mark.parametrize(
    ("message", "sizes"),
    [
        ("queue is full", [37, 19, 10, 10, 10, 7]),
        # Each request has 10 tokens.
        ("Enqueued token limit reached for m. Limit: 150 enqueued tokens.", [37, 13, 13, 11]),
    ],
)
def test_runs_that_do_not_wait_remember_how_much_the_queue_takes(provider, message, sizes):
    provider.queue_limit, provider.queue_message = 15, message
    for _ in range(len(sizes) + 1):
        batch = batchrun.run({"task": provider.task(via="batch")}, rows(40), wait=False)
    assert [made["size"] for made in provider.batches] == sizes
    assert batch.state == "complete" and paid_once(provider, 40) and provider.deleted == provider.files.keys()


@both
def test_files_that_cannot_be_deleted_now_stop_nothing_and_go_next_time(provider, protocol):
    async def busy():
        return error(503)

    job, provider.at = {"task": provider.task(via="batch", protocol=protocol)}, {"deleting": busy}
    batchrun.run(job, rows(5), wait=False)
    assert (batchrun.run(job, rows(5), wait=False).state, provider.deleted) == ("complete", set())
    provider.at.clear()
    batchrun.run(job, rows(5))
    assert provider.deleted == provider.files.keys() and paid_once(provider, 5)


def test_blank_rows_are_not_submitted_and_do_not_count_against_the_task(provider):
    data = [{"text": ""}] * 25 + rows(5) + [{"text": " "}]
    batch = batchrun.run({"task": provider.task(via="batch")}, data)
    assert nonzero(batch.counts) == {"skipped": 26, "succeeded": 5} and paid_once(provider, 5)


def test_a_budget_holds(project, provider):
    set_up(project, provider, count=400, limits={"max_cost": 0.004})
    provider.is_done = False
    out = project.run("--no-wait")["submitted"]
    assert project.run("--no-wait")["submitted"] == out > 0
    provider.is_done = True
    while (done := batchrun.run("job.yaml", wait=False)).state != "stopped":
        assert done.summary["submitted"]
    spent = 0.00014 * (len(provider.calls) + provider.submitted.total() / 2)
    assert 0.003 < spent <= 0.004 and (done.stop_reason, done.summary["cost_usd"]) == (
        "max_cost",
        pytest.approx(spent),
    )


def test_replies_that_have_used_up_the_budget_are_all_judged(project, provider):
    set_up(project, provider, count=400, limits={"max_cost": 0.004, "concurrency": 1})
    while (batch := batchrun.run("job.yaml", wait=False)).state != "stopped":
        pass
    assert (batch.stop_reason, batch.summary["submitted"]) == ("max_cost", 0)
    assert batch.counts["succeeded"] == len(provider.calls) + provider.submitted.total()


@pytest.mark.parametrize(
    "task", [{"stream": True}, {"reflect": True}, {"model": "ollama/m", "base_url": None}]
)
def test_what_cannot_be_batched_is_refused(provider, task):
    settings = {name: value for name, value in provider.task(via="batch", **task).items() if value}
    with pytest.raises(batchrun.UsageError, match="via: batch"):
        batchrun.run({"task": settings}, rows(1))


def test_replies_that_are_paid_for_are_judged_whatever_the_failure_rate(project, provider):
    provider.answer = lambda prompt: 400 if int(prompt.split()[1]) < 40 else "ok"
    set_up(project, provider, count=400)
    assert nonzero(project.run(code=1)["counts"]) == {"succeeded": 363, "failed": 37}


def test_a_failing_provider_batch_is_not_redone_live(project, provider):
    provider.answer, provider.reply = lambda prompt: "", lambda call: "" if len(provider.calls) > 3 else "ok"
    set_up(project, provider, count=2000, limits={"concurrency": 4})
    assert project.run(code=3)["stop_reason"] == "failure_rate" and len(provider.calls) < 200


def test_submitted_rows_outlive_another_input_a_prune_and_a_changed_prompt(project, provider):
    provider.is_done = False
    set_up(project, provider)
    first = project.run("--no-wait")["batch"]
    project.input(rows(2, start=100))
    assert f"batchrun resume job/{first}" in project.cli("run", "--no-wait").stderr
    assert project.json("prune", "--keep", 1)[0]["removed"] == []
    provider.is_done = True
    project.cli("resume", first, "--keep", "--set", "task.prompt=Now {{ text }}")
    lines = project.cli("export", first, "--format", "jsonl").stdout.splitlines()
    assert len({json.loads(line)["version"] for line in lines}) == 1


def test_a_later_run_submits_in_the_form_that_the_server_was_found_to_take(provider):
    refusal = {"message": "Unsupported value", "param": "response_format"}
    provider.reply = lambda call: (
        error(400, **refusal) if call.format["type"] == "json_schema" else '{"n": 1}'
    )
    provider.is_done = False
    for count in (5, 8):
        batchrun.run({"task": provider.task(via="batch", output={"n": "integer"})}, rows(count), wait=False)
    uploads = [content for name, content in provider.files.items() if name.startswith("file")]
    assert [upload.count(b'"json_object"') for upload in uploads] == [2, 3]
