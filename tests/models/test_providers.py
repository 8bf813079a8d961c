"""What differs from server to server: keys, headers, and the parts of a request that one refuses."""

import asyncio
import base64
import contextlib
import json
from pathlib import Path

import pytest
from aiohttp import web
from batch_server import BatchServer
from model_server import as_ollama, as_openai, error
from project import QUICK, nonzero, read_json_lines, rows
from protocols import PROTOCOLS, Say, use

import batchrun

pytestmark = pytest.mark.usefixtures("project")
TEAM, BUG = {"team": ["bug", "billing"]}, '{"team": "bug"}'
PNG = b"\x89PNG\r\n\x1a\n picture"


def run(server, data=3, settings=None, **task):
    job = {"task": server.task(**task), "retry": QUICK, "limits": {"concurrency": 1}, "name": "job"}
    return batchrun.run(job | (settings or {}), rows(data) if isinstance(data, int) else data)


def outcomes(batch):
    results = read_json_lines(batch.files["results"])
    return [
        result["error"]["type"] if result["status"] == "failed" else result["output"] for result in results
    ]


def is_stored(secret):
    return any(path.is_file() and secret.encode() in path.read_bytes() for path in Path().rglob("*"))


def look_up(order: str):
    return f"{order} is shipped"


TOOLS = [{"python": look_up, "idempotent": True}]


@pytest.mark.parametrize("stream", [False, True])
def test_a_model_without_reasoning_is_asked_for_it_once(server, stream):
    server.reply = lambda call: as_openai(call, "done" if call.results else use("look_up", order="A"))
    batch = run(server, protocol="responses", tools=TOOLS, stream=stream)
    assert nonzero(batch.counts) == {"succeeded": 3}
    assert ["include" in call.body for call in server.calls] == [True] + [False] * 6


@pytest.mark.parametrize(
    ("protocol", "refused", "asked"),
    [
        ("chat", ["json_schema"], ["json_schema", *["json_object"] * 3]),
        ("chat", ["json_schema", "json_object"], ["json_schema", "json_object", None, None, None]),
        ("messages", ["json_schema"], ["json_schema", None, None, None]),
        ("responses", ["json_schema"], ["json_schema", None, None, None]),
    ],
)
def test_a_refused_schema_is_stepped_down_from_and_the_request_stays_the_same(
    server, protocol, refused, asked
):
    refusal = {"message": "Unsupported value", "param": "response_format"}
    server.reply = lambda call: error(400, **refusal) if call.format.get("type") in refused else BUG
    assert nonzero(run(server, protocol=protocol, output=TEAM).counts) == {"succeeded": 3}
    assert [call.format.get("type") for call in server.calls] == asked
    assert json.dumps(server.calls[-1].body).count("JSON Schema") == 1

    again = run(server, [row | {"new": 1} for row in rows(3)], protocol=protocol, output=TEAM)
    assert (again.summary["replayed"], len(server.calls)) == (3, len(asked))


def test_one_rows_error_does_not_weaken_the_format_for_the_rest(server):
    server.reply = lambda call: error(400, "bad word: schema") if call.prompt == "row 1" else BUG
    assert outcomes(run(server, output=TEAM))[1] == "BadRequest"
    assert server.calls[-1].format["type"] == "json_schema"


def test_a_format_that_the_job_sets_is_left_alone(server):
    server.reply = lambda call: error(400, "no", param="response_format")
    batch = run(server, output=TEAM, params={"response_format": {"type": "mine"}})
    assert (batch.stop_reason, [call.format for call in server.calls]) == ("fatal", [{"type": "mine"}])


@pytest.mark.parametrize("model", ["m", "openrouter/a/m", "groq/m", "openai/m"])
def test_a_server_that_ignores_the_format_still_sees_the_schema(server, model):
    server.reply = lambda call: BUG if "billing" in json.dumps(call.messages) else "It is a bug."
    assert nonzero(run(server, model=model, output=TEAM, system="Sort it.").counts) == {"succeeded": 3}
    assert server.calls[0].messages[0]["content"].startswith("Sort it.")


@pytest.mark.parametrize("choice", ['5" disk', "two\nlines"])
def test_strict_mode_is_not_claimed_for_choices_that_it_refuses(server, choice):
    server.reply = lambda call: as_openai(call, json.dumps({"a": choice}))
    assert outcomes(run(server, 1, output={"a": [choice, "other"]})) == [{"a": choice}]
    assert len(server.calls) == 1


def test_a_server_that_refuses_stream_options_is_streamed_without_them(server):
    refusal = {"detail": [{"type": "extra_forbidden", "loc": ["body", "stream_options"]}]}
    server.reply = lambda call: (
        web.json_response(refusal, status=422) if "stream_options" in call.body else "ok"
    )
    assert (outcomes(run(server, stream=True)), len(server.calls)) == (["ok"] * 3, 4)


