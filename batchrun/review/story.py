"""What happened to one item."""

from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Any

from .. import jsontext
from ..job.values import show_duration
from ..policy.suggestions import suggestion
from ..text import one_line, plural, timestamp, usage_text
from .conversation import conversation, step_lines
from .provenance import task_text

if TYPE_CHECKING:
    from ..checkpoint.history import History

Story = dict[str, Any]


def _public(event: dict[str, Any]) -> dict[str, Any]:
    own = {name: value for name, value in event.items() if name not in ("id", "work_id", "at")}
    return {"at": timestamp(event["at"]), **own}


def event_line(event: dict[str, Any]) -> bytes:
    return jsontext.encode(_public(event)) + b"\n"


def story_of(history: "History", item: dict[str, Any]) -> Story:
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
        "steps": conversation(item, history.steps(item), history.actions(item)),
        "events": [_public(event) for event in history.events(item)],
        "model": task and task.model,
        "task": task and task.task,
    }


def tell(story: Story, *, brief: bool = False) -> Iterator[str]:
    def clipped(text: str) -> str:
        return one_line(text, 200) if brief else text.replace("\n", "\n    ")

    facts = [f"row {story['row']:,}", plural(story["attempts"], "attempt")]
    facts += [f"from fallback {story['fallback']}"] * bool(story["fallback"])
    yield f"{story['key']}: {story['status']} ({', '.join(facts)})"
    yield f"  Input   {clipped(jsontext.as_text(story['input']))}"
    if story["version"] and story["status"] != "pending" and not brief:
        yield f"  Task    {task_text(story)}"
    last_traceback = None
    for entry in sorted([*story["events"], *story["steps"]], key=lambda entry: entry["at"]):
        if "state" in entry:
            yield from (f"  {who:<7} {clipped(text)}" for who, text in step_lines(entry))
            continue
        when = "" if brief else f"{datetime.fromisoformat(entry['at']).astimezone():%Y-%m-%d %H:%M:%S}  "
        yield f"  {when}{clipped(sentence(entry))}"
        if entry["traceback"] and entry["traceback"] != last_traceback and not brief:
            last_traceback = entry["traceback"]
            yield from (f"      {line}" for line in entry["traceback"].splitlines())
    if story["tokens"]["input"] and not brief:
        yield f"  Tokens  {usage_text(story['tokens'], story['cost_usd'])}"
    if story["status"] in ("succeeded", "retried"):
        yield f"  Output  {clipped(jsontext.as_text(story['output']) or jsontext.dumps(story['output']))}"
    elif error := story["error"]:
        is_skip = story["status"] == "skipped"
        yield (
            f"  Reason  {clipped(error['message'])}"
            if is_skip
            else f"  Error   {error['type']}: {clipped(error['message'])}"
        )
        if not (is_skip or brief):
            yield f"  Next    {suggestion(error['type'])}"


def sentence(event: dict[str, Any]) -> str:
    who = "fallback " * (event["kind"] == "fallback") + event["step"]
    if event["kind"] == "fallback" or not event["error_type"]:
        return f"{who}: {event['action']}"
    attempt = f", attempt {event['attempt']}" if event["attempt"] else ""
    took = f" after {show_duration(event['seconds'])}" if event["seconds"] is not None else ""
    rule = f" [rule {event['rule']}]" if event["rule"] not in (None, "default") else ""
    return f"{who}{attempt}: {event['error_type']}{took}, so {event['action']}{rule}: {event['message']}"
