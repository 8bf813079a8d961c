"""A protocol with only the members that it must have."""

import pytest
from aiohttp import web
from model_server import ModelServer
from project import read_json_lines, rows

import batchrun
from batchrun.models.prices import Usage
from batchrun.models.providers import PROTOCOLS
from batchrun.models.wire import Wire

pytestmark = pytest.mark.usefixtures("project")


class Plain(Wire):
    path = "/ask"
    usage_field = "tokens"

    def request(self, system, messages, *, shares_system):
        return {**self.body, "rules": system, "question": messages[-1]["content"]}

    def read(self, body, reply):
        reply.text = body["answer"]
        return True

    def usage(self, usage, body):
        return Usage(*usage)


class PlainServer(ModelServer):
    def routes(self):
        async def ask(request):
            self.calls.append(body := await request.json())
            return web.json_response({"answer": f'{{"said": "{body["question"]}"}}', "tokens": [5, 1]})

        return [web.post("/v1/ask", ask)]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setitem(PROTOCOLS.built_in, "plain", f"{__name__}:Plain")
    made = PlainServer()
    yield made
    made.close()


def test_it_answers_rows_and_is_told_the_schema_in_words(server):
    task = server.task(protocol="plain", output={"said": "string"}, params={"max_tokens": 9})
    batch = batchrun.run({"task": task}, rows(2))
    outputs = [result["output"] for result in read_json_lines(batch.files["results"])]
    assert outputs == [{"said": "row 0"}, {"said": "row 1"}]
    assert batch.summary["tokens"] == {"input": 10, "output": 2, "cached": 0}
    assert server.calls[0]["max_tokens"] == 9 and "JSON Schema" in server.calls[0]["rules"]


def look_up(order: str):
    return order


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"protocol": "plane"}, "task.protocol cannot be 'plane'.*plain"),
        ({"stream": True}, "'plain' has no streaming"),
        ({"via": "batch"}, "'plain' has no batch API"),
        ({"tools": [{"python": look_up, "idempotent": True}]}, "'plain' takes no tools"),
    ],
)
def test_what_it_lacks_is_refused_before_any_call(server, settings, said):
    with pytest.raises(batchrun.UsageError, match=said):
        batchrun.run({"task": server.task(**{"protocol": "plain", **settings})}, rows(2))
    assert not server.calls
