"""Which rows changed status or output between two batches."""

import json
import textwrap
from collections.abc import Iterator
from typing import Any, Literal

from .. import jsontext
from ..checkpoint.batches import StoredBatch
from ..checkpoint.comparison import Outcome, differences
from ..checkpoint.database import open_checkpoint
from ..checkpoint.folder import JobFolder
from ..checkpoint.outcomes import results_by_version
from ..errors import UsageError
from ..sinks.results import FIELD_LIMIT
from ..text import one_line
from .locate import State, batches_of, locate
from .provenance import provenance, task_lines

LISTED = 50
Change = Literal["status", "output", "added", "removed"]
CHANGE_WORDS: dict[Change, str] = {
    "status": "changed status",
    "output": "changed output",
    "added": "added",
    "removed": "removed",
}


class Diff:
    """It holds one row's outputs at a time, however many rows have changed."""

    def __init__(self, first: str | None, second: str | None, state: State) -> None:
        """With one batch or none named, it is that or the latest against the one before."""
        self._folder, self._after = locate(second or first, state)
        if second:
            self._other_folder, self._before = locate(first, state)
        else:
            self._other_folder, self._before = self._folder, batch_before(self._folder, self._after)

    def rows(self, counts: dict[Change, int]) -> Iterator[dict[str, Any]]:
        """Each is counted in `counts` as it goes by."""
        with open_checkpoint(self._folder.checkpoint) as db:
            for key, *outcomes in differences(db, self._after, self._other_folder.checkpoint, self._before):
                was, now = map(_plain, outcomes)
                if _differ(was, now):  # The same fields in another order are the same output.
                    counts[change := _change(was, now)] += 1
                    yield {"key": key, "change": change, "before": was, "after": now}

    def _made_by(self) -> dict[str, Any]:
        return {
            "before": _made_by(self._other_folder, self._before),
            "after": _made_by(self._folder, self._after),
        }

    def json_pieces(self) -> Iterator[str]:
        """One JSON object, in pieces of whole lines."""
        counts = dict.fromkeys(CHANGE_WORDS, 0)
        names = {"before": self._before.name, "after": self._after.name}
        piece = json.dumps(names, indent=2).removesuffix("\n}") + ',\n  "rows": ['
        separator = ""
        for row in self.rows(counts):
            yield piece + separator
            piece, separator = textwrap.indent(json.dumps(row, indent=2), "    "), ","
        yield piece
        yield "  ]," + json.dumps({"counts": counts, "made_by": self._made_by()}, indent=2).removeprefix("{")

    def lines(self, width: int) -> Iterator[str]:
        counts, listed = dict.fromkeys(CHANGE_WORDS, 0), list[str]()
        for row in self.rows(counts):
            if len(listed) < LISTED:
                changes = _changes(row["before"], row["after"], width // 2 - 10)
                listed.append(f"{one_line(row['key'], 40)}: {'; '.join(changes)}")
        yield f"{self._before.name} -> {self._after.name}"
        for side, made_by in self._made_by().items():
            yield from (f"  {side.capitalize():<7}{line}" for line in task_lines(made_by))
        yield "  " + ", ".join(f"{count:,} {CHANGE_WORDS[change]}" for change, count in counts.items())
        yield from listed
        if rest := sum(counts.values()) - len(listed):
            yield f"... and {rest:,} more; --json lists them all."


def batch_before(folder: JobFolder, after: StoredBatch) -> StoredBatch:
    earlier = [batch for batch in batches_of(folder) if batch.used_at < after.used_at]
    if not earlier:
        raise UsageError(f"No batch of {folder.name} comes before {after.name}. Name two, as in `diff A B`.")
    # Against a night with no rows, every row would look new.
    return next((batch for batch in earlier if batch.layout.rows), earlier[0])


def _made_by(folder: JobFolder, batch: StoredBatch) -> dict[str, Any]:
    with open_checkpoint(folder.checkpoint) as db:
        return provenance(db, batch, sum(results_by_version(db, batch).values()))


def _differ(was: Any, now: Any) -> bool:
    """As JSON, because in Python 1 == True."""
    return jsontext.canonical(was) != jsontext.canonical(now)


def _plain(outcome: Outcome | None) -> dict[str, Any] | None:
    return (
        None if outcome is None else outcome._asdict() | {"output": jsontext.loads(outcome.output or "null")}
    )


def _change(was: dict[str, Any] | None, now: dict[str, Any] | None) -> Change:
    if not (was and now):
        return "removed" if was else "added"
    return "output" if (was["status"], was["error_type"]) == (now["status"], now["error_type"]) else "status"


def _changes(was: dict[str, Any] | None, now: dict[str, Any] | None, width: int) -> Iterator[str]:
    def status(outcome: dict[str, Any]) -> str:
        return (
            f"failed ({outcome['error_type']})" if outcome["status"] == "failed" else str(outcome["status"])
        )

    if not (was and now):
        yield f"added, {status(now)}" if now else "removed"
        return
    if status(was) != status(now):
        yield f"{status(was)} -> {status(now)}"
    old, new = was["output"], now["output"]
    fields = (
        {f"{name}: ": (old.get(name), new.get(name)) for name in old | new}
        if isinstance(old, dict) and isinstance(new, dict)
        else {"": (old, new)}
    )
    changed = [(name, pair) for name, pair in fields.items() if _differ(*pair)]
    for name, pair in changed[:FIELD_LIMIT]:
        yield name + " -> ".join(one_line(jsontext.dumps(value), width) for value in pair)
    if len(changed) > FIELD_LIMIT:
        yield f"and {len(changed) - FIELD_LIMIT:,} more"
