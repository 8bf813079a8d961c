"""The three wire protocols, checked against the official SDKs, and streams that go wrong."""

import asyncio
import base64
import functools
import json
import math
import types

import genai_prices
import pydantic
import pytest
from groups import with_sdks
from model_server import completion, error
from project import QUICK, nonzero, read_json_lines
from protocols import EVENTS, PROTOCOLS, Say, framed, sure, use

import batchrun
from batchrun.policy.rate_headers import allowances, retry_after

pytestmark = [pytest.mark.usefixtures("project"), with_sdks]
every_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)
TURN = Say("Let me look… é", [("look_up", {"order": "A-1"})], thought="hm, orders", tokens=(100, 7, 60))
PNG = b"\x89PNG\r\n\x1a\n picture"


def request_type(protocol):
    """What the SDKs declare that a request may hold."""
    import anthropic
    import openai

    return {
        "chat": openai.types.chat.completion_create_params.CompletionCreateParamsNonStreaming,
        "messages": anthropic.types.message_create_params.MessageCreateParamsNonStreaming,
        "responses": openai.types.responses.response_create_params.ResponseCreateParamsNonStreaming,
    }[protocol]


def look_up(order: str, brief: bool = False):
    """Find an order.

    Args:
        order: Its id.
    """
    return f"{order} is shipped"


def run(server, rows=({"text": "hi"},), retry=QUICK, **task):
    batch = batchrun.run({"task": server.task(**task), "retry": retry}, rows)
    return batch, read_json_lines(batch.files["results"])[0]


def agent(server, **task):
    return run(server, tools=[{"python": look_up, "idempotent": True}], **task)


def clients(server):
    import anthropic
    import openai

    options = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
    return openai.OpenAI(base_url=server.url, **options), anthropic.Anthropic(
        base_url=server.url[:-3], **options
    )


def creator(server, protocol):
    ours, theirs = clients(server)
    return {"chat": ours.chat.completions, "messages": theirs.messages, "responses": ours.responses}[protocol]


@every_protocol
def test_the_test_servers_replies_and_streams_parse_in_the_sdks(server, protocol):
    server.script(TURN)
    asked = {
        "model": "m",
        "input" if protocol == "responses" else "messages": [{"role": "user", "content": "hi"}],
    }
    asked |= {"max_tokens": 9} if protocol == "messages" else {}
    whole = creator(server, protocol).create(**asked)
    with creator(server, protocol).stream(**asked) as stream:
        final = {"chat": "completion", "messages": "message", "responses": "response"}[protocol]
        streamed = getattr(stream, f"get_final_{final}")()
    for reply in (whole, streamed):
        if protocol == "chat":
            message = reply.choices[0].message
            found = message.content, json.loads(message.tool_calls[0].function.arguments)
        elif protocol == "messages":
            found = reply.content[1].text, reply.content[2].input
        else:
            found = reply.output_text, json.loads(reply.output[2].arguments)
        assert found == (TURN.text, {"order": "A-1"})


def test_the_test_servers_logprobs_parse_in_the_sdk(server):
    server.script(sure({"topic": "billing"}, 0.5))
    turns = [{"role": "user", "content": "hi"}]
    chat = functools.partial(creator(server, "chat").create, model="m", messages=turns)
    response = creator(server, "responses").create(
        model="m", input=turns, include=["message.output_text.logprobs"]
    )
    for tokens in (chat(logprobs=True).choices[0].logprobs.content, response.output[0].content[0].logprobs):
        assert b"".join(bytes(token.bytes) for token in tokens) == b'{"topic": "billing"}'
        assert {token.token: token.logprob for token in tokens}["billing"] == math.log(0.5)
    assert chat().choices[0].logprobs is None


def declared(value):
    """The SDKs' types validate their lists lazily."""
    if isinstance(value, dict):
        return {name: declared(entry) for name, entry in value.items()}
    return value if isinstance(value, str) or not hasattr(value, "__iter__") else list(map(declared, value))


