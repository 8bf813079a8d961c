"""Items' stories, cut down to what a page can hold."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .. import jsontext
from ..checkpoint.history import History
from ..review.conversation import step_lines
from ..review.provenance import task_text
from ..review.story import Story, sentence, story_of
from ..text import one_line, plural, usage_text
from .wording import clip

# In characters. The listed items share the page equally, so a few items are shown in more detail than many.
PAGE_TEXT = 3_000_000
LONGEST_VALUE = 4000
SHORTEST_CLIP = 120
MOST_LINES = 60


class Line(NamedTuple):
    who: str
    text: str


def items_at(history: History, rows: list[int]) -> dict[int, dict[str, Any]]:
    return {row: _item(history, history.row(row)[0], PAGE_TEXT // len(rows)) for row in rows}


def _item(history: History, record: dict[str, Any], room: int) -> dict[str, Any]:
    story = story_of(history, record)
    given = "\n".join(f"{name}: {jsontext.as_text(value)}" for name, value in story["input"].items())
    ending = _ending(story)
    lines = [Line("Input", given), *_middle(list(_happenings(story))), *ending]
    most = _value_limit([len(line.text) for line in lines], room)
    causes = [event for event in story["events"] if event["kind"] == "fallback"]
    values = [text for value in story["input"].values() if (text := jsontext.as_text(value)) != story["key"]]
    return {
        **{name: story[name] for name in ("row", "status", "attempts", "fallback")},
        "key": one_line(story["key"], 200),
        "kind": "fallback" if story["fallback"] else story["status"],
        "task": task_text(story) if story["version"] and story["status"] != "pending" else None,
        "seconds": record["seconds"],
        "usage": usage_text(story["tokens"], story["cost_usd"]) if story["tokens"]["input"] else None,
        "brief_input": one_line(" · ".join(filter(None, values)), 200),
        "brief_ending": one_line(ending[0].text, 200) if ending else "",
        "why_fallback": one_line("{error_type}: {message}".format(**causes[-1]), 200) if causes else "",
        "lines": [Line(who, clip(text, most)) for who, text in lines],
    }


def _happenings(story: Story) -> Iterator[Line]:
    last_traceback = None
    for entry in sorted([*story["events"], *story["steps"]], key=lambda entry: entry["at"]):
        if "state" in entry:
            yield from map(Line._make, step_lines(entry))
            continue
        yield Line(entry["kind"].capitalize(), sentence(entry))
        if entry["traceback"] and entry["traceback"] != last_traceback:
            last_traceback = entry["traceback"]
            yield Line("Traceback", last_traceback.rstrip())


def _ending(story: Story) -> list[Line]:
    if story["status"] == "pending":
        return []
    if story["status"] == "skipped":
        return [Line("Reason", story["error"]["message"])]
    if story["status"] == "failed":
        return [Line("Error", "{type}: {message}".format(**story["error"]))]
    return [Line("Output", jsontext.as_text(story["output"]) or jsontext.dumps(story["output"]))]


def _middle(lines: list[Line]) -> list[Line]:
    if len(lines) <= MOST_LINES:
        return lines
    half = MOST_LINES // 2
    return [*lines[:half], Line("…", f"{plural(len(lines) - 2 * half, 'line')} left out"), *lines[-half:]]


def _value_limit(lengths: list[int], room: int) -> int:
    """Only the longest values give way."""
    most = LONGEST_VALUE
    while most > SHORTEST_CLIP and sum(min(length, most) for length in lengths) > room:
        most = most * 4 // 5
    return most
