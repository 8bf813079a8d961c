"""Tokens, prices and budgets."""

import asyncio
import contextlib
import random
import re

import genai_prices
import pytest
from batch_server import BatchServer
from project import QUICK, rows
from protocols import Say, chat

import batchrun

pytestmark = pytest.mark.usefixtures("project")
# A reply of 10 and 2 tokens then costs $0.00014.
PRICE = {"input": 10, "output": 20}


@pytest.mark.parametrize(
    "model", ["openai/gpt-6-luna", "anthropic/claude-sonnet-5-6", "gemini/gemini-3.8-flash"]
)
@pytest.mark.parametrize("prompt", [1_234, 400_000])
def test_cost_is_the_list_price_with_cached_tokens_counted_once(server, model, prompt):
    server.script(Say("ok", tokens=(prompt, 56, 1_000)))
    batch = batchrun.run({"task": server.task(model=model)}, rows(2))
    provider, name = model.replace("gemini/", "google/").split("/")
    usage = genai_prices.Usage(input_tokens=prompt, output_tokens=56, cache_read_tokens=1_000)
    listed = genai_prices.calc_price(usage, name, provider_id=provider).total_price
    assert batch.summary["cost_usd"] == pytest.approx(2 * float(listed))


def cost_of(server, usage=None, body=None, **task):
    def reply(call):
        whole = call.whole(Say("ok"))
        return whole | {"usage": whole["usage"] | (usage or {}), **(body or {})}

    server.reply = reply
    return batchrun.run({"task": server.task(**task)}, rows(1)).summary["cost_usd"]


def listed(model, context=None, **usage):
    provider, name = model.split("/")
    price = genai_prices.calc_price(
        genai_prices.Usage(**usage), name, provider_id=provider, price_context=context
    )
    return pytest.approx(float(price.total_price))


@pytest.mark.parametrize(
    ("cost", "upstream", "more", "expected"),
    [
        (0, 0.09, {}, 0.09),
        (0.01, 0.2, {"is_byok": True}, 0.21),
        (0.2, 0.2, {}, 0.2),
        (0.2, 0.19, {"is_byok": False}, 0.2),
        (0.2, None, {}, 0.2),
    ],
)
def test_openrouter_costs_its_fee_and_what_ones_own_provider_bills(server, cost, upstream, more, expected):
    usage = {"cost": cost, "cost_details": {"upstream_inference_cost": upstream}, **more}
    assert cost_of(server, usage, model="openrouter/a/m") == pytest.approx(expected)


def test_the_jobs_own_price_wins_over_what_is_billed(server):
    assert cost_of(server, {"cost": 0}, model="openrouter/a/m", price=PRICE) == pytest.approx(0.00014)


def test_one_hour_cache_writes_and_searches_are_counted(server):
    usage = {
        "cache_creation_input_tokens": 3000,
        "cache_creation": {"ephemeral_5m_input_tokens": 1000, "ephemeral_1h_input_tokens": 2000},
        "server_tool_use": {"web_search_requests": 3},
    }
    model = "anthropic/claude-sonnet-5-6"
    counts = {"cache_write_tokens": 3000, "cache_write_1h_tokens": 2000, "web_searches": 3}
    assert cost_of(server, usage, model=model) == listed(model, input_tokens=3010, output_tokens=2, **counts)


def test_the_searches_in_a_response_are_counted(server):
    said = {"type": "message", "content": [{"type": "output_text", "text": "ok"}]}
    body = {"output": [{"type": "web_search_call"}, {"type": "file_search_call"}, said]}
    assert cost_of(server, body=body, model="openai/gpt-6-luna", protocol="responses") == listed(
        "openai/gpt-6-luna", input_tokens=10, output_tokens=2, web_searches=1, storage_searches=1
    )