@every_protocol
def test_requests_are_what_the_sdks_declare_and_send(project, server, protocol):
    server.script(use("look_up", order="A-1"), '{"state": "shipped"}')
    files = [str(project.write("a.png", PNG)), str(project.write("b.pdf", b"%PDF-1.4"))]
    model = "anthropic/m" if protocol == "messages" else "openai/m"
    task = {
        "system": "Be brief.",
        "params": {"max_tokens": 50},
        "output": {"state": "string"},
        "attachments": files,
    }
    assert agent(server, protocol=protocol, model=model, **task)[1]["output"] == {"state": "shipped"}

    ours = server.calls[-1]
    assert "shipped" not in json.dumps(server.calls[0].body) and base64.b64encode(PNG).decode() in str(
        ours.body
    )
    assert ours.body.keys() & {"response_format", "output_config", "text"}
    assert declared(pydantic.TypeAdapter(request_type(protocol)).validate_python(ours.body)) == ours.body
    creator(server, protocol).create(**ours.body)
    assert (server.calls[-1].path, server.calls[-1].body) == (ours.path, ours.body)


@every_protocol
@pytest.mark.parametrize("stream", [False, True])
def test_the_providers_own_message_goes_back_unchanged(server, protocol, stream):
    server.script(TURN, Say("It is shipped.", tokens=(120, 5, 100)))
    batch, result = agent(server, protocol=protocol, stream=stream)

    first, second = server.calls
    body = first.whole(TURN)
    sent = {"chat": lambda: [body["choices"][0]["message"]], "responses": lambda: body["output"]}.get(
        protocol, lambda: [{"role": "assistant", "content": body["content"]}]
    )()
    assert second.messages[1:-1] == sent
    assert (second.results, second.body.get("stream", False)) == (["A-1 is shipped"], stream)
    assert (result["status"], result["output"]) == ("succeeded", "It is shipped.")
    assert batch.summary["tokens"] == {"input": 220, "output": 12, "cached": 160}


def test_a_tools_schema_comes_from_its_signature_and_docstring(server):
    agent(server)
    properties = {
        "order": {"type": "string", "description": "Its id."},
        "brief": {"type": "boolean", "default": False},
    }
    schema = {
        "type": "object",
        "properties": properties,
        "required": ["order"],
        "additionalProperties": False,
    }
    assert server.calls[0].body["tools"] == [
        {
            "type": "function",
            "function": {"name": "look_up", "description": "Find an order.", "parameters": schema},
        }
    ]


@every_protocol
@pytest.mark.parametrize("stream", [False, True])
def test_a_cut_off_turn_runs_none_of_its_tools(server, protocol, stream):
    server.script(Say("half", TURN.calls, is_cut=True))
    assert agent(server, protocol=protocol, stream=stream)[1]["error"]["type"] == "Truncated"
    assert len(server.calls) == 1


@every_protocol
@pytest.mark.parametrize("mishap", ["stall", "cut", "error"])
def test_after_a_broken_stream_finished_tools_stand_and_the_rest_is_not_streamed(server, protocol, mishap):
    looked = []

    def find():
        looked.append(1)
        return "found"

    async def reply(call):
        if not call.results:
            return use("find")
        if not call.body.get("stream"):
            return "whole"
        events = call.events(Say("half an answer", [("find", {})]))[:4]
        overloaded = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
        response = await call.stream(events + [overloaded] * (mishap == "error"))
        while mishap == "stall":
            await response.write(
                b": keep-alive\n\n" + framed({"type": "ping", "choices": [{"delta": {"content": ""}}]})
            )
            await asyncio.sleep(0.02)
        return response

    server.reply = reply
    tools = [{"python": find, "idempotent": True}]
    _, result = run(server, protocol=protocol, stream=True, idle_timeout=1, tools=tools)
    assert (result["status"], result["output"], looked) == ("retried", "whole", [1])
    assert [call.body.get("stream", False) for call in server.calls] == [True, True, False]
    assert "half" not in json.dumps(server.calls[-1].body)


def test_gemini_streams_calls_with_no_index_and_a_signature_of_its_own(server):
    def delta(**call):
        return {"choices": [{"delta": {"tool_calls": [call]}}]}

    signature = {"google": {"thought_signature": "sig"}}
    events = [delta(id="", function={"name": "look_up", "arguments": f'{{"order": "{n}"}}'}) for n in "AB"]
    events[1:1] = [delta(extra_content=signature)]
    server.reply = lambda call: (
        "ok" if call.results else call.stream([*events, {"choices": [{"finish_reason": "stop"}]}])
    )
    agent(server, stream=True)
    first, second = server.calls[1].messages[1]["tool_calls"]
    assert server.calls[1].results == ["A is shipped", "B is shipped"]
    assert first["extra_content"] == signature and "" != first["id"] != second["id"]


