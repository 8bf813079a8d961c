"""An agent's tools on an MCP server that is reached over HTTP."""

import json

import pytest
from groups import with_sdks
from project import QUICK, nonzero, read_csv, rows
from protocols import use

import batchrun
from batchrun import UsageError

pytestmark = [pytest.mark.usefixtures("project"), with_sdks]
both_protocols = pytest.mark.parametrize("shop", [False, True], ids=["stateless", "sessions"], indirect=True)


@pytest.fixture
def shop(request, monkeypatch):
    from mcp_server import HttpMcpServer

    made = HttpMcpServer(has_sessions=getattr(request, "param", False))
    monkeypatch.setenv("SHOP", made.token)
    yield made
    made.close()


def run(server, shop, count=1, **entry):
    tools = [{"mcp": shop.url, "headers": {"X-Pass": "${SHOP}"}, **entry}]
    job = {"task": server.task(tools=tools), "retry": QUICK}
    return batchrun.run(job, rows(count), key="id", concurrency=1)


def is_stored(project, text):
    files = (path for path in project.folder.rglob("*") if path.is_file())
    return any(text.encode() in path.read_bytes() for path in files)


@both_protocols
def test_a_server_that_goes_down_and_restarts_loses_no_action_and_repeats_none(server, shop):
    def reply(call):
        turn = len(call.results)
        if turn == 1:
            shop.stop()
        elif turn == 2:
            shop.start()
        return [use("stock", item="socks"), use("order", item="socks"), use("order", item="socks"), "done"][
            turn
        ]

    server.reply = reply
    assert nonzero(run(server, shop).counts) == {"retried": 1}
    stock, down, ordered = server.calls[-1].results
    assert (stock, json.loads(down)["error_type"], ordered) == ("3 socks", "Connection", "ordered")
    assert shop.done == ["1 socks"] and shop.sessions == (2 if shop.has_sessions else 0)


@both_protocols
def test_an_action_that_is_cut_off_is_in_doubt_and_the_next_row_goes_on(server, shop):
    shop.after_action = lambda: len(shop.done) == 1 and shop.cut_connections()
    server.reply = lambda call: "done" if call.results else use("order", item=call.prompt)
    batch = batchrun.retry(run(server, shop, 2))
    assert [(row["_key"], row["_error_type"]) for row in read_csv(batch.files["failures"])] == [
        ("0", "InDoubt")
    ]
    assert shop.done == ["1 row 0", "1 row 1"]


def test_a_refused_token_stops_the_run_and_is_never_shown(project, server, shop, monkeypatch):
    def reply(call):
        shop.token = "another-one-42"
        return "done" if call.results else use("order", item="socks")

    server.reply = reply
    batch = run(server, shop, 3)
    assert (batch.stop_reason, nonzero(batch.counts)) == ("fatal", {"pending": 3})
    assert "HTTP 401: [redacted] is not known" in batch.summary["stop_message"]
    with pytest.raises(UsageError, match=r"HTTP 401: \[redacted\] is not known here.*`headers`"):
        batchrun.resume(batch)

    monkeypatch.setenv("SHOP", shop.token)
    assert batchrun.resume(batch).counts["pending"] == 0 and shop.done == ["1 socks"] * 3
    assert not is_stored(project, "open-sesame") and not is_stored(project, shop.token)


def test_approve_covers_a_servers_actions(server, shop):
    server.script(use("stock", item="a"), use("order", item="a"), use("order", item="b", count=9), "done")
    for typo, said in {"cuont > 5": "Did you mean 'count'", "row.txet": "Did you mean 'text'"}.items():
        with pytest.raises(UsageError, match=said):
            run(server, shop, approve=typo)
    assert not server.calls
    batch = run(server, shop, approve="count > 5")
    assert batch.summary["errors"][0]["message"] == 'it would call order({"item":"b","count":9})'
    assert shop.done == ["1 a"]
    batchrun.resume(batchrun.approve("0", batch))
    assert shop.done == ["1 a", "9 b"] and len(server.calls) == 4


def test_a_server_that_cannot_be_used_is_named_before_any_call(server, shop):
    def refusal(**entry):
        with pytest.raises(UsageError) as raised:
            run(server, shop, **entry)
        return str(raised.value)

    assert "HTTP 404" in refusal(mcp=f"{shop.url}/wrong")
    assert "UNSET is not set" in refusal(headers={"X-Pass": "${UNSET}"})
    assert "holds a credential" in refusal(headers={"Authorization": "Bearer abc"})
    assert "only for a server that is a command" in refusal(env=["SHOP"])
    assert "only for a server at a URL" in refusal(mcp=["shop-server"])
    assert "is '${SHOP}'; it must be a URL" in refusal(mcp="${SHOP}")
    assert "hunter2" not in refusal(mcp=shop.url.replace("//", "//me:hunter2@"))
    shop.stop()
    assert f"MCP server {shop.url}" in refusal() and not server.calls
