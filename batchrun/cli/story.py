"""An item's story, laid out for a terminal."""

from collections.abc import Iterator
from datetime import datetime

from .. import jsontext
from ..events import RowInFlight
from ..policy.suggestions import suggestion
from ..review.live import key_text, step_text
from ..review.narrative import EventLine, narrate
from ..review.story import Story
from ..text import one_line, plural

BRIEF_CHANGES = 40


def story_lines(story: Story, *, brief: bool = False) -> Iterator[str]:
    """A brief one has each value on one line, and leaves out the times, tracebacks, task and advice."""

    def clipped(text: str) -> str:
        return one_line(text, 200) if brief else text.replace("\n", "\n    ")

    def labelled(label: str, text: str) -> str:
        return f"  {label:<7} {clipped(text)}"

    task, lines, usage, outcome, changes = narrate(story)
    source = f", from fallback {story['fallback']}" if story["fallback"] else ""
    source += ", answered by a person" if story.get("by") == "person" else ""
    attempts = plural(story["attempts"], "attempt")
    key = key_text(story["key"])
    if in_flight := story.get("in_flight"):
        yield f"{key}: in flight (row {story['row']:,}, {step_text(RowInFlight(**in_flight))})"
    else:
        yield f"{key}: {story['status']} (row {story['row']:,}, {attempts}{source})"
    yield labelled("Input", jsontext.as_text(story["input"]))
    if task and not brief:
        yield labelled("Task", task)
    for line in lines:
        if not isinstance(line, EventLine):
            yield labelled(*line)
        elif brief:
            yield f"  {clipped(line.text)}"
        else:
            yield f"  {datetime.fromisoformat(line.at).astimezone():%Y-%m-%d %H:%M:%S}  {clipped(line.text)}"
            yield from (f"      {text}" for text in (line.traceback or "").splitlines())
    if usage and not brief:
        yield labelled(*usage)
    if outcome:
        yield labelled(*outcome)
    if changes:
        # A patch on one line would say nothing, and it is what `try` is run to see.
        rows = changes.text.split("\n")
        if brief and len(rows) > BRIEF_CHANGES:
            rows[BRIEF_CHANGES:] = [f"... and {plural(len(rows) - BRIEF_CHANGES, 'more line')}"]
        yield f"  {changes.label:<7} {rows[0]}"
        yield from (f"{'':10}{row}" for row in rows[1:])
    if story["status"] == "failed" and not (brief or in_flight):
        yield labelled("Next", suggestion(story["error"]["type"]))
