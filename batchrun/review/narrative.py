"""An item's story in words. The terminal and the report each only lay it out."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from .. import jsontext
from ..checkpoint.actions import ActionState
from ..events import EventKind
from ..job.values import show_duration
from ..text import one_line, usage_line
from .provenance import task_text
from .story import Story

# A longer list of fractions is taken for a vector.
MOST_NUMBERS = 100
_BINARY_DATA = re.compile(r"^GIT binary patch\n(?:(?!diff --git ).*\n)*", re.MULTILINE)
_STATES = {
    ActionState.INTENDED: "was begun, and not seen to end",
    ActionState.CONFIRMED: "is confirmed to have happened",
    ActionState.HELD: "was not done again without a person's word",
    ActionState.ASKED: "waits for approval",
    ActionState.WAIVED: "was not done again, by a person's word",
    ActionState.DECLINED: "is left undone, by a person's word",
}


class Line(NamedTuple):
    label: str
    text: str


class EventLine(NamedTuple):
    label: str
    text: str
    at: str
    # None also where it is the same as the last one.
    traceback: str | None


class Narrative(NamedTuple):
    # The task that gave the outcome.
    task: str | None
    # The steps and the events, in the order of time.
    lines: list[Line | EventLine]
    usage: Line | None
    # None while the item is pending.
    outcome: Line | None
    # What it has done in its workspace.
    changes: Line | None


def narrate(story: Story) -> Narrative:
    timed: list[tuple[str, Line | EventLine]] = [(line.at, line) for line in _event_lines(story["events"])]
    timed += [(step["at"], line) for step in story["steps"] for line in _step_lines(step)]
    lines = [line for _, line in sorted(timed, key=lambda entry: entry[0])]
    if story.get("by", "person") != "person":
        lines.append(Line("By", f"{story['by']}: a cascade's guess, which the job's model has not seen"))
    if "agreement" in story:
        lines.append(Line("Vote", f"agreement {story['agreement']:g}"))
    if story.get("replaced") is not None:
        lines.append(Line("Before", _shown(story["replaced"])))
    usage = usage_line(story["tokens"], story["cost_usd"])
    return Narrative(
        task=task_text(story) if story["version"] and story["status"] != "pending" else None,
        lines=lines,
        usage=Line(*usage) if usage else None,
        outcome=_outcome(story),
        changes=_changes(story),
    )


def _changes(story: Story) -> Line | None:
    if "patch" in story:
        patch = _BINARY_DATA.sub("(binary)\n", story["patch"])
        return Line("Patch", patch.removesuffix("\n") or "none: nothing was changed")
    if "files" in story:
        return Line("Files", "\n".join(story["files"]) or "none")
    return None


def _outcome(story: Story) -> Line | None:
    match story["status"]:
        case "pending":
            return None
        case "skipped":
            return Line("Reason", story["error"]["message"])
        case "failed":
            return Line("Error", "{type}: {message}".format(**story["error"]))
    return Line("Output", _shown(story["output"]))


def _shown(output: Any) -> str:
    """A blank or null output is given as JSON, so that it can be seen. A vector is cut short."""
    if type(output) is list and len(output) > MOST_NUMBERS and all(type(each) is float for each in output):
        return f"[{', '.join(map(str, output[:3]))}, ...] ({len(output):,} numbers)"
    return jsontext.as_text(output) or jsontext.dumps(output)


def _event_lines(events: list[dict[str, Any]]) -> Iterator[EventLine]:
    last_traceback = None
    for event in events:
        traceback = event["traceback"] if event["traceback"] != last_traceback else None
        last_traceback = traceback or last_traceback
        yield EventLine(event["kind"].capitalize(), _sentence(event), event["at"], traceback)


def _sentence(event: dict[str, Any]) -> str:
    step, action = event["step"], event["action"]
    if event["kind"] == EventKind.FALLBACK:
        return f"fallback {step}: {action}"
    if not event["error_type"]:
        return f"{step}: {action}" + (f"; it was {one_line(event['answer'], 300)}" if event["answer"] else "")
    if event["error_type"] == "NeedsApproval":
        return f"{step}: asks for approval: {event['message']}"
    attempt = f", attempt {event['attempt']}" if event["attempt"] else ""
    took = f" after {show_duration(event['seconds'])}" if event["seconds"] is not None else ""
    rule = f" [rule {event['rule']}]" if event["rule"] not in (None, "default") else ""
    answer = f"\nThe answer was: {one_line(event['answer'], 300)}" if event["answer"] else ""
    return f"{step}{attempt}: {event['error_type']}{took}, so {action}{rule}: {event['message']}{answer}"


def _step_lines(step: dict[str, Any]) -> list[Line]:
    match step["kind"]:
        case "turn":
            return list(_turn_lines(step["label"], step["output"]))
        case "review":
            return [Line("Review", _result(step))]
        case "sample":
            return [Line("Sample", _result(step))]
        case "tool":
            return [Line("Tool", f"{step['label']}({jsontext.as_text(step['input'])}) {_result(step)}")]
        case "step" if isinstance(step["input"], str):
            return [Line("Step", f"{step['label']}, {step['input']}, {_result(step)}")]
    return [Line("Step", f"{step['label']} {_result(step)}")]


def _turn_lines(label: str, turn: dict[str, Any]) -> Iterator[Line]:
    who = "" if label == "task" else f"[{label}] "
    if "prompt" in turn:
        yield Line("Prompt", who + "\n".join(filter(None, [turn["prompt"].strip(), turn["briefing"]])))
    if turn["text"]:
        yield Line("Model", who + turn["text"])
    for _, name, arguments in turn["calls"]:
        yield Line("Model", f"{who}calls {name}({arguments})")


def _result(step: dict[str, Any]) -> str:
    output = step["output"]
    if step["state"] == "failed":
        return "failed: {error_type}: {error}".format(**output)
    if step["kind"] == "review":
        review = output["output"]
        result = "passes" if review["pass"] else f"asks for a revision: {review['problems']}"
    else:
        result = _STATES.get(step["state"]) or f"gave {_shown(output)}"
    return f"{result} (from {step['fallback']})" if step["fallback"] else result
