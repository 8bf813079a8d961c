"""Items' stories, cut down to what a page can hold."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .. import jsontext
from ..checkpoint.history import History
from ..events import EventKind
from ..review.narrative import EventLine, Line, Narrative, narrate
from ..review.story import story_of
from ..text import one_line, plural
from .wording import clip

# In characters. The listed items share the page equally, so a few items are shown in more detail than many.
PAGE_TEXT = 3_000_000
SHORTEST_CLIP = 120


class Room(NamedTuple):
    """For one item: the characters in all and in one value, and the lines."""

    in_all: int
    longest: int = 4000
    lines: int = 60


# For an item that has a page to itself.
IN_FULL = Room(PAGE_TEXT, 200_000, 2000)


def items_at(history: History, rows: list[int]) -> dict[int, dict[str, Any]]:
    return {row: item_of(history, history.row(row)[0], Room(PAGE_TEXT // len(rows))) for row in rows}


def item_of(history: History, record: dict[str, Any], room: Room) -> dict[str, Any]:
    story = story_of(history, record)
    given = "\n".join(f"{name}: {jsontext.as_text(value)}" for name, value in story["input"].items())
    narrative = narrate(story)
    lines = [Line("Input", given), *_middle(list(_lines(narrative)), room.lines)]
    lines += filter(None, [narrative.outcome, narrative.changes])
    most = _value_limit([len(line.text) for line in lines], room)
    causes = [event for event in story["events"] if event["kind"] == EventKind.FALLBACK]
    return {
        **{name: story[name] for name in ("row", "status", "attempts", "fallback")},
        "key": one_line(story["key"], 200),
        "kind": "fallback" if story["fallback"] else story["status"],
        "is_guess": bool(record["guessed_by"]),
        "task": narrative.task,
        "seconds": record["seconds"],
        "usage": narrative.usage,
        "brief_input": brief_input(story["input"], story["key"]),
        "brief_ending": one_line(narrative.outcome.text, 200) if narrative.outcome else "",
        "why_fallback": one_line("{error_type}: {message}".format(**causes[-1]), 200) if causes else "",
        "lines": [Line(label, clip(text, most)) for label, text in lines],
    }


def brief_input(values: dict[str, Any], key: str) -> str:
    texts = map(jsontext.as_text, values.values())
    return one_line(" · ".join(text for text in texts if text and text != key), 200)


def _lines(narrative: Narrative) -> Iterator[Line]:
    for line in narrative.lines:
        yield Line(line.label, line.text)
        if isinstance(line, EventLine) and line.traceback:
            yield Line("Traceback", line.traceback.rstrip())


def _middle(lines: list[Line], most: int) -> list[Line]:
    if len(lines) <= most:
        return lines
    half = most // 2
    return [*lines[:half], Line("…", f"{plural(len(lines) - 2 * half, 'line')} left out"), *lines[-half:]]


def _value_limit(lengths: list[int], room: Room) -> int:
    """Only the longest values give way."""
    most = room.longest
    while most > SHORTEST_CLIP and sum(min(length, most) for length in lengths) > room.in_all:
        most = most * 4 // 5
    return most
