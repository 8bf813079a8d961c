"""An item's steps, as a person would follow them."""

from collections.abc import Iterator
from typing import Any

from .. import jsontext
from ..checkpoint.actions import Action, ActionState
from ..text import timestamp

Record = dict[str, Any]

_STATES = {
    ActionState.INTENDED: "was begun, and not seen to end",
    ActionState.CONFIRMED: "is confirmed to have happened",
    ActionState.HELD: "was not done again without a person's word",
    ActionState.WAIVED: "was not done again, by a person's word",
    ActionState.DECLINED: "is left undone, by a person's word",
}


def conversation(item: Record, steps: list[Record], actions: list[Record]) -> list[Record]:
    """The steps and the actions that are worth telling, in the order of time."""
    told = {step["name"].partition("#")[0] for step in steps}
    records = [*steps, *(action for action in actions if _adds_to(item, action, told))]
    found = []
    for record in sorted(records, key=lambda record: record["at"]):
        step = {name: record[name] for name in ("kind", "label", "state", "fallback")}
        step |= {name: jsontext.loads(record[name] or "null") for name in ("input", "output")}
        if step["kind"] in ("turn", "review"):
            step["output"].pop("messages", None)
        found.append({"at": timestamp(record["at"]), **step})
    return found


def _adds_to(item: Record, action: Record, told: set[str]) -> bool:
    """An action is left out where its step, or the item itself, tells the same."""
    match action["state"]:
        case ActionState.NOT_DONE:
            return False
        case ActionState.HELD:
            return bool(item["error_type"] == "Repeat")
        case ActionState.INTENDED | ActionState.DECLINED | ActionState.WAIVED:
            return True
    if action["kind"] == "task":
        return bool(action["state"] != ActionState.DONE or action["work_id"] != item["work_id"])
    return Action(**action).step_name not in told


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