@pytest.mark.parametrize(("model", "share"), [("openai/gpt-4.1", 1), ("openai/gpt-5.3", 0.5)])
def test_a_batch_costs_its_list_price_or_half_where_it_has_none(model, share):
    answer = Say("ok", tokens=(2000, 10, 1500))

    class Caching(BatchServer):
        def _result(self, entry):
            response = {"status_code": 200, "body": chat(answer, 0)}
            return super()._result(entry) | {"response": response}

    with contextlib.closing(Caching()) as provider:
        provider.script(answer)
        batch = batchrun.run({"task": provider.task(model=model, via="batch")}, rows(5))
    usage = {"input_tokens": 2000, "output_tokens": 10, "cache_read_tokens": 1500}
    live, mailed = listed(model, **usage).expected, listed(model, {"processing": "batch"}, **usage).expected
    assert batch.summary["cost_usd"] == pytest.approx(3 * live + 2 * mailed * share)


def test_failed_attempts_are_paid_for_and_reused_rows_are_not(project, server):
    server.reply = lambda call: "" if call.repeat == 1 else "ok"
    project.input(rows(10))
    project.job(server.task(price=PRICE))
    assert project.run()["cost_usd"] == pytest.approx(20 * 0.00014)
    assert project.json("show", "3")["cost_usd"] == pytest.approx(2 * 0.00014)
    project.input(rows(11))
    assert project.run()["cost_usd"] == pytest.approx(2 * 0.00014)
    assert "$0.0015" in project.cli("try").stdout


@pytest.mark.parametrize("spread", [0, 60])
def test_a_budget_holds_at_high_concurrency_and_across_runs(project, server, spread):
    chance, billed = random.Random(1), []

    async def reply(call):
        output = 2 + chance.randint(0, spread)
        billed.append((10 * 10 + 20 * output) / 1e6)
        await asyncio.sleep(0.02)
        return Say("ok", tokens=(10, output, 0))

    server.reply = reply
    project.input(rows(3000))
    project.job(server.task(price=PRICE), limits={"max_cost": 0.1, "concurrency": 128})
    for _ in range(3):
        summary = project.run(code=3)
        assert 0.08 <= sum(billed) <= 0.1001 and summary["cost_usd"] == pytest.approx(sum(billed))
    assert (summary["stop_reason"], summary["counts"]["failed"]) == ("max_cost", 0)
    assert project.run("--set", "limits.max_cost=5")["state"] == "complete"


def test_calls_cut_off_by_a_kill_or_a_timeout_count_against_the_budget(project, server):
    server.reply = lambda call: asyncio.sleep(99) if 20 < len(server.calls) <= 40 else "ok"
    project.input(rows(200))
    limits = {"max_cost": 100 * 0.00014, "concurrency": 10}
    project.job(server.task(price=PRICE), limits=limits, retry=QUICK)
    project.kill_when(lambda: len(server.calls) == 30)
    project.run("--set", "task.timeout=1", code=3)
    assert 90 <= len(server.calls) <= 100


@pytest.mark.parametrize("settings", [{"limits": {"max_cost": 1}}, {"task": {"max_item_cost": 1}}])
def test_a_budget_needs_a_price(server, settings):
    with pytest.raises(batchrun.UsageError, match=r"task\.price"):
        batchrun.run({"task": server.task()}, rows(1), **settings)
    with pytest.raises(batchrun.UsageError, match="needs to know what is spent"):
        batchrun.run(str, rows(1), **settings)
    assert not server.calls


def test_a_server_that_reports_no_tokens_cannot_run_past_a_budget(server):
    server.reply = lambda call: {"choices": [{"message": {"content": "ok"}}]}
    batch = batchrun.run({"task": server.task(price=PRICE)}, rows(50), limits={"max_cost": 1})
    assert (batch.stop_reason, len(server.calls)) == ("max_cost", 1)


@pytest.mark.parametrize(("budget", "has_tokens"), [(0.0003, True), (0.00001, True), (1, False)])
def test_the_command_that_is_suggested_after_a_budget_stop_goes_on(project, server, budget, has_tokens):
    if not has_tokens:
        server.reply = lambda call: {"choices": [{"message": {"content": "ok"}}]}
    project.input(rows(3))
    project.job(server.task(price=PRICE), limits={"max_cost": budget})
    project.cli("run", "job.yaml", code=3)
    assert len(server.calls) < 3
    command = re.search(r"Next +batchrun (.*?) +#", project.cli("status").stdout)[1]
    assert project.json(*command.split())["stop_setting"] is None
    assert len(server.calls) == 3
