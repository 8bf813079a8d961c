"""What happened to one item, as `show --json` gives it. narrative.py puts it into words."""

from typing import TYPE_CHECKING, Any

from .. import jsontext
from ..checkpoint.actions import Action, ActionState
from ..checkpoint.snapshots import Snapshot
from ..text import timestamp

if TYPE_CHECKING:
    from ..checkpoint.history import History

Story = dict[str, Any]
Record = dict[str, Any]


def _public(event: dict[str, Any]) -> dict[str, Any]:
    own = {name: value for name, value in event.items() if name not in ("id", "work_id", "at")}
    return {"at": timestamp(event["at"]), **own}


def event_line(event: dict[str, Any]) -> bytes:
    return jsontext.encode(_public(event)) + b"\n"


def story_of(history: History, item: dict[str, Any]) -> Story:
    task = history.task(item)
    return {
        **{name: item[name] for name in ("key", "row", "line", "status", "attempts", "fallback", "version")},
        "input": jsontext.loads(item["input"]) | jsontext.loads(item["ignored"] or "{}"),
        "output": jsontext.loads(item["output"] or "null"),
        "error": item["error_type"] and {"type": item["error_type"], "message": item["error"]},
        "tokens": {
            "input": item["input_tokens"],
            "output": item["output_tokens"],
            "cached": item["cached_tokens"],
        },
        "cost_usd": item["cost_usd"],
        "steps": _steps(item, history.steps(item), history.actions(item)),
        "events": [_public(event) for event in history.events(item)],
        "model": task and task.model,
        "task": task and task.task,
        **_answer(history, item),
        **({"agreement": item["agreement"]} if item["agreement"] else {}),
        **_workspace(history.snapshot(item)),
    }


def _answer(history: History, item: Record) -> Record:
    if item["guessed_by"]:
        return {"by": item["guessed_by"]}
    if not item["given_by"]:
        return {}
    return {"by": item["given_by"], "replaced": jsontext.loads(history.replaced_output(item) or "null")}


def _workspace(snapshot: Snapshot | None) -> Record:
    if not snapshot:
        return {}
    if snapshot.kind == "git":
        return {"patch": snapshot.content.decode(errors="replace")}
    from ..workspaces.empty import listing

    return {"files": listing(snapshot.content)}


def _steps(item: Record, steps: list[Record], actions: list[Record]) -> list[Record]:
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
        case ActionState.ASKED:
            return bool(item["error_type"] == "NeedsApproval" and action["kind"] == "tool")
        case ActionState.APPROVED | ActionState.DENIED:  # an event tells of it
            return False
        case ActionState.INTENDED | ActionState.DECLINED | ActionState.WAIVED:
            return True
    if action["kind"] == "task":
        return bool(action["state"] != ActionState.DONE or action["work_id"] != item["work_id"])
    return Action(**action).step_name not in told
