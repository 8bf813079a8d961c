"""A model call is known by its request, and is paid for once."""

import itertools
import json
import sqlite3
from contextlib import closing

import pytest
from batch_server import BatchServer
from model_server import error
from project import QUICK, nonzero, read_csv, read_json_lines, rows
from protocols import PROTOCOLS, Say, use

import batchrun

pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture
def server(server):
    """Every reply is different, so a test can tell which one a row has."""
    numbers = itertools.count(1)
    server.reply = lambda call: f"{call.prompt} #{next(numbers)}"
    return server


def run(task, data, key="id", **options):
    job = {"name": "job", "task": task, "retry": QUICK, "input": {"key": key} if key else {}}
    return batchrun.run(job, data, **options)


def outputs(batch):
    return {line["input"]["id"]: line["output"] for line in read_json_lines(batch.files["results"])}


def with_column(records, value="x"):
    return [row | {"added": value} for row in records]


def same_text(count, start=0):
    return [row | {"text": "same"} for row in rows(count, start)]


def test_an_added_column_costs_nothing_and_a_dry_run_says_so(project, server):
    project.input(rows(5))
    project.job(server.task())
    assert project.run("--dry-run")["calls"] == {"paid": 5, "replayed": 0, "repeats": 0, "open_rows": 0}
    before = read_csv(project.run()["files"]["results"])
    project.input(with_column([*rows(4), {"id": "4", "text": "edited"}, *rows(1, start=5)]))
    assert "2 to pay for, 4 to replay" in project.cli("run", "--dry-run").stdout

    summary = project.run()
    assert (len(server.calls), summary["replayed"], summary["tokens"]["input"]) == (7, 4, 20)
    after = read_csv(summary["files"]["results"])
    assert [row["output"] for row in after[:4]] == [row["output"] for row in before[:4]]
    assert nonzero(summary["counts"]) == {"succeeded": 6}
    assert "4 model calls, at no cost" in project.cli("status").stdout


def test_editing_a_python_step_after_five_model_steps_costs_nothing(project, server):
    project.input(rows(3))
    steps = [{"name": "s0", "prompt": "{{ text }}"}]
    steps += [{"name": f"s{n}", "prompt": f"{{{{ steps.s{n - 1} }}}}"} for n in range(1, 5)]
    project.job(
        {"model": "m", "base_url": server.url, "steps": [*steps, {"name": "end", "python": "tasks.py:end"}]}
    )
    project.code("def end(row, ctx): return ctx.steps['s4']")
    before = read_csv(project.run()["files"]["results"])
    project.code("def end(row, ctx): return ctx.steps['s4'].upper()")
    assert project.run("--redo", "--dry-run")["calls"]["replayed"] == 15

    summary = project.run("--redo")
    assert (len(server.calls), summary["replayed"]) == (15, 15)
    assert [row["output"] for row in read_csv(summary["files"]["results"])] == [
        row["output"].upper() for row in before
    ]


def test_going_back_to_an_earlier_prompt_costs_nothing(server):
    first = outputs(run(server.task(), rows(3)))
    run(server.task(prompt="Other {{ text }}"), rows(3), redo=True)
    with pytest.raises(batchrun.UsageError, match=r"task\.prompt"):
        run(server.task(), rows(3))
    assert (outputs(run(server.task(), rows(3), redo=True)), len(server.calls)) == (first, 6)


def test_a_prompt_that_becomes_a_step_or_an_agent_keeps_its_replies(server, backup):
    first = outputs(run(server.task(), rows(2)))
    assert outputs(run({"steps": [{"name": "ask", **server.task()}]}, rows(2), redo=True)) == first
    backup.reply = lambda call: '{"problems": "", "pass": true}'
    reviewed = server.task(reflect={"model": "critic", "base_url": backup.url})
    assert (outputs(run(reviewed, rows(2), redo=True)), len(server.calls)) == (first, 2)


def test_addresses_and_streaming_are_no_part_of_a_request_but_params_and_the_model_are(server, backup):
    run(server.task(), rows(2))
    run(backup.task(stream=True), with_column(rows(2)))
    assert not backup.calls
    run(server.task(params={"temperature": 0}), rows(2), redo=True)
    run(server.task(model="other"), rows(2), redo=True)
    assert len(server.calls) == 6


def test_an_attachments_bytes_are_part_of_a_request(project, server):
    for name in "01":
        project.write(f"{name}.png", b"\x89PNG" + name.encode())
    task = server.task(attachments=["{{ id }}.png"])
    run(task, rows(2))
    project.write("1.png", b"\x89PNG new")
    assert (run(task, with_column(rows(2))).summary["replayed"], len(server.calls)) == (1, 3)


