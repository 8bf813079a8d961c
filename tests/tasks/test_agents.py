"""The tool loop: recovery, bounds, resuming, actions, reflection and MCP."""

import asyncio
import json
import sys
import threading
from collections import Counter

import pytest
from model_server import error
from project import QUICK, nonzero, read_csv, read_json_lines, rows
from protocols import Say, use

import batchrun

pytestmark = pytest.mark.usefixtures("project")

TOOLS = """
def look_up(order: str):
    ran("look_up")
    return {"order": order, "paid": 10}

def refund(order: str, amount: float, ctx):
    ran("refund:" + ctx.key)
    if os.path.exists("hang"):
        hold()
    return ctx.idempotency_key

def was_refunded(order, ctx):
    return "refund:" + ctx.key in open("ran.log").read().split()
"""
LOOK_UP = {"python": "tasks.py:look_up", "idempotent": True}
REFUND = {"python": "tasks.py:refund", "idempotent": False}


def safe(function, **more):
    return {"python": function, "idempotent": True, **more}


def run(server, *tools, count=1, task=None, **settings):
    job = {"task": server.task(tools=list(tools), **(task or {})), "retry": QUICK, **settings}
    batch = batchrun.run(job, rows(count), key="id")
    return batch, first(batch)


def first(batch):
    return read_json_lines(batch.files["results"])[0]


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_an_agent_corrects_itself_and_never_sees_a_traceback(project, server, executor):
    project.input(rows(1))
    project.write("notes-2027.txt", "the answer is 42")
    project.code("""
        def read(path: str):
            return open(path).read()

        async def list_files():
            return [name for name in os.listdir() if name.endswith(".txt")]
    """)
    server.script(use("read", path="notes.txt"), use("list_files"), use("read", path="notes-2027.txt"), "42")
    project.job(server.task(tools=[safe("tasks.py:read"), safe("tasks.py:list_files")]), executor=executor)
    (result,) = read_csv(project.run()["files"]["results"])

    told, listing, content = server.calls[-1].results
    assert json.loads(told) | {"suggestion": ""} == {
        "error_type": "FileNotFoundError",
        "error": "[Errno 2] No such file or directory: 'notes.txt'",
        "retryable": False,
        "attempts": 1,
        "suggestion": "",
    }
    assert (listing, content) == ('["notes-2027.txt"]', "the answer is 42")
    assert (result["output"], result["_status"]) == ("42", "succeeded")
    assert "Traceback" not in json.dumps(server.calls[-1].body)
    shown = project.cli("show", "0").stdout
    story = [
        "Prompt  row 0",
        "calls read(",
        "Traceback",
        "failed: FileNotFound",
        "gave the answer is 42",
        "Model   42",
    ]
    assert [shown.index(text) for text in story] == sorted(shown.index(text) for text in story)


def test_a_tools_transient_error_is_retried_with_no_model_call(server):
    calls = []

    def flaky(ctx):
        calls.append(ctx.attempt)
        if len(calls) < 3:
            raise ConnectionResetError
        return "fine"

    server.script(use("flaky"), "done")
    _, result = run(server, safe(flaky))
    assert (calls, len(server.calls), result["status"]) == ([1, 2, 3], 2, "retried")


def test_what_cannot_be_called_or_keeps_failing_goes_back_to_the_model(server):
    def add(a: int, b: int = 1):
        return a + b

    def down():
        raise batchrun.TransientError('Traceback (most recent call last):\n  File "x.py"\nOSError: busy')

    calls = [
        ("ad", {}),
        ("add", "{a: 1"),
        ("add", {"a": "one"}),
        ("add", {"a": 1, "c": 2}),
        ("down", {}),
        ("add", {"a": "2"}),
    ]
    server.script(Say(calls=calls), "done")
    run(server, safe(add), safe(down, retry={"attempts": 2}))
    *errors, last = map(json.loads, server.calls[1].results)
    assert [told["error_type"] for told in errors] == ["UnknownTool", *["BadArguments"] * 3, "Transient"]
    assert "Did you mean 'add'" in errors[0]["error"] and last == 3
    assert (errors[-1]["error"], errors[-1]["retryable"], errors[-1]["attempts"]) == (
        "OSError: busy",
        True,
        2,
    )


@pytest.mark.parametrize(
    ("raised", "status", "state"),
    [(batchrun.Skip, "skipped", "complete"), (batchrun.FatalError, "pending", "stopped")],
)
def test_skip_and_fatal_are_final(server, raised, status, state):
    def tool():
        raise raised("no")

    server.script(use("tool"), "done")
    batch, result = run(server, safe(tool))
    assert (result["status"], batch.state, len(server.calls)) == (status, state, 1)


