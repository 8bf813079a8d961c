"""An agent's actions happen once, however the conversation goes."""

import pytest
from project import QUICK, rows
from protocols import use

import batchrun

pytestmark = pytest.mark.usefixtures("project")


def run(server, refund, **options):
    """The model asks for a refund until it is told of no error."""
    server.reply = lambda call: "done" if call.results and "error" not in call.results[-1] else use("refund")
    tools = [{"python": refund, "name": "refund", "idempotent": False}]
    return batchrun.run({"task": server.task(tools=tools), "retry": QUICK}, rows(1), key="id", **options)


def test_an_action_that_worked_the_second_time_is_the_one_that_a_new_conversation_finds(server):
    keys = []

    def refund(ctx):
        keys.append(ctx.idempotency_key)
        if len(keys) == 1:
            raise ValueError("not yet")

    batchrun.retry(run(server, refund), key="0")
    assert run(server, refund, redo=True).counts["succeeded"] == 1
    assert keys == [keys[0]] * 2


def test_an_action_whose_result_cannot_be_stored_is_not_said_to_have_failed(server):
    calls = []
    assert run(server, lambda: calls.append(1) or object()).counts["succeeded"] == 1
    assert calls == [1]


def test_no_fallback_is_paid_for_that_needs_the_reviewer_that_is_down(server, backup):
    backup.stop()
    task = server.task(reflect={"model": "critic", "base_url": backup.url})
    batch = batchrun.run(
        {"task": task, "fallback": [{"model": "spare"}], "breaker": {"give_up": 0.3}}, rows(20)
    )
    assert (batch.stop_reason, {call.body["model"] for call in server.calls}) == ("outage", {"m"})