def test_a_batch_api_gets_requests_in_the_form_that_worked():
    submitted = []

    class Recording(BatchServer):
        def _result(self, entry):
            submitted.append(entry["body"]["response_format"]["type"])
            return super()._result(entry)

    with contextlib.closing(Recording()) as provider:
        provider.answer = lambda prompt: BUG
        provider.reply = lambda call: error(400, "no json_schema") if "json_schema" in call.format else BUG
        assert nonzero(run(provider, 6, via="batch", output=TEAM).counts) == {"succeeded": 6}
    assert submitted == ["json_object"] * 3


@pytest.mark.parametrize("model", ["ollama/m", "m"])
@pytest.mark.parametrize("stream", [False, True])
def test_ollama_refuses_a_prompt_that_it_would_cut(server, model, stream):
    server.reply = lambda call: as_ollama(call, Say("fine", thought="hm"))
    batch = run(server, [{"text": "long " * 50}, {"text": "short"}], model=model, stream=stream)
    assert outcomes(batch) == ["TooLong", "fine"]
    assert batch.summary["tokens"] == {"input": 10, "output": 2, "cached": 0}


@pytest.mark.parametrize("stream", [False, True])
def test_ollama_gets_tools_images_and_options_in_its_own_form(project, server, stream):
    server.script(use("look_up", order="A"), "done")
    task = {"params": {"max_tokens": 9, "num_ctx": 8192, "stop": "x"}, "tools": TOOLS, "stream": stream}
    batch = run(server, 1, model="ollama/m", attachments=[str(project.write("a.png", PNG))], **task)
    assert outcomes(batch) == ["done"]
    last = server.calls[-1]
    question, turn, result = last.messages
    assert (last.path, question["images"]) == ("/api/chat", [base64.b64encode(PNG).decode()])
    assert turn["tool_calls"][0]["function"] == {"name": "look_up", "arguments": {"order": "A"}}
    assert (result["tool_name"], result["content"]) == ("look_up", "A is shipped")
    assert last.body["options"].items() >= {"num_predict": 9, "num_ctx": 8192}.items()


def test_ollama_behind_a_gateway_with_only_v1_is_still_used(server):
    server.reply = lambda call: (
        as_ollama(call, Say("ok")) if call.protocol == "chat" else web.Response(status=404)
    )
    assert (outcomes(run(server, model="ollama/m")), len(server.calls)) == (["ok"] * 3, 4)


def test_a_model_that_ollama_lacks_stops_the_run(server):
    server.reply = lambda call: web.json_response({"error": "model 'm' not found"}, status=404)
    assert "ModelNotFound" in run(server, model="ollama/m").summary["stop_message"]
    assert len(server.calls) == 1


def test_gemini_gets_a_pdf_as_an_image_url(project, server):
    server.script("ok")
    run(server, 1, model="gemini/m", attachments=[str(project.write("a.pdf", b"%PDF-1.4"))])
    assert server.calls[0].prompt[0]["image_url"]["url"].startswith("data:application/pdf;base64,")


@pytest.mark.parametrize(("model", "expected"), [("openai/m", "BadRow"), ("openrouter/a/m", "ok")])
def test_a_pdfs_address_goes_only_where_chat_takes_one(server, model, expected):
    server.script("ok")
    data = [{"text": "see", "file": f"{server.url}/{path}"} for path in ("a.pdf?v=1", "pdf/2401.1")]
    assert outcomes(run(server, data, model=model, attachments="file")) == [expected] * 2
    assert [call.prompt[0]["type"] for call in server.calls] == (["file"] * 2 if expected == "ok" else [])


@pytest.mark.parametrize("protocol", ["messages", "responses"])
def test_an_address_that_shows_no_type_is_a_pdf_if_it_is_no_image(server, protocol):
    def reply(call):
        is_image, is_scan = "image" in call.prompt[0]["type"], "scan" in str(call.prompt)
        return "ok" if is_image == is_scan else error(400, "The file format is invalid or unsupported")

    server.reply = reply
    data = [{"text": "see", "file": f"{server.url}/{path}"} for path in ("doc/7", "scan/8", "get?f=a.pdf")]
    assert outcomes(run(server, data, protocol=protocol, attachments="file")) == ["ok"] * 3
    assert len(server.calls) == 4


@pytest.mark.parametrize("provider", ["groq", "together", "mistral", "xai"])
def test_a_preset_asks_for_its_key(provider):
    with pytest.raises(batchrun.UsageError, match=f"{provider.upper()}_API_KEY is not set"):
        batchrun.run({"task": {"prompt": "{{ text }}", "model": f"{provider}/m"}}, rows(1))


def test_azure_finds_its_address_and_key(server, monkeypatch):
    job = {"task": {"prompt": "{{ text }}", "model": "azure/mine", "params": {"max_tokens": 9}}}
    monkeypatch.delenv("AZURE_OPENAI_ENDPOINT", raising=False)
    with pytest.raises(batchrun.UsageError, match="AZURE_OPENAI_ENDPOINT is not set"):
        batchrun.run(job, rows(1))
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", server.url.removesuffix("v1"))
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "azure-key")
    batchrun.run(job, rows(1))
    (call,) = server.calls
    assert (call.path, call.headers["api-key"]) == ("/openai/v1/chat/completions", "azure-key")
    assert (call.body["model"], call.body["max_completion_tokens"]) == ("mine", 9)


