"""`task.messages`, and files of requests for OpenAI's batch API."""

import gzip
import json

import pytest
from model_server import error
from project import QUICK, read_json_lines
from protocols import use

HELLO = [{"role": "user", "content": "Hello"}]
TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello", "at": "noon"},
    {"role": "assistant", "content": [{"type": "text", "text": "Hi"}]},
    {"role": "user", "content": "{{ Bye }}"},
]


def conversations(project, server, *cells, task=None, **settings):
    project.input([{"id": str(n), "chat log": each} for n, each in enumerate(cells)])
    task = {"messages": "chat log", "model": "m", "base_url": server.url, **(task or {})}
    job = {"input": {"path": "in.csv", "key": "id"}, "task": task, "retry": QUICK, **settings}
    project.write("job.yaml", json.dumps(job))


def requests(project, *bodies, url="/v1/chat/completions"):
    lines = (
        {"custom_id": f"r{n}", "method": "POST", "url": url, "body": body} for n, body in enumerate(bodies)
    )
    project.write("requests.jsonl", "".join(json.dumps(line) + "\n" for line in lines))


def results(project):
    project.cli("export", "-o", "out.jsonl")
    return read_json_lines(project.folder / "out.jsonl")


@pytest.mark.parametrize("protocol", ["chat", "responses", "messages"])
def test_turns_are_sent_as_turns_and_replayed(project, server, protocol):
    conversations(project, server, json.dumps(TURNS), task={"protocol": protocol, "system": "You help."})
    project.run()
    (call,) = server.calls
    system = "You help.\n\nBe brief."
    assert call.messages[-3:] == [*HELLO, {"role": "assistant", "content": "Hi"}, TURNS[3]]
    match protocol:
        case "chat":
            assert call.messages[:-3] == [{"role": "system", "content": system}]
        case "responses":
            assert call.body["instructions"] == system
        case "messages":
            assert call.body["system"] == [{"type": "text", "text": system}]
    project.input([{"id": "0", "chat log": json.dumps(TURNS), "new": "column"}])
    assert project.run()["replayed"] == len(server.calls) == 1


def test_turns_as_pandas_and_people_write_them(project, server):
    turns = [{"role": "User ", "content": "It's me"}, {"role": "ASSISTANT", "content": "Hi"}]
    task = {"messages": "{{ (row['chat log']|from_json)[:-1] }}"}
    conversations(project, server, str(turns), json.dumps(turns), task=task)
    project.run()
    conversations(project, server, str(turns[:1]))
    project.run("--batch", "plain")
    assert [call.messages for call in server.calls] == [[{"role": "user", "content": "It's me"}]] * 3


def test_an_image_takes_the_protocol_s_form(project, server):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    conversations(
        project, server, json.dumps([{"role": "user", "content": [image]}]), task={"protocol": "messages"}
    )
    project.run()
    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    assert server.calls[0].messages == [{"role": "user", "content": [{"type": "image", "source": source}]}]


def test_bad_turns_fail_their_row_without_a_call(project, server):
    bad = {
        "Hello": "no list of turns in JSON",
        '{"role": "user"}': "no list of turns such as",
        "[]": "does not end with a user's turn",
        json.dumps(TURNS[:3]): "does not end with a user's turn",
        '[{"from": "human", "value": "Hi"}]': "turn 1 is",
        '[{"role": ["user"], "content": "Hi"}]': "turn 1 is",
        '[{"role": "user", "content": 5}]': "neither text nor",
        '[{"role": "user", "content": [5]}]': "has the part 5",
        json.dumps([*HELLO, {"role": "user", "content": " "}]): "turn 2 has no content",
        '[{"role": "tool", "content": "4", "tool_call_id": "a"}]': "protocol: chat",
    }
    conversations(project, server, *bad, "", task={"protocol": "messages"}, stop={"failure_rate": 1})
    project.run(code=1)
    *failed, blank = results(project)
    for line, said in zip(failed, bad.values(), strict=True):
        assert line["error"]["type"] == "BadRow" and said in line["error"]["message"]
    assert blank["status"] == "skipped" and not server.calls