@pytest.mark.parametrize("keys", [("id", "id"), (None, None), (None, "id")])
def test_equal_requests_are_separate_calls_and_each_row_keeps_its_own_reply(server, keys):
    first = outputs(run(server.task(), same_text(6), keys[0]))
    assert len(set(first.values())) == 6
    later = with_column([*same_text(1, start=9), *reversed(same_text(6))])
    second = outputs(run(server.task(), later, keys[1]))
    assert (second.items() > first.items(), len(set(second.values())), len(server.calls)) == (True, 7, 7)


def test_a_reply_passes_to_another_row_once_its_own_has_no_use_for_it(server):
    first = outputs(run(server.task(), rows(3)))
    swapped = [{"id": "0", "text": "row 1"}, {"id": "1", "text": "row 0"}, {"id": "new", "text": "row 2"}]
    assert outputs(run(server.task(), swapped)) == {"0": first["1"], "1": first["0"], "new": first["2"]}
    assert len(server.calls) == 3


def test_two_equal_steps_are_two_calls_even_across_a_failure(server):
    steps = [{"name": name, **server.task()} for name in "ab"]
    task = {"steps": [*steps, {"name": "both", "python": lambda row, ctx: ctx.steps}]}
    server.reply = lambda call: error(400) if call.repeat == 2 else f"reply {call.repeat}"
    batch = batchrun.retry(run(task, rows(1)))
    assert (
        outputs(batch) == outputs(run(task, with_column(rows(1)))) == {"0": {"a": "reply 1", "b": "reply 3"}}
    )
    assert len(server.calls) == 3


def test_a_stored_reply_meets_todays_check_and_a_rejected_one_is_never_replayed(server):
    server.reply = lambda call: "bad" if (call.prompt, call.repeat) == ("row 0", 1) else f"good {call.repeat}"
    run(server.task(), rows(2))
    strict = server.task(check=lambda output: output != "bad")
    batch = run(strict, rows(2), redo=True)
    assert (outputs(batch), nonzero(batch.counts)) == ({"0": "good 2", "1": "good 1"}, {"succeeded": 2})

    server.reply = lambda call: "bad"
    run(strict, rows(3))
    server.reply = lambda call: "new"
    assert outputs(run(server.task(), rows(3), redo=True))["2"] == "new"


def test_an_answer_that_took_a_second_try_is_replayed_without_the_first(server):
    server.reply = lambda call: "many" if call.repeat == 1 else '{"n": 3}'
    task = server.task(output={"n": "integer"})
    run(task, rows(1))
    assert (outputs(run(task, with_column(rows(1)))), len(server.calls)) == ({"0": {"n": 3}}, 2)


def test_asking_for_fresh_answers_gets_them_and_they_are_the_ones_that_stay(server):
    task = server.task()
    batch = run(task, rows(2))
    batchrun.retry(batch, key="0")
    batchrun.retry(batch, where="id == '1'")
    assert len(server.calls) == 4
    fresh = outputs(run(task, rows(2), redo=True))
    run(task, rows(2), batch="apart")
    assert len(server.calls) == 8
    assert outputs(run(task, with_column(rows(2)))) == fresh
    assert run(task, with_column(rows(2)), batch="apart").summary["replayed"] == 2


def test_a_redo_of_some_rows_leaves_the_others_replies_in_use(server):
    run(server.task(), rows(5))
    run(server.task(), rows(2), redo=True)
    assert (run(server.task(), rows(5)).summary["replayed"], len(server.calls)) == (3, 7)


def test_replays_need_no_server_no_budget_and_no_place_in_the_rate_limit(server):
    task = server.task(price={"input": 1e5, "output": 0})
    run(task, rows(50))
    server.stop()
    batch = run(task, with_column(rows(50)), limits={"rpm": 1, "max_cost": 0.01})
    assert (nonzero(batch.counts), batch.summary["cost_usd"]) == ({"succeeded": 50}, None)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_an_agents_conversation_is_replayed_though_it_has_acted(server, protocol):
    refunds = []

    def refund(amount: int):
        refunds.append(amount)
        return "refunded"

    server.script(Say(calls=[("refund", {"amount": 5})], thought="hm"), "done")
    task = server.task(protocol=protocol, tools=[{"python": refund, "idempotent": False}])
    run(task, rows(2))
    batch = run(task, with_column(rows(2)))
    assert (outputs(batch), len(server.calls), refunds) == ({"0": "done", "1": "done"}, 4, [5, 5])


