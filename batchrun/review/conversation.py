"""An item's steps, as a person would follow them."""

from collections.abc import Iterator
from typing import Any

from .. import jsontext
from .text import timestamp

_STATES = {"intended": "was begun, and not seen to end", "confirmed": "is confirmed to have happened"}


def conversation(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """An action is left out where its step, or the item itself, tells the same."""
    told = {record["name"].partition("#")[0] + "!" for record in records if not record["work_key"]}
    steps = []
    for record in records:
        if record["name"] in told or (record["kind"], record["state"]) == ("task", "done"):
            continue
        step = {name: record[name] for name in ("kind", "label", "state", "fallback")}
        step |= {name: jsontext.loads(record[name] or "null") for name in ("input", "output")}
        if step["kind"] in ("turn", "review"):
            step["output"].pop("messages", None)
        steps.append({"at": timestamp(record["at"]), **step})
    return steps


def step_lines(step: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Who speaks, and what they say."""
    kind, output = step["kind"], step["output"]
    if kind == "turn":
        who = "" if step["label"] == "task" else f"[{step['label']}] "
        if "prompt" in output:
            yield "Prompt", who + "\n".join(filter(None, [output["prompt"].strip(), output["briefing"]]))
        if output["text"]:
            yield "Model", who + output["text"]
        yield from (("Model", f"{who}calls {name}({arguments})") for _, name, arguments in output["calls"])
        return
    if step["state"] == "failed":
        result = "failed: {error_type}: {error}".format(**output)
    elif kind == "review":
        result = (
            "passes" if output["output"]["pass"] else f"asks for a revision: {output['output']['problems']}"
        )
    else:
        result = _STATES.get(step["state"]) or f"gave {jsontext.as_text(output) or jsontext.dumps(output)}"
    given = f"({jsontext.as_text(step['input'])})" if kind == "tool" else ""
    source = f" (from {step['fallback']})" if step["fallback"] and step["state"] != "failed" else ""
    name = "" if kind == "review" else f"{step['label']}{given} "
    yield {"tool": "Tool", "review": "Review"}.get(kind, "Step"), f"{name}{result}{source}"
