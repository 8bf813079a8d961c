"""Functions and commands that name a `model`, with the real SDKs as their agents."""

import asyncio
import json
import sys
import threading
import urllib.error
import urllib.request
from collections import Counter

import pydantic
import pytest
from aiohttp import web
from groups import with_sdks
from model_server import completion, error
from project import QUICK, nonzero, read_json_lines, rows
from protocols import PROTOCOLS, Say, framed, use

import batchrun

pytestmark = [pytest.mark.usefixtures("project"), with_sdks]
# A call of the test server costs 14 millionths of a dollar.
PRICE, CALL = {"input": 1, "output": 2}, 14e-6
KEY = "the-real-key-0123"
THREE_TURNS = (Say("Looking.", [("look", {"at": "é"})], thought="hm"), use("look", at="b"), "done")


def post(ctx, text, path="/chat/completions", key=None, **fields):
    """The status and the body, by way of no SDK."""
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": text}], **fields}).encode()
    request = urllib.request.Request(
        ctx.base_url + path, body, {"Authorization": f"Bearer {key or ctx.api_key}"}
    )
    try:
        with urllib.request.urlopen(request) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as refusal:
        return refusal.code, refusal.read().decode()


def say(ctx, text):
    return json.loads(post(ctx, text)[1])["choices"][0]["message"]["content"]


def one_call(row, ctx):
    return say(ctx, row["text"])


def hides_errors(row, ctx):
    try:
        return say(ctx, row["text"]) + say(ctx, "again")
    except Exception:
        return "Sorry, something went wrong."


def run(server, function, count=1, task=None, **settings):
    task = {"python": function, "model": "m", "base_url": server.url, "price": PRICE, **(task or {})}
    settings = {"retry": QUICK, "keep": "redo" not in settings} | settings
    return batchrun.run({"name": "job", "task": task}, rows(count), key="id", **settings)


def outputs(batch):
    return [line.get("output") for line in read_json_lines(batch.files["results"])]


def errors(batch):
    return {each["type"]: each["count"] for each in batch.summary["errors"]}


def sdk_agent(ctx, text, protocol, streams):
    """A tool loop as each SDK's guide has it."""
    import anthropic
    import openai

    options = {"base_url": ctx.base_url, "api_key": ctx.api_key}
    history = [{"role": "user", "content": text}]
    with anthropic.Anthropic(**options) if protocol == "messages" else openai.OpenAI(**options) as client:

        def ask(part, final, **request):
            if not streams:
                return part.create(model=ctx.model, **request)
            with part.stream(model=ctx.model, **request) as stream:
                return getattr(stream, final)()

        while protocol == "chat":
            said = ask(client.chat.completions, "get_final_completion", messages=history).choices[0].message
            if not said.tool_calls:
                return said.content
            call = said.tool_calls[0]
            made = {
                "id": call.id,
                "function": {"name": call.function.name, "arguments": call.function.arguments},
            }
            history.append({"role": "assistant", "content": said.content, "tool_calls": [made]})
            history.append({"role": "tool", "tool_call_id": call.id, "content": "seen"})
        while protocol == "messages":
            blocks = ask(client.messages, "get_final_message", messages=history, max_tokens=9).content
            if blocks[-1].type == "text":
                return blocks[-1].text
            result = {"type": "tool_result", "tool_use_id": blocks[-1].id, "content": "seen"}
            history.append({"role": "assistant", "content": [b.to_dict(exclude_none=True) for b in blocks]})
            history.append({"role": "user", "content": [result]})
        while (reply := ask(client.responses, "get_final_response", input=history)).output[
            -1
        ].type != "message":
            history += [item.to_dict(exclude_none=True) for item in reply.output]
            history.append(
                {"type": "function_call_output", "call_id": reply.output[-1].call_id, "output": "seen"}
            )
        return reply.output_text


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(("streams", "streams_later"), [(False, True), (True, False)])
def test_an_sdks_agent_is_priced_and_replayed_whether_or_not_it_streams(
    server, protocol, streams, streams_later
):
    server.script(*THREE_TURNS)
    task = {"protocol": protocol}
    batch = run(server, lambda row, ctx: sdk_agent(ctx, row["text"], protocol, streams), task=task)
    assert (outputs(batch), batch.summary["cost_usd"]) == (["done"], pytest.approx(3 * CALL))
    assert [bool(call.body.get("stream")) for call in server.calls] == [streams] * 3

    def edited(row, ctx):
        return sdk_agent(ctx, row["text"], protocol, streams_later).upper()

    batch = run(server, edited, task=task, redo=True)
    assert (outputs(batch), batch.summary["replayed"], len(server.calls)) == (["DONE"], 3, 3)