def test_a_missing_model_says_how_to_send_its_whole_name(server):
    server.reply = lambda call: (
        "ok" if call.body["model"] == "openai/gpt-oss" else error(404, "no such model")
    )
    said = run(server, model="openai/gpt-oss").summary["stop_message"]
    assert "sent as 'gpt-oss'" in said and "`model: openai/openai/gpt-oss`" in said
    assert outcomes(run(server, model="openai/openai/gpt-oss")) == ["ok"] * 3


def test_headers_are_filled_in_never_stored_and_kept_from_other_servers(server, backup, monkeypatch):
    monkeypatch.setenv("TEAM", "blue-whales")
    monkeypatch.setenv("MY_KEY", "first-key")
    server.reply = lambda call: error(413, f"no room for {call.headers['X-Team']}")
    headers = {"X-Team": "team ${TEAM}", "X-Try": 2, "authorization": "Basic ${TEAM}"}
    spare = {"fallback": [{"model": "m", "base_url": backup.url}]}
    assert outcomes(run(server, 1, spare, headers=headers, api_key_env="MY_KEY")) == ["backup: row 0"]
    sent = server.calls[0].request.headers
    assert (sent["X-Team"], sent["X-Try"]) == ("team blue-whales", "2")
    assert sent.getall("Authorization") == ["Basic blue-whales"] and "X-Team" not in backup.calls[0].headers
    assert is_stored("no room for team [redacted]") and not is_stored("blue-whales")


@pytest.mark.parametrize(
    ("task", "said"),
    [
        ({"headers": {"X-Team": "${NO_SUCH_TEAM}"}}, "NO_SUCH_TEAM is not set"),
        ({"headers": {"X-Api-Key": "hunter2"}}, "holds a credential"),
        ({"headers": {"X-Team": "hunter2\nX: y"}}, "one line"),
        ({"headers": {"X-Team": "${a-b}"}}, "names no variable"),
        ({"headers": "X-Key: hunter2"}, "mapping"),
        ({"api_key_command": "no-such-program"}, "no executable"),
        ({"api_key_command": "true", "api_key_env": "HOME"}, "Keep one"),
    ],
)
def test_a_header_or_key_that_cannot_work_is_refused_unseen(server, task, said):
    with pytest.raises(batchrun.UsageError, match=said) as raised:
        run(server, **task)
    assert "hunter2" not in str(raised.value)


COUNTING = ["sh", "-c", "echo >> issued; printf 'pass%04d' $(wc -l < issued)"]


def issued():
    return len(Path("issued").read_text())


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_an_expired_token_is_renewed_once_for_all_the_calls_that_met_it(server, protocol):
    together = asyncio.Barrier(4)

    async def reply(call):
        token = call.headers["Authorization"].removeprefix("Bearer ")
        if token == "pass0001" and call.prompt != "row 0":
            await together.wait()
            return error(401, "expired")
        return error(400, f"not for {token}") if call.prompt == "row 4" else "ok"

    server.reply = reply
    batch = run(server, 5, {"limits": {"concurrency": 4}}, protocol=protocol, api_key_command=COUNTING)
    assert (nonzero(batch.counts), issued(), len(server.calls)) == ({"succeeded": 4, "failed": 1}, 2, 9)
    assert is_stored("not for [redacted]") and not is_stored("pass000")


def test_a_new_token_that_is_refused_too_stops_the_run(server):
    server.reply = lambda call: error(401)
    batch = run(server, api_key_command=COUNTING)
    assert (nonzero(batch.counts), issued(), len(server.calls)) == ({"pending": 3}, 2, 2)


@pytest.mark.parametrize(
    ("script", "said"), [("echo log in >&2; exit 1", "exit 1: log in"), ("true", "one line")]
)
def test_a_key_command_that_fails_stops_the_run_with_no_call(server, script, said):
    batch = run(server, api_key_command=["sh", "-c", script])
    assert (nonzero(batch.counts), server.calls) == ({"pending": 3}, [])
    assert said in batch.summary["stop_message"]


def test_a_passing_fault_that_names_the_grammar_does_not_weaken_the_format(server):
    server.reply = lambda call: error(500, "grammar worker crashed") if len(server.calls) == 1 else BUG
    run(server, output=TEAM)
    assert {call.format["type"] for call in server.calls} == {"json_schema"}


@pytest.mark.parametrize("status", [400, 401, 404])
def test_a_gateway_that_turns_out_to_front_ollama_costs_no_answer(server, status):
    server.reply = lambda call: (
        as_ollama(call, Say("ok")) if call.protocol == "chat" else web.Response(status=status)
    )
    assert (outcomes(run(server)), len(server.calls)) == (["ok"] * 3, 4)
