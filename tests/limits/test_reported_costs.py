"""Spending that batchrun does not see: `task.cost` and `ctx.charge`."""

import pytest
from project import nonzero, read_json_lines, rows

import batchrun

pytestmark = pytest.mark.usefixtures("project")


def run(task, count, **settings):
    return batchrun.run({"name": "job", "task": task}, rows(count), key="id", keep=True, **settings)


def charges(row, ctx):
    ctx.charge(0.25)
    ctx.charge(0.75)
    return "ok"


async def charges_in_async_code(row, ctx):
    await ctx.charge(0.25)
    ctx.charge(0.75)
    return "ok"


@pytest.mark.parametrize(
    "task",
    [
        {"python": charges},
        {"python": charges_in_async_code},
        {"python": lambda row: {"cents": 100}, "cost": "output.cents / 100"},
        {"command": ["printf", '{"step": 1}\\n{"usd": 1}'], "cost": "output.usd"},
    ],
)
def test_it_counts_towards_the_totals_and_the_budget_holds_over_runs(task):
    for budget, done in ((10.5, 10), (10.5, 10), (25, 25)):
        batch = run(task, 40, limits={"max_cost": budget})
        assert (batch.stop_reason, batch.counts["succeeded"]) == ("max_cost", done)
        assert batch.summary["cost_usd"] == done


def test_a_failed_command_and_a_rejected_output_have_cost_money_too(project):
    project.input(rows(3))
    command = ["sh", "-c", """echo '{"usd": 2, "id": '$1'}'; test $1 != 1""", "sh", "{{ id }}"]
    project.code("def check(output): return '\"id\": 2' not in output")
    project.job({"command": command, "cost": "output.usd", "check": "tasks.py:check"})
    printed = project.cli("run", code=1).stderr
    assert "1 succeeded" in printed and "Cost      $6.00" in printed
    assert "$2.00" in project.cli("show", "1").stdout


def test_max_item_cost_ends_a_rows_retries():
    def fails(row, ctx):
        ctx.charge(1)
        raise batchrun.TransientError

    batch = run({"python": fails, "max_item_cost": 2.5}, 1, retry={"attempts": 9, "wait": 0})
    assert batch.summary["cost_usd"] == 2
    assert read_json_lines(batch.files["results"])[0]["error"]["type"] == "Limit"


def test_a_cost_that_is_not_there_stops_a_run_with_a_budget_and_is_told_of_otherwise():
    task = {"python": lambda row: {"usd": 1}, "cost": "output.dollars"}
    batch = run(task, 20, limits={"max_cost": 5})
    assert nonzero(batch.counts) == {"succeeded": 1, "pending": 19}
    assert "task.cost (output.dollars) gives no amount for row 0" in batch.summary["stop_message"]
    assert not batch.notes
    batch = run(task, 20)
    assert batch.counts["succeeded"] == 20 and "leaves such rows out" in batch.notes[-1]


def test_a_budget_that_nothing_reports_to_is_told_of():
    batch = run({"python": lambda row, ctx: "ok"}, 2, limits={"max_cost": 5})
    assert "limits.max_cost had no effect" in batch.notes[-1]


@pytest.mark.parametrize("amount", [-1, float("nan"), "a lot", None])
def test_a_charge_must_be_an_amount(amount):
    batch = run({"python": lambda row, ctx: ctx.charge(amount)}, 1)
    assert (batch.summary["errors"][0]["type"], batch.summary["cost_usd"]) == ("ValueError", None)