def test_pydantic_ai_runs_on_the_runs_own_event_loop(server):
    import openai
    import pydantic_ai
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    def look(at: str):
        return "seen"

    async def agent(row, ctx):
        async with openai.AsyncOpenAI(base_url=ctx.base_url, api_key=ctx.api_key) as client:
            model = OpenAIChatModel(ctx.model, provider=OpenAIProvider(openai_client=client))
            return (await pydantic_ai.Agent(model, tools=[look]).run(row["text"])).output

    server.script(*THREE_TURNS)
    batch = run(server, agent, 5, concurrency=2)
    assert (outputs(batch), batch.summary["cost_usd"]) == (["done"] * 5, pytest.approx(15 * CALL))
    assert server.peak <= 2


SCRIPT = """\
import json, os, sys, urllib.request

assert "the-real-key" not in str(os.environ)
history = [{"role": "user", "content": json.load(sys.stdin)["text"]}]
while True:
    body = json.dumps({"model": os.environ["BATCHRUN_MODEL"], "messages": history, "user": str(os.getpid())})
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    request = urllib.request.Request(url, body.encode(), headers)
    said = json.load(urllib.request.urlopen(request))["choices"][0]["message"]
    if not said.get("tool_calls"):
        sys.exit(print(said["content"]))
    history += [said, {"role": "tool", "tool_call_id": "1", "content": f"seen {len(history)}"}]
"""


def test_a_command_that_is_killed_in_its_third_turn_pays_only_for_that_again(project, server, monkeypatch):
    async def reply(call):
        if len(server.calls) == 3:
            await asyncio.Event().wait()
        return THREE_TURNS[len(call.results)]

    server.reply = reply
    monkeypatch.setenv("MY_KEY", KEY)
    monkeypatch.setenv("COPY_OF_IT", KEY)
    project.write("agent.py", SCRIPT)
    project.input(rows(1))
    task = {"model": "openai/m", "base_url": server.url, "api_key_env": "MY_KEY", "price": PRICE}
    project.job({"command": [sys.executable, "-S", "agent.py"], **task})
    project.kill_when(lambda: len(server.calls) == 3)
    assert "only running can tell how many 1 row will make" in project.cli("run", "--dry-run").stdout
    summary = project.run()
    assert (nonzero(summary["counts"]), summary["replayed"]) == ({"succeeded": 1}, 2)
    assert [len(call.results) for call in server.calls] == [0, 1, 2, 2]
    assert {call.headers["Authorization"] for call in server.calls} == {f"Bearer {KEY}"}
    assert summary["cost_usd"] == pytest.approx(3 * CALL) and summary["model"] == "openai/m"
    story = [line.split(None, 1) for line in project.cli("show", "0").stdout.splitlines()]
    assert [text for label, *text in story if label in ("Prompt", "Model")] == [
        *(["row 0"], ["Looking."], ['calls look({"at": "\\u00e9"})']),
        *(["seen 1"], ['calls look({"at": "b"})'], ["seen 3"], ["done"]),
    ]


