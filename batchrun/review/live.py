"""What a run that is under way is doing, for `status`, `show` and the live page, and how to word it."""

import math
import time
import unicodedata
from collections.abc import Sequence
from typing import Any

from ..checkpoint.folder import JobFolder
from ..checkpoint.live import StatusFile
from ..events import RowInFlight
from ..job.values import show_duration
from ..text import one_line

# A run that has not written its status for this many seconds is suspended or frozen.
SILENT_AFTER = 10.0
ROWS_LISTED = 5

Live = dict[str, Any]


def live_status(folder: JobFolder, batch: str) -> Live:
    """The fields that `status --json` adds. They are empty unless a run is at work on this batch.

    It reads two small files and not the checkpoint, so it may be called often.
    """
    written = StatusFile(folder).read()
    if not written or written["batch"] != batch:
        return {"in_flight": [], "waiting": None, "rate": None, "seconds_left": None, "stopping": False}
    since = max(time.time() - written["at"], 0)
    if since > SILENT_AFTER:
        silence = f"the run's process, which has stood still for {whole_seconds(since)}"
        written |= {"waiting": silence, "rate": 0.0, "seconds_left": None}
    rows = (RowInFlight(*row) for row in written["in_flight"])
    return {
        "in_flight": [row._asdict() | {"seconds": round(row.seconds + since, 3)} for row in rows],
        **{name: written[name] for name in ("waiting", "rate", "seconds_left", "stopping")},
    }


def live_totals(folder: JobFolder, batch: str) -> Live:
    """The summary's `counts` and `cost_usd` as a run has them, which saves reading every row. Else empty."""
    written = StatusFile(folder).read()
    if not written or written["batch"] != batch:
        return {}
    return {name: written[name] for name in ("counts", "cost_usd")}


def rate_text(rate: float) -> str:
    if rate >= 1:
        return f"{rate:,.{0 if rate >= 100 else 1}f} rows/s"
    return f"{rate * 60:.1f} rows/min" if rate * 60 >= 1 else f"{rate * 3600:.1f} rows/h"


def pace_text(rate: float, seconds_left: float | None) -> str:
    left = "time left unknown" if seconds_left is None else f"{whole_seconds(seconds_left)} left"
    return f"{rate_text(rate)}, {left}" if rate else left


def step_text(row: RowInFlight) -> str:
    return f"{one_line(row.step, 24)}, {'waiting, ' if row.waiting else ''}{whole_seconds(row.seconds)}"


def row_text(row: RowInFlight, width: int) -> str:
    """A long key loses its middle, since paths and addresses differ at their ends."""
    step = step_text(row)
    room = max(width - _columns(step) - 3, 12)
    key = key_text(row.key if len(row.key) <= 2 * room else row.key[:room] + row.key[-room:])
    shown, kept = key, (room - 3) // 2
    while _columns(shown) > room:
        shown, kept = f"{key[:kept]}...{key[-kept:]}", kept - 1
    return f"{shown} ({step})"


def key_text(key: str) -> str:
    """On one line, and with no character that turns round the text after it."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in key)


def _columns(text: str) -> int:
    """On a terminal, where a character of Chinese or Japanese takes two."""
    return sum(2 if unicodedata.east_asian_width(character) in ("W", "F") else 1 for character in text)


def rows_text(rows: Sequence[RowInFlight], width: int) -> str:
    """One line with as many of the oldest as fit."""
    line = f"{len(rows):,} in flight: "
    room = width - len(line) - len(", ...")
    named: list[str] = []
    for row in rows[:ROWS_LISTED]:
        text = row_text(row, room)
        if named and _columns(", ".join([*named, text])) > room:
            break
        named.append(text)
    return line + ", ".join(named if len(named) == len(rows) else [*named, "..."])


def live_lines(live: Live, width: int) -> dict[str, list[str]]:
    """By label."""
    if live.get("rate") is None:
        return {}
    rows = [row_text(RowInFlight(**row), width) for row in live["in_flight"][:ROWS_LISTED]]
    if rest := len(live["in_flight"]) - len(rows):
        rows.append(f"... and {rest:,} more")
    return {
        "Pace": [pace_text(live["rate"], live["seconds_left"])],
        "Waiting": [live["waiting"]] if live["waiting"] else [],
        "In flight": rows,
    }


def whole_seconds(seconds: float) -> str:
    return show_duration(max(math.ceil(seconds), 1))