def test_a_tools_fallback_gets_its_arguments_and_marks_the_result(server):
    def rate(currency: str):
        raise TimeoutError

    def stale_rate(currency, ctx):
        return f"{currency} after {ctx.error.type}"

    server.script(use("rate", currency="EUR"), "done")
    _, result = run(server, safe(rate, fallback=[{"python": stale_rate}]))
    assert server.calls[1].results == ["EUR after Timeout"]
    assert (result["status"], result["fallback"]) == ("retried", "rate/stale_rate")


def test_a_dead_tool_is_left_alone_and_the_model_is_told(server):
    calls = []

    def search():
        calls.append(1)
        raise ConnectionResetError

    server.script(use("search"), "without it")
    batch, _ = run(server, safe(search), count=300, limits={"concurrency": 4}, breaker={"cooldown": 60})
    assert batch.counts["succeeded"] + batch.counts["retried"] == 300 and len(calls) < 100
    assert "is down" in server.calls[-1].results[0]


def test_safe_calls_run_together_and_actions_alone_in_order(server):
    meeting, order = threading.Barrier(2, timeout=20), []

    def look(n: int):
        meeting.wait()
        order.append("look")

    async def act(n: int):
        order.append(f"begin {n}")
        await asyncio.sleep(0.01)
        order.append(f"end {n}")

    server.script(
        Say(calls=[(name, {"n": n}) for n, name in enumerate(["look", "look", "act", "act"])]), "done"
    )
    run(server, safe(look), {"python": act, "idempotent": False}, limits={"concurrency": 1})
    assert order == ["look", "look", "begin 2", "end 2", "begin 3", "end 3"]


def test_concurrency_bounds_the_agents_at_work(server):
    busy = Counter()

    async def slow():
        busy["now"] += 1
        busy["peak"] = max(busy["peak"], busy["now"])
        await asyncio.sleep(0.03)
        busy["now"] -= 1

    server.script(use("slow"), "done")
    run(server, safe(slow), count=40, limits={"concurrency": 4})
    assert 2 <= busy["peak"] <= 4


@pytest.mark.parametrize(
    ("bound", "tool", "calls"),
    [
        ({"max_steps": 4}, "fine", 4),
        ({"max_tool_errors": 2}, "missing", 3),
        ({"max_item_cost": 0.035, "price": {"input": 1000, "output": 0}}, "fine", 3),
    ],
)
def test_running_out_is_a_failure_and_retry_is_a_new_try(server, bound, tool, calls):
    def fine():
        return "ok"

    server.script(Say("Sorry, still looking.", [(tool, {})]))
    batch, result = run(server, safe(fine), task=bound)
    assert (result["error"]["type"], result["output"], len(server.calls)) == ("Limit", None, calls)
    assert next(iter(bound)) in result["error"]["message"]
    server.script("found")
    assert first(batchrun.retry(batch))["output"] == "found"


def test_the_timeout_covers_the_whole_conversation(server):
    async def nap():
        await asyncio.sleep(0.2)

    server.script(use("nap"))
    _, result = run(server, safe(nap), task={"timeout": 0.5}, retry={"attempts": 1})
    assert result["error"]["type"] == "Timeout" and len(server.calls) <= 4


def test_a_long_result_is_cut(server):
    server.script(use("dump"), "done")
    run(server, safe(lambda: "x" * 500, name="dump"), task={"max_tool_result": 100})
    assert server.calls[1].results == ["x" * 100 + "\n[cut: 400 more characters]"]


def test_eight_agents_killed_on_their_third_turn_repeat_only_that_turn(project, server):
    project.input(rows(8))
    project.code(TOOLS)
    project.job(server.task(tools=[LOOK_UP, REFUND]), limits={"concurrency": 8})
    turns = [use("look_up", order="A"), use("refund", order="A", amount=10), "refunded"]
    server.reply = lambda call: turns[len(call.results)] if len(call.results) < 2 else asyncio.sleep(99)
    project.kill_when(lambda: len(server.calls) == 24)
    before, cut_off = project.ran(), [call.body for call in server.calls if len(call.results) == 2]
    server.script(*turns)

    assert nonzero(project.run()["counts"]) == {"succeeded": 8}
    assert (len(server.calls), project.ran()) == (32, before)
    assert sorted(map(json.dumps, cut_off)) == sorted(json.dumps(call.body) for call in server.calls[24:])
    assert len({call.results[1] for call in server.calls[24:]}) == 8