def test_the_gateway_takes_only_model_calls_of_a_live_attempt_and_shows_no_key(server, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    server.reply = lambda call: error(400, f"bad {call.headers['Authorization']}", code="its_own_code")
    tokens, seen = [], []

    def agent(row, ctx):
        tokens.append(ctx.api_key)
        assert ctx.base_url.startswith("http://127.0.0.1:")
        refused = [post(ctx, "hi", key=key) for key in (KEY, *tokens[:-1])]
        refused += [post(ctx, "hi", path) for path in ("/files", "/messages/batches", "/responses/1/cancel")]
        seen[:] = [status for status, _ in refused], post(ctx, "hi", background=True)[0], post(ctx, "hi")

    run(server, agent, 2, {"api_key_env": "MY_KEY"}, concurrency=1)
    statuses, background, (status, body) = seen
    assert (statuses, background, status, len(server.calls)) == ([401, 401, 404, 404, 404], 400, 400, 2)
    assert json.loads(body)["error"] == {"message": "bad Bearer [redacted]", "code": "its_own_code"}


def test_rate_limits_and_server_errors_are_retried_without_the_agent_seeing_them(server):
    trouble = {1: lambda: error(429, headers={"Retry-After": "0"}), 2: lambda: error(500)}
    server.reply = lambda call: trouble[call.repeat]() if call.repeat < 3 else "ok"
    runs = Counter()
    batch = run(server, lambda row, ctx: runs.update("a") or one_call(row, ctx))
    assert (nonzero(batch.counts), outputs(batch), runs["a"]) == ({"retried": 1}, ["ok"], 1)


@pytest.mark.parametrize(
    ("reply", "settings", "stop_reason", "counts", "calls"),
    [
        (lambda call: error(401), {}, "fatal", {"pending": 30}, 1),
        (
            lambda call: "ok",
            {"limits": {"max_cost": 5.5 * CALL}},
            "max_cost",
            {"succeeded": 2, "pending": 28},
            5,
        ),
    ],
)
def test_a_dead_key_or_a_spent_budget_leaves_the_row_pending_whatever_the_agent_makes_of_it(
    server, reply, settings, stop_reason, counts, calls
):
    server.reply = reply
    batch = run(server, hides_errors, 30, concurrency=1, **settings)
    assert (batch.stop_reason, nonzero(batch.counts), len(server.calls)) == (stop_reason, counts, calls)
    server.reply = lambda call: "ok"
    assert outputs(run(server, hides_errors, 30)) == ["okok"] * 30
    assert len(server.calls) == (61 if stop_reason == "fatal" else 60)


def test_a_budget_holds_with_many_agents_at_once(server):
    batch = run(server, hides_errors, 200, limits={"max_cost": 50 * CALL})
    assert 45 <= len(server.calls) <= 50 and batch.summary["cost_usd"] == pytest.approx(
        len(server.calls) * CALL
    )
    assert set(outputs(batch)) <= {None, *(f"re: row {n}re: again" for n in range(200))}


def test_a_bound_or_spent_retries_fail_the_row_whatever_the_agent_makes_of_them(server):
    assert errors(run(server, hides_errors, task={"max_item_cost": 1.5 * CALL})) == {"Limit": 1}
    server.reply = lambda call: error(500)
    assert errors(run(server, hides_errors, batch="other")) == {"Server": 1} and len(server.calls) == 1 + 3


def test_a_result_made_of_an_error_or_half_a_reply_is_none(server):
    replies = {
        "row 0": lambda: error(400, "prompt is too long"),
        "row 1": lambda: Say("ha", is_cut=True),
        "row 2": lambda: completion("", "content_filter"),
    }
    server.reply = lambda call: replies.get(call.prompt, lambda: "ok")()

    def gives_up(row, ctx):
        return post(ctx, row["text"])[1]

    def goes_on(row, ctx):
        return gives_up(row, ctx) and say(ctx, "shorter")

    failed = {"TooLong": 1, "Truncated": 1, "Refused": 1}
    assert errors(run(server, gives_up, 3)) == failed
    edited = run(server, lambda row, ctx: gives_up(row, ctx).upper(), 3, redo=True)
    assert (errors(edited), edited.summary["replayed"]) == (failed, 2)
    assert outputs(run(server, goes_on, 3, batch="other")) == ["ok"] * 3
    assert outputs(run(server, lambda row, ctx: post(ctx, "row 1", max_tokens=1)[0], batch="label")) == [200]

    batch = run(server, gives_up, 3, {"idempotent": False}, batch="acts", fallback=[{"value": "none"}])
    assert errors(batch) == errors(batchrun.retry(batch)) == {"InDoubt": 3}


def test_an_agent_that_goes_round_the_gateway_is_told_of(server):
    assert "made no call through batchrun" in run(server, lambda row, ctx: "ok", 2).notes[-1]
    assert not run(server, lambda row, ctx: row["text"] == "row 0" or say(ctx, "hi"), 2, batch="other").notes


def test_a_broken_tool_call_reaches_the_agent_as_the_model_wrote_it(server):
    server.script(Say(calls=[("delete", '{"only": ')]))

    def agent(row, ctx):
        return json.loads(post(ctx, "hi")[1])["choices"][0]["message"]["tool_calls"][0]["function"]

    assert outputs(run(server, agent)) == [{"name": "delete", "arguments": '{"only": '}]


def test_a_streamed_call_of_a_custom_tool_is_a_good_reply_and_is_stored_whole(server):
    def piece(ending=None, **call):
        delta = {"tool_calls": [{"index": 0, **call}]}
        return {"choices": [{"index": 0, "delta": delta, "finish_reason": ending}]}

    first = piece(id="1", type="custom", custom={"name": "shell", "input": "ls "})
    server.reply = lambda call: call.stream([first, piece("tool_calls", custom={"input": "-l"}), "[DONE]"])
    batch = run(server, lambda row, ctx: post(ctx, "hi", stream=True)[0], breaker={"give_up": 0.2})
    assert (outputs(batch), len(server.calls)) == ([200], 1)
    assert '"input":"ls -l"' in outputs(run(server, lambda row, ctx: post(ctx, "hi")[1], redo=True))[0]


def test_ids_that_an_agent_makes_up_do_not_stop_a_replay_and_references_do(server):
    def ask_about(ctx, reference):
        session = ctx.api_key
        items = [
            {"id": session, "role": "user", "content": "hi"},
            {"type": "item_reference", "id": reference},
        ]
        return post(ctx, "", "/responses", input=items, client_metadata={"session": session})[0]

    run(server, lambda row, ctx: ask_about(ctx, "a"))
    batch = run(server, lambda row, ctx: [ask_about(ctx, "b"), ask_about(ctx, "a")], redo=True)
    assert (outputs(batch), batch.summary["replayed"]) == ([[200, 200]], 1)
    assert [call.body["input"][1]["id"] for call in server.calls] == ["a", "b"]


def test_an_error_that_the_agent_dies_of_is_the_rows_and_may_fall_back_on_another_model(server, backup):
    server.reply = lambda call: error(400, "prompt is too long")
    assert errors(run(server, one_call)) == {"TooLong": 1}
    batch = run(server, one_call, batch="other", fallback=[{"model": "large", "base_url": backup.url}])
    assert (outputs(batch), batch.summary["fallbacks"], len(server.calls)) == (["backup: row 0"], 1, 2)


@pytest.mark.parametrize("trouble", ["refused", "503"])
def test_an_outage_is_waited_out_by_agents_that_fill_every_slot(server, trouble):
    def reply(call):
        if len(server.calls) == 5 and trouble == "refused":
            threading.Thread(
                target=lambda: (server.stop(), threading.Timer(0.3, server.start).start())
            ).start()
        return error(503) if trouble == "503" and 5 <= len(server.calls) < 40 else "ok"

    server.reply = reply
    batch = run(server, hides_errors, 30, concurrency=4, breaker={"cooldown": 0.01}, retry={"wait": 0.01})
    assert outputs(batch) == ["okok"] * 30


def test_an_outage_that_lasts_stops_the_run(server):
    server.stop()
    batch = run(server, hides_errors, 30, breaker={"give_up": 0.2})
    assert (batch.stop_reason, nonzero(batch.counts)) == ("outage", {"pending": 30})


def test_an_agents_calls_are_spread_over_a_pool(server, backup):
    server.reply = lambda call: error(401)
    task = {"model": "m", "endpoints": [{"base_url": server.url}, {"base_url": backup.url}]}
    task["python"] = lambda row, ctx: [say(ctx, "a"), ctx.ask("b", "string")]
    batch = batchrun.run({"task": task}, rows(5))
    assert (nonzero(batch.counts), outputs(batch)[0]) == ({"succeeded": 5}, ["backup: a", "backup: b"])
    assert server.calls


def test_a_rejected_result_is_not_replayed_into(server):
    server.reply = lambda call: f"{call.prompt} {call.repeat}"

    def agent(row, ctx):
        first = say(ctx, "first")
        return ctx.ask("second") and first

    batch = run(server, agent, task={"check": lambda output: output == "first 2"})
    assert (outputs(batch), server.prompts) == (["first 2"], {"first": 2, "second": 2})


def test_a_crash_keeps_its_replies_unless_they_only_lead_to_it_again(server):
    server.reply = lambda call: "not a number" if call.repeat == 1 else "7"

    def agent(row, ctx):
        return int(one_call(row, ctx))

    assert errors(run(server, agent)) == {"ValueError": 1}
    assert outputs(run(server, one_call, redo=True)) == ["not a number"] and len(server.calls) == 1
    assert errors(batch := run(server, agent, redo=True)) == {"ValueError": 1} and len(server.calls) == 1
    assert outputs(batchrun.retry(batch)) == [7] and len(server.calls) == 2


def test_equal_requests_are_separate_calls_and_each_is_replayed(server):
    server.reply = lambda call: str(call.repeat)

    async def agent(row, ctx):
        asked = [ctx.ask("a") for _ in range(3)] + [asyncio.to_thread(say, ctx, "b") for _ in range(3)]
        return sorted(await asyncio.gather(*asked))

    async def edited(row, ctx):
        return "".join(await agent(row, ctx))

    assert outputs(run(server, agent, concurrency=1)) == [list("112233")]
    assert outputs(run(server, edited, redo=True)) == ["112233"] and len(server.calls) == 6


def test_a_stream_is_passed_on_as_it_comes_and_one_that_breaks_is_no_result(server):
    import openai

    first_token_arrived = threading.Event()

    async def reply(call):
        events, response = (
            call.events(Say("ab")),
            web.StreamResponse(headers={"Content-Type": "text/event-stream"}),
        )
        await response.prepare(call.request)
        await response.write(b"".join(map(framed, events[:2])))
        assert await asyncio.to_thread(first_token_arrived.wait, 60)
        await response.write(b"".join(map(framed, events[2:])) if call.repeat > 1 else b"")
        return response

    def agent(row, ctx):
        text, messages = "", [{"role": "user", "content": "hi"}]
        with openai.OpenAI(base_url=ctx.base_url, api_key=ctx.api_key) as client:
            for chunk in client.chat.completions.create(model="m", messages=messages, stream=True):
                first_token_arrived.set()
                text += chunk.choices[0].delta.content or ""
        return text

    server.reply = reply
    batch = run(server, agent)
    assert (outputs(batch), len(server.calls), batch.summary["tokens"]["output"]) == (["ab"], 2, 2)


def test_an_agent_that_hangs_up_and_asks_again_pays_once(server):
    import openai

    has_asked_again = threading.Event()

    async def reply(call):
        await asyncio.to_thread(has_asked_again.wait, 60)
        return "ok"

    def agent(row, ctx):
        with openai.OpenAI(base_url=ctx.base_url, api_key=ctx.api_key, max_retries=0) as client:
            request = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}
            with pytest.raises(openai.APITimeoutError):
                client.chat.completions.create(**request, timeout=0.2)
            post(ctx, "hi", "/files")  # By its end, the gateway has seen the first connection close.
            has_asked_again.set()
            return client.chat.completions.create(**request).choices[0].message.content

    server.reply = reply
    assert (outputs(run(server, agent)), len(server.calls)) == (["ok"], 1)