def test_a_turn_is_paid_for_again_once_a_tool_says_something_else(project, server):
    server.reply = lambda call: f"it is {call.results[0]}" if call.results else use("look")
    task = server.task(
        tools=[{"python": project.write("stock", "3").read_text, "name": "look", "idempotent": True}]
    )
    run(task, rows(1))
    project.write("stock", "4")
    assert (outputs(run(task, with_column(rows(1)))), len(server.calls)) == ({"0": "it is 4"}, 3)


@pytest.mark.parametrize("in_steps", [False, True])
def test_dedupe_pays_for_each_request_once(server, in_steps):
    task = {"steps": [{"name": "ask", **server.task()}]} if in_steps else server.task()
    records = [{"id": str(n), "text": f"kind {n % 3}"} for n in range(60)]
    batch = run(task | {"dedupe": True}, records, concurrency=20)
    assert (len(server.calls), len(set(outputs(batch).values())), batch.summary["replayed"]) == (3, 3, 57)
    assert not batch.notes


def test_with_dedupe_a_failed_row_does_not_fail_those_that_waited_for_it(server):
    server.reply = lambda call: error(400) if call.repeat == 1 else "fine"
    batch = run(server.task(dedupe=True), same_text(5))
    assert (nonzero(batch.counts), len(server.calls)) == ({"succeeded": 4, "failed": 1}, 2)


def test_with_dedupe_a_reply_that_no_longer_passes_is_replaced_once(server):
    run(server.task(dedupe=True), same_text(1))
    batch = run(
        server.task(dedupe=True, check=lambda output: "#1" not in output), same_text(20, 1), redo=True
    )
    assert (set(outputs(batch).values()), len(server.calls)) == ({"same #2"}, 2)


def test_redoing_each_of_two_inputs_after_an_edit_pays_once_for_the_rows_that_they_share(server):
    for task, redo in ((server.task(), False), (server.task(prompt="Now {{ text }}"), True)):
        run(task, rows(3), redo=redo)
        run(task, rows(4), redo=redo)
    assert set(server.prompts.values()) == {1}


def test_many_equal_requests_are_pointed_out_before_and_after(project, server):
    project.input(same_text(20))
    project.job(server.task())
    assert "task.dedupe" in project.cli("run", "--dry-run").stdout
    assert project.run("--dry-run", "--set", "task.dedupe=true")["calls"]["paid"] == 1
    assert "19 of 20 model calls repeat" in project.cli("run").stderr


def stored_calls(batch):
    with closing(sqlite3.connect(batch.files["checkpoint"])) as db:
        return db.execute("SELECT coalesce(text, turn) FROM calls").fetchall()


def test_prune_frees_the_replies_that_nothing_can_use(project, server):
    run(server.task(prompt="Old {{ text }}"), rows(4))
    run(server.task(), rows(4), batch="daily")
    run(server.task(), rows(4), redo=True)
    # Only one row of this redo has replayed its reply when the batches before it go.
    task = server.task(check=bool)
    batch = run(task, rows(4), redo=True, limit=1)
    assert len(stored_calls(batch)) == 12
    project.cli("prune", "--keep", 1)
    assert (run(task, rows(4)).summary["replayed"], len(server.calls)) == (4, 12)
    project.cli("prune")
    assert len(stored_calls(batch)) == 4


def test_a_reply_is_stored_once_however_often_it_is_used(server):
    server.script(use("look"), "a long answer")
    task = server.task(tools=[{"python": lambda: 1, "name": "look", "idempotent": True}])
    for value in "abc":
        batch = run(task, with_column(rows(1), value))
    assert json.dumps(stored_calls(batch)).count("a long answer") == 1


@pytest.fixture
def provider():
    with closing(BatchServer()) as made:
        yield made


def test_a_provider_batch_gets_only_what_is_neither_stored_nor_submitted(provider):
    task = provider.task(via="batch")
    run(task, rows(8))
    provider.is_done = False
    run(task, with_column(rows(12)), wait=False)
    provider.is_done = True
    batch = run(task, with_column(rows(14), "y"))
    assert outputs(batch) == {str(n): f"re: row {n}" for n in range(14)}
    assert provider.prompts + provider.submitted == {f"row {n}": 1 for n in range(14)}


def test_dedupe_holds_for_a_provider_batch(provider):
    records = [{"id": str(n), "text": f"kind {n % 6}"} for n in range(30)]
    batch = run(provider.task(via="batch", dedupe=True), records)
    assert outputs(batch) == {row["id"]: f"re: {row['text']}" for row in records}
    assert provider.prompts + provider.submitted == {f"kind {n}": 1 for n in range(6)}