def test_retry_goes_on_from_the_turn_that_failed_and_a_redo_starts_afresh(project, server):
    project.input(rows(1))
    project.code(TOOLS)
    project.job(server.task(tools=[LOOK_UP]), retry=QUICK)
    server.reply = lambda call: error(500) if call.results else use("look_up", order="A")
    (failed,) = read_csv(project.run(code=1)["files"]["failures"])
    assert (failed["_error_type"], failed["_attempts"], len(server.calls)) == ("Server", "3", 4)
    server.script(use("look_up", order="A"), "done")
    project.cli("retry")
    assert (len(server.calls), project.ran()) == (5, {"look_up": 1})
    project.cli("retry", "--key", "0")
    project.run("--redo")
    assert (len(server.calls), project.ran()) == (9, {"look_up": 3})


@pytest.mark.parametrize("confirm", [{}, {"confirm": "tasks.py:was_refunded"}])
def test_an_action_cut_off_by_a_kill_is_never_repeated(project, server, confirm):
    project.input(rows(1))
    project.code(TOOLS)
    project.job(server.task(tools=[REFUND | confirm]), fallback=[{"value": "spare"}])
    server.script(use("refund", order="A-7", amount=10), "refunded")
    project.write("hang", "")
    project.kill_when(project.ran)
    project.write("go", "")
    # Even a new prompt, whose conversation would begin afresh, has to account for it.
    summary = project.run(*() if confirm else ("--prompt", "Now {{ text }}"), code=0 if confirm else 1)

    assert project.ran() == {"refund:0": 1}
    if not confirm:
        (failed,) = read_csv(summary["files"]["failures"])
        assert (failed["_error_type"], failed["_step"], len(server.calls)) == ("InDoubt", "refund", 1)
        assert 'refund({"order":"A-7","amount":10})' in failed["_error"]
        project.cli("retry", "--key", "0")
        assert project.ran() == {"refund:0": 2}


@pytest.mark.parametrize("timeouts", [({"timeout": 0.1}, {}), ({}, {"timeout": 1})])
def test_an_action_that_times_out_is_in_doubt_and_the_model_never_hears(server, timeouts):
    calls = []

    async def pay():
        calls.append(1)
        await asyncio.sleep(60)

    server.script(use("pay"), "paid")
    tool = {"python": pay, "idempotent": False, **timeouts[0]}
    _, result = run(server, tool, task=timeouts[1], fallback=[{"value": "spare"}])
    assert (result["error"]["type"], calls, len(server.calls)) == ("InDoubt", [1], 1)


def test_a_fallback_model_is_told_the_finished_results_and_repeats_none(project, server, backup):
    project.input(rows(1))
    project.code(TOOLS)
    spare = {"name": "backup", "model": "anthropic/m", "base_url": backup.url}
    project.job(server.task(tools=[LOOK_UP, REFUND]), retry=QUICK, fallback=[spare])
    both = Say(
        calls=[("look_up", {"order": "A"}), ("refund", {"order": "A", "amount": 10})], thought="private"
    )
    server.reply = lambda call: error(503) if call.results else both
    backup.script(use("refund", amount="10.0", order="A"), "refunded")
    (result,) = read_csv(project.run()["files"]["results"])

    assert 'look_up({"order":"A"}) returned: {"order":"A","paid":10}' in backup.calls[0].prompt
    assert "private" not in json.dumps(backup.calls[0].body)
    assert (result["output"], result["_fallback"], project.ran()) == (
        "refunded",
        "backup",
        {"look_up": 1, "refund:0": 1},
    )

    server.script("nothing left to do")
    project.run("--redo")
    assert "refund(" in server.calls[-1].prompt and "look_up(" not in server.calls[-1].prompt


def test_a_rejected_answer_is_asked_again_within_the_conversation(server):
    looked = []
    server.reply = lambda call: (
        use("look") if not call.results else '{"n": 1}' if "rejected" in str(call.messages) else "one"
    )
    _, result = run(server, safe(lambda: looked.append(1), name="look"), task={"output": {"n": "integer"}})
    assert (result["status"], result["output"], looked, len(server.calls)) == ("retried", {"n": 1}, [1], 3)


def test_an_outage_mid_conversation_fails_no_agent(server):
    def reply(call):
        return error(503) if 100 <= len(server.calls) < 140 else "done" if call.results else use("look")

    server.reply = reply
    batch, _ = run(
        server,
        safe(lambda: "ok", name="look"),
        count=150,
        limits={"concurrency": 8},
        breaker={"cooldown": 0.002},
    )
    assert batch.counts["succeeded"] + batch.counts["retried"] == 150


def test_agents_take_a_fallback_while_their_model_is_down_and_stop_without_one(server, backup):
    server.stop()
    tool = safe(lambda: "ok", name="look")
    batch, _ = run(server, tool, count=30, breaker={"give_up": 0.3})
    assert (batch.stop_reason, nonzero(batch.counts)) == ("outage", {"pending": 30})
    batch, _ = run(server, tool, count=30, fallback=[{"model": "b", "base_url": backup.url}])
    assert (nonzero(batch.counts), len(backup.calls)) == ({"retried": 30}, 30)