def test_a_blocking_client_in_async_code_is_an_error_and_no_hang(project, server):
    project.code("""
        import urllib.request
        from batchrun.engine import driver
        driver.GATEWAY_PATIENCE = 0.5

        async def task(row, ctx):
            urllib.request.urlopen(ctx.base_url)
    """)
    project.input(rows(1))
    project.job({"model": "m", "base_url": server.url})
    assert "the SDK's async client" in project.cli("run", code=2).stderr


class Team(pydantic.BaseModel):
    team: str


def asks(row, ctx):
    shaped = ctx.ask(row["text"], output={"team": ["a", "b"]}, system="Be brief.")
    return [ctx.ask("{{ text }}"), shaped, ctx.ask("class", Team).team, say(ctx, "direct")]


def test_ctx_ask_gives_text_a_shape_or_a_class_and_asks_again_for_a_bad_one(server):
    answers = {"row 0": ['{"team": "c"}', '{"team": "b"}'], "class": ['{"team": "x"}']}
    server.reply = lambda call: answers.get(call.prompt, [call.prompt])[call.repeat - 1]
    batch = run(server, asks, task={"params": {"temperature": 0}})
    assert outputs(batch) == [["{{ text }}", {"team": "b"}, "x", "direct"]]
    assert server.calls[0].messages[0]["content"].startswith("Be brief.") and server.calls[0].format
    assert [call.body.get("temperature") for call in server.calls] == [0, 0, 0, 0, None]
    assert batch.summary["cost_usd"] == pytest.approx(5 * CALL)


