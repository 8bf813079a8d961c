"""Half characters, NULs, NaN and huge integers, wherever they can come from."""

import json

import openpyxl
import pyarrow.parquet
import pytest
from aiohttp import web
from project import QUICK, nonzero, read_csv, read_json_lines, rows
from protocols import PROTOCOLS, Say

import batchrun

HUGE = 10**400
ODD = """
def task(row, ctx):
    sys.set_int_max_str_digits(0)
    half = "a\\ud800\\0"
    match row["text"]:
        case "half": return {half: 1}
        case "nan": return [float("nan")]
        case "endless": return 10**5000
        case "error": raise ValueError(half)
        case "skip": raise batchrun.Skip(half)
        case "step": return ctx.step(half, int) or ctx.step("name", lambda text: text, half)
    return {"same": row["text"], "id": row["id"]}
"""


def exported_everywhere(count):
    """The JSONL results, once every other format has been written and read back."""
    batch = batchrun.load()
    for name in ("out.csv", "out.tsv", "out.jsonl", "out.xlsx", "out.parquet"):
        batch.export(name)
    assert len(read_csv("out.csv")) == len(batch.to_pandas()) == count
    assert openpyxl.load_workbook("out.xlsx").active.max_row - 1 == count
    assert pyarrow.parquet.read_table("out.parquet").num_rows == count
    return read_json_lines("out.jsonl")


def test_in_rows_keys_outputs_and_errors(project):
    kept = [{"id": "a\0b", "text": "x\0y"}, {"id": "a\0c", "text": HUGE}, {"id": HUGE, "text": -(2**63)}]
    refused = [{"id": "1", "text": "\ud83d"}, {"id": "", "text": "no key"}]
    acted = [{"id": text, "text": text} for text in ("half", "nan", "endless", "error", "skip", "step")]
    lines = [*map(json.dumps, kept + refused + acted), '{"id": "3", "text": %s}' % ("9" * 5000)]
    project.write("in.jsonl", "\n".join(lines))
    project.code(ODD)
    project.job(input={"path": "in.jsonl"})
    project.run(code=1)
    for command in (["failures"], ["show", "error"], ["report"]):
        project.cli(*command)
    assert "no text" in project.cli("show", "\udcff", code=2).stderr

    results = exported_everywhere(len(lines))
    assert [result["output"] for result in results[:3]] == [{"same": r["text"], "id": r["id"]} for r in kept]
    errors = [result["error"] for result in results[3:]]
    assert [error["type"] for error in errors] == [
        *("BadRow", "BadRow", "Invalid", "Invalid", "Invalid", "ValueError", "Skip", "Invalid", "BadRow")
    ]
    assert "half of a character" in errors[0]["message"] and "is empty" in errors[1]["message"]
    assert errors[5]["message"] == "a\\ud800\0"


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("stream", [False, True])
def test_in_a_models_replies_counts_and_tool_arguments(project, server, protocol, stream):
    given = ["\ud83d", "a\0b", float("nan"), HUGE]

    def echo(value):
        return [value]

    async def reply(call):
        turn = Say("cut \ud83d\0", tokens=(HUGE, -5, 0))
        if not call.results:
            turn = Say(calls=[("echo", {"value": given[int(call.prompt[-1])]})])
        if not call.body.get("stream"):
            return turn
        events = (event if event == "[DONE]" else json.dumps(event) for event in call.events(turn))
        return web.Response(text="".join(f"data: {event}\n\n" for event in events))

    server.reply = reply
    task = server.task(protocol=protocol, stream=stream, tools=[{"python": echo, "idempotent": True}])
    batch = batchrun.run({"task": task, "retry": QUICK}, rows(4))
    assert nonzero(batch.counts) == {"retried" if stream else "succeeded": 4}
    assert {result["output"] for result in exported_everywhere(4)} == {"cut \ufffd\0"}