def test_a_dead_key_costs_an_agent_batch_one_request(server):
    server.reply = lambda call: error(401)
    batch, _ = run(server, safe(lambda: 1, name="look"), count=500, limits={"concurrency": 256})
    assert (batch.stop_reason, batch.counts["pending"], len(server.calls)) == ("fatal", 500, 1)


@pytest.mark.parametrize(
    ("verdict", "output", "status"),
    [
        ('{"problems": "", "pass": true}', "draft", "succeeded"),
        ('{"problems": "Say when.", "pass": false}', "revised", "retried"),
        ("LGTM", "revised", "retried"),
    ],
)
def test_reflection_passes_a_draft_or_has_it_revised_once(server, backup, verdict, output, status):
    server.reply = lambda call: (
        use("look") if not call.results else "revised" if "review" in str(call.messages) else "draft"
    )
    backup.reply = lambda call: verdict
    reflect = {"model": "critic", "base_url": backup.url, "prompt": "Be strict on {{ text }}."}
    _, result = run(server, safe(lambda: "evidence", name="look"), task={"reflect": reflect})
    assert (result["output"], result["status"]) == (output, status)
    assert all(text in backup.calls[0].prompt for text in ("Be strict on row 0", "evidence", "draft"))
    assert ("Say when." in str(server.calls[-1].messages)) == ("Say when." in verdict)


MCP_SERVER = """
import os
from mcp.server import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("shop")

@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def stock(item: str) -> str:
    '''How many are left.'''
    if item == "crash" and not os.path.exists("crashed"):
        open("crashed", "w").close()
        os._exit(1)
    if item == "unicorn":
        raise ValueError("never heard of it")
    return f"3 {item} in {os.environ['SHOP']}"

@server.tool()
def order(item: str) -> str:
    os._exit(1)

server.run()
"""


def test_a_real_mcp_servers_tools_work_and_unmarked_ones_are_actions(project, server, monkeypatch):
    monkeypatch.setenv("SHOP", "Lyon")
    project.input(rows(2))
    project.write("shop.py", MCP_SERVER)
    project.job(
        server.task(tools=[{"mcp": [sys.executable, "shop.py"], "env": ["SHOP"]}]),
        retry=QUICK,
        limits={"concurrency": 1},
    )
    turns = [use("stock", item=item) for item in ("socks", "unicorn", 7, "crash")]
    server.reply = lambda call: (
        use("order", item="x") if call.prompt == "row 1" else [*turns, "done"][len(call.results)]
    )
    done = project.start()
    stdout, _ = done.communicate()

    socks, unicorn, seven, crash = next(call.results for call in server.calls if len(call.results) == 4)
    assert (socks, crash) == ("3 socks in Lyon", "3 crash in Lyon")
    assert [json.loads(told)["error_type"] for told in (unicorn, seven)] == ["ToolError", "BadArguments"]
    assert server.calls[0].body["tools"][0]["function"]["description"] == "How many are left."
    assert [row["_error_type"] for row in read_csv(json.loads(stdout)["files"]["failures"])] == ["InDoubt"]


@pytest.mark.parametrize(
    ("tools", "said"),
    [
        (["tasks.py:look_up"], "must say whether it is safe to repeat"),
        ([LOOK_UP, LOOK_UP], "two tools are called 'look_up'"),
        ([LOOK_UP | {"idempotant": True}], "Did you mean 'idempotent'"),
        ([REFUND | {"confirm": "tasks.py:other"}], "takes 'ordr', which is no argument of refund"),
        ([safe("tasks.py:odd")], "types that JSON can hold"),
        ([{"mcp": ["no-such-server"]}], "`no-such-server` runs"),
    ],
)
def test_a_bad_tool_is_named_before_any_call(project, server, tools, said):
    project.input(rows(1))
    project.code(TOOLS + "def other(ordr): pass\ndef odd(loop: asyncio.Future): pass")
    project.job(server.task(tools=tools))
    assert said in project.cli("run", code=2).stderr and not server.calls


def test_try_shows_an_agents_action_without_running_it(project, server):
    project.input(rows(1))
    project.code(TOOLS)
    project.job(server.task(tools=[LOOK_UP, REFUND]))
    server.script(use("look_up", order="A"), use("refund", order="A", amount=10), "done")
    assert 'would call refund({"order":"A","amount":10})' in project.cli("try").stdout
    assert project.ran() == {"look_up": 1}