def test_a_function_may_catch_what_is_wrong_with_its_own_request(server):
    server.reply = lambda call: error(400, "prompt is too long") if call.prompt == "long" else "ok"

    def agent(row, ctx):
        try:
            return ctx.ask("long")
        except batchrun.Failure as failure:
            return [failure.type, ctx.ask("short")]

    assert outputs(run(server, agent)) == [["TooLong", "ok"]]


def test_a_step_inherits_the_address_and_shares_one_slot_with_prompts(server):
    steps = [
        {"name": "draft", "prompt": "{{ text }}"},
        {"name": "last", "model": "m", "python": lambda row, ctx: ctx.ask(ctx.steps["draft"])},
    ]
    job = {"task": {"model": "m", "base_url": server.url, "steps": steps}}
    assert outputs(batchrun.run(job, rows(5), concurrency=1)) == [f"re: re: row {n}" for n in range(5)]


@pytest.mark.parametrize(
    ("task", "problem"),
    [
        ({"python": lambda row: 1, "model": "ollama/m"}, "only through `ctx`"),
        ({"python": one_call, "base_url": "http://127.0.0.1:1"}, "task.base_url needs task.model"),
        ({"python": one_call, "model": "ollama/m", "cost": "output.usd"}, "batchrun counts the cost"),
        ({"python": one_call, "model": "ollama/m", "max_item_cost": 1}, "needs the price"),
        ({"command": "true", "cost": "result.usd"}, "Choose from: output"),
        ({"command": "true", "max_item_cost": 1}, "needs to know what is spent"),
    ],
)
def test_settings_that_cannot_work_are_refused(task, problem):
    with pytest.raises(batchrun.UsageError, match=problem):
        batchrun.run({"task": task}, rows(1))


def test_ctx_ask_with_no_model_stops_the_run():
    batch = batchrun.run(lambda row, ctx: ctx.ask("hi"), rows(3))
    assert nonzero(batch.counts) == {"pending": 3} and "Add `model:" in batch.summary["stop_message"]