def test_anthropic_gets_its_key_a_cap_a_cache_mark_and_a_schema_without_bounds(server, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-ant-0123456789abcdef")
    server.reply = lambda call: '{"stars": 9}' if call.repeat == 1 else '```json\n{"stars": 4}\n```'
    output = {
        "type": "object",
        "properties": {"stars": {"type": "integer", "maximum": 5}},
        "required": ["stars"],
    }
    _, result = run(server, model="anthropic/m", api_key_env="MY_KEY", system="Rate it.", output=output)

    first, second = server.calls
    assert (first.path, first.headers["x-api-key"], first.body["max_tokens"]) == (
        "/v1/messages",
        "sk-ant-0123456789abcdef",
        16000,
    )
    assert (
        first.body["system"][0]["cache_control"] == {"type": "ephemeral"}
        and "cache_control" not in first.body
    )
    assert first.body["output_config"]["format"]["schema"]["properties"] == {"stars": {"type": "integer"}}
    assert "greater than the maximum of 5" in second.messages[-1]["content"]
    assert (result["status"], result["output"]) == ("retried", {"stars": 4})


def test_a_local_server_is_not_held_to_a_schema_while_it_has_tools(server):
    server.script('{"a": 1}')
    agent(server, model="llamacpp/m", output={"a": "integer"})
    assert (
        "response_format" not in server.calls[0].body
        and '"integer"' in server.calls[0].messages[0]["content"]
    )


@every_protocol
def test_an_error_before_the_stream_is_read_like_any_other(server, protocol):
    server.reply = lambda call: error(400, "prompt is too long")
    assert run(server, protocol=protocol, stream=True)[1]["error"]["type"] == "TooLong"


def test_a_changed_attachment_is_a_changed_row_and_only_images_and_pdfs_are_sent(project, server):
    for name, content in {"a.png": PNG, "b.png": PNG + b"b", "secret.png": b"password=hunter2"}.items():
        project.write(name, content)
    rows = [{"text": "see", "file": name} for name in ("a.png", "b.png", "secret.png", "gone.png", "")]
    server.reply = lambda call: "seen"
    batch, _ = run(server, rows, attachments="file")
    assert (nonzero(batch.counts), len(server.calls)) == ({"succeeded": 3, "failed": 2}, 3)
    run(server, rows, attachments="file")
    project.write("b.png", PNG + b"edited")
    project.write("gone.png", PNG + b"back")
    batch, _ = run(server, rows, attachments="file")
    assert (nonzero(batch.counts), len(server.calls)) == ({"succeeded": 4, "failed": 1}, 5)


@pytest.mark.parametrize(
    ("protocol", "fields", "expected"),
    [
        (
            "responses",
            {"status": "incomplete", "incomplete_details": {"reason": "max_messages"}},
            "Truncated",
        ),
        (
            "responses",
            {"status": "failed", "error": {"code": "invalid_image_url", "message": "no"}},
            "BadRequest",
        ),
        ("responses", {"status": "failed", "error": {"code": "bio_policy", "message": "no"}}, "Refused"),
        ("messages", {"stop_reason": "pause_turn"}, "Truncated"),
        ("chat", {"choices": [{"finish_reason": "model_length", "message": {"content": "ha"}}]}, "Truncated"),
    ],
)
def test_an_ending_that_would_only_repeat_is_paid_for_once(server, protocol, fields, expected):
    server.reply = lambda call: call.whole(Say("half")) | fields
    assert (run(server, protocol=protocol)[1]["error"]["type"], len(server.calls)) == (expected, 1)


def test_an_answer_that_the_server_aborted_is_no_result(server):
    server.reply = lambda call: completion("half", "abort") if call.repeat == 1 else "whole"
    assert run(server)[1]["output"] == "whole"


def test_a_refusal_in_the_middle_of_a_streamed_tool_call_is_a_refusal(server):
    def reply(call):
        events = call.events(use("look_up", order="A-1"))
        events[-2]["delta"]["stop_reason"] = "refusal"
        return call.stream(events[:3] + events[4:])

    server.reply = reply
    assert agent(server, protocol="messages", stream=True)[1]["error"]["type"] == "Refused"


def test_a_setting_that_anthropic_rejects_stops_the_run(server):
    server.reply = lambda call: error(400, "`temperature` is deprecated", type="invalid_request_error")
    batch, _ = run(server, [{"text": str(n)} for n in range(30)], protocol="messages")
    assert (nonzero(batch.counts), len(server.calls)) == ({"pending": 30}, 1)


@pytest.mark.parametrize(
    ("model", "context"),
    [
        ("openai/gpt-6-luna", {"service_tier": "priority"}),
        ("openai/gpt-6-luna", {"service_tier": "flex"}),
        ("anthropic/claude-opus-5-6", {"speed": "fast"}),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_call_costs_what_its_service_tier_does(server, model, context, stream):
    def reply(call):
        body = call.whole(Say("ok"))
        (body["usage"] if "speed" in context else body).update(context)
        events = [e if e == "[DONE]" else e | context for e in EVENTS[call.protocol](body)]
        return call.stream(events) if stream else body

    server.reply = reply
    provider, name = model.split("/")
    usage = genai_prices.Usage(input_tokens=10, output_tokens=2)
    usual, listed = (
        genai_prices.calc_price(usage, name, provider_id=provider, price_context=given).total_price
        for given in (None, context)
    )
    assert listed != usual
    assert run(server, model=model, stream=stream)[0].summary["cost_usd"] == pytest.approx(float(listed))


def closed(fields, **more):
    return {
        "type": "object",
        "properties": fields,
        "required": list(fields),
        "additionalProperties": False,
    } | more


@pytest.mark.parametrize(
    ("field", "is_strict"),
    [
        ({"type": "string", "format": "date", "pattern": "^2"}, True),
        ({"type": "array", "items": {"$ref": "#/$defs/word"}, "maxItems": 3}, True),
        ({"type": "array", "items": {"type": "string"}, "uniqueItems": True}, False),
        ({"type": "string", "format": "uri"}, False),
        ({"type": "string", "pattern": "^(?!x)"}, False),
        ({"$ref": "#/$defs/word", "description": "a word"}, False),
        ({"type": "integer", "enum": list(range(1001))}, False),
        (functools.reduce(lambda inner, _: closed({"a": inner}), range(10), {"type": "string"}), False),
    ],
)
def test_strict_mode_is_asked_for_only_where_openai_takes_it(server, field, is_strict):
    run(server, retry={"attempts": 1}, output=closed({"a": field}, **{"$defs": {"word": {"type": "string"}}}))
    assert server.calls[0].body["response_format"]["json_schema"]["strict"] is is_strict


@pytest.mark.parametrize(
    "output",
    [
        closed({f"f{n}": {"type": ["string", "null"]} for n in range(17)}),
        closed({f"f{n}": {"type": "string"} for n in range(25)}, required=[]),
        closed({"a": {"enum": [[1], [2]]}}),
    ],
)
def test_a_schema_that_anthropic_would_refuse_goes_in_the_prompt(server, output):
    run(server, retry={"attempts": 1}, model="anthropic/m", output=output)
    body = server.calls[0].body
    assert "output_config" not in body and "JSON Schema" in body["system"][0]["text"]


def test_an_mcp_schema_is_made_fit_to_send_and_only_the_server_judges_what_python_cannot():
    import mcp

    from batchrun.tasks.tools.mcp import McpTool

    def tool(**schema):
        return McpTool(
            types.SimpleNamespace(label="server"),
            mcp.types.Tool(name="t", input_schema={"type": "object", **schema}),
            True,
        )

    assert tool().spec.parameters == {"type": "object", "properties": {}}
    assert tool(properties={"a": {"pattern": r"\p{L}"}}).validated({"a": "é"}) == {"a": "é"}


def test_a_moment_that_a_server_names_is_read_on_its_clock():
    headers = {
        "date": "Thu, 01 Jan 2026 00:00:00 GMT",
        "retry-after": "Thu, 01 Jan 2026 00:00:07 GMT",
        "anthropic-ratelimit-requests-limit": "50",
        "anthropic-ratelimit-requests-remaining": "0",
        "anthropic-ratelimit-requests-reset": "2026-01-01T00:01:00Z",
    }
    for ours in (1.7e9, 1.8e9):
        assert (retry_after(headers, ours), allowances(headers, ours)[0].full_in) == (7, 60)
