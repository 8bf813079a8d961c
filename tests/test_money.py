"""Tokens, prices and budgets."""

import asyncio
import random

import genai_prices
import pytest
from project import QUICK, rows
from protocols import Say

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
    with pytest.raises(batchrun.UsageError, match="prompt"):
        batchrun.run(str, rows(1), **settings)
    assert not server.calls


def test_a_server_that_reports_no_tokens_cannot_run_past_a_budget(server):
    server.reply = lambda call: {"choices": [{"message": {"content": "ok"}}]}
    batch = batchrun.run({"task": server.task(price=PRICE)}, rows(50), limits={"max_cost": 1})
    assert (batch.stop_reason, len(server.calls)) == ("max_cost", 1)