def test_a_rejected_answer_and_a_fallback_go_on_from_the_turns(project, server, backup):
    server.reply = lambda call: "no" if call.repeat == 1 else error(400, "maximum context length exceeded")
    backup.reply = lambda call: '{"n": 1}'
    spare = {"model": "other", "base_url": backup.url}
    conversations(project, server, json.dumps(HELLO), task={"output": {"n": "integer"}}, fallback=[spare])
    project.run()
    assert [turn["role"] for turn in server.calls[1].messages] == ["system", "user", "assistant", "user"]
    assert backup.calls[0].messages[1:] == HELLO
    assert results(project)[0]["output"] == {"n": 1}


def test_an_agent_in_a_step_takes_a_list_of_turns(project, server):
    project.code("def look() -> str:\n    return 'seen'")
    server.script(use("look"), "Done.")
    project.write("in.jsonl", json.dumps({"id": 1, "chat": TURNS[1:3]}))
    step = {
        "name": "a",
        "messages": "{{ chat[:-1] }}",
        "tools": [{"python": "tasks.py:look", "idempotent": True}],
    }
    project.job({"model": "m", "base_url": server.url, "steps": [step]}, input={"path": "in.jsonl"})
    project.run()
    assert server.calls[0].messages == HELLO and server.calls[1].results == ["seen"]


def test_a_request_file_runs_as_it_is_and_nothing_in_it_is_dropped(project, server):
    plain = {"model": "org/m", "messages": HELLO}
    own = plain | {"temperature": 0.2, "max_tokens": 9, "response_format": {"type": "json_object"}}
    refused = {
        "'big'": {"model": "big"},
        "`tools`": {"tools": [{"type": "function"}]},
        "body.n is 3": {"n": 3},
        "`seed` differently": {"seed": 2},
    }
    requests(project, plain, own, *(plain | each for each in refused.values()))
    run = ("run", "requests.jsonl", "--base-url", server.url, "--set", "task.params.seed=1")
    project.cli(*run, "--set", "stop.failure_rate=1", code=1)
    assert sorted((call.body for call in server.calls), key=len) == [plain | {"seed": 1}, own | {"seed": 1}]
    lines = results(project)
    assert [(line["key"], line["output"]) for line in lines[:2]] == [("r0", "re: Hello"), ("r1", "re: Hello")]
    for line, said in zip(lines[2:], refused, strict=True):
        assert line["error"]["type"] == "BadRow" and said in line["error"]["message"]
    project.cli("retry", "--key", "r1", code=1)
    assert server.calls[2].body == own | {"seed": 1}


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("a.jsonl", lambda text: f"\r\n{text}".encode("utf-16")),
        ("a.JSONL.gz", lambda text: gzip.compress(text.replace("POST", "post").encode())),
    ],
)
def test_a_request_file_is_known_however_it_is_saved(project, server, name, saved):
    requests(project, {"model": "m", "messages": HELLO})
    project.write(name, saved((project.folder / "requests.jsonl").read_text()))
    project.cli("run", name, "--base-url", server.url)
    assert [(line["key"], line["output"]) for line in results(project)] == [("r0", "re: Hello")]


def test_a_job_file_runs_requests_for_the_responses_api(project, server):
    requests(project, {"model": "m", "input": "Hello", "instructions": "Be brief."}, url="/v1/responses")
    project.write(
        "job.yaml", json.dumps({"input": {"path": "requests.jsonl"}, "task": {"base_url": server.url}})
    )
    project.run()
    (call,) = server.calls
    assert (call.protocol, call.messages, call.body["instructions"]) == ("responses", HELLO, "Be brief.")
    assert results(project)[0]["key"] == "r0"


def test_a_request_for_another_api_is_refused(project, server):
    requests(project, {"model": "m", "input": "Hello"}, url="/v1/embeddings")
    project.cli("run", "requests.jsonl", "--base-url", server.url, code=1)
    assert "POST /v1/embeddings" in results(project)[0]["error"]["message"] and not server.calls
