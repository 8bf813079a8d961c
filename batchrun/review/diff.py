"""Which rows changed status or output between two batches."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from .. import jsontext
from ..checkpoint.batches import StoredBatch
from ..checkpoint.comparison import Outcome, differences
from ..checkpoint.database import open_checkpoint
from ..checkpoint.folder import JobFolder
from ..checkpoint.outcomes import results_by_version
from ..errors import UsageError
from ..text import one_line
from .locate import State, batches_of, locate
from .provenance import provenance, task_lines

LISTED = 50


def compare(first: str | None, second: str | None, state: State, most: int | None) -> dict[str, Any]:
    """With one batch or none named, it is that or the latest against the one before."""
    folder, after = locate(second or first, state)
    if second:
        other, before = locate(first, state)
    else:
        earlier = [batch for batch in batches_of(folder) if batch.used_at < after.used_at]
        if not earlier:
            raise UsageError(
                f"No batch of {folder.name} comes before {after.name}. Name two, as in `diff A B`."
            )
        # Against a night with no rows, every row would look new.
        other, before = folder, next((batch for batch in earlier if batch.layout.rows), earlier[0])
    counts, rows = Counter(dict.fromkeys(("status", "output", "added", "removed"), 0)), []
    with open_checkpoint(folder.checkpoint) as db:
        for key, *outcomes in differences(db, after, other.checkpoint, before):
            was, now = map(_plain, outcomes)
            if _differ(was, now):  # the same fields in another order are the same output
                counts[change := _change(was, now)] += 1
                if most is None or counts.total() <= most:
                    rows.append({"key": key, "change": change, "before": was, "after": now})
    made_by = {"before": _made_by(other, before), "after": _made_by(folder, after)}
    return {
        "before": before.name,
        "after": after.name,
        "counts": dict(counts),
        "rows": rows,
        "made_by": made_by,
    }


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


def _change(was: dict[str, Any] | None, now: dict[str, Any] | None) -> str:
    if not (was and now):
        return "removed" if was else "added"
    return "output" if (was["status"], was["error_type"]) == (now["status"], now["error_type"]) else "status"


def diff_lines(diff: dict[str, Any], width: int) -> Iterator[str]:
    counts = diff["counts"]
    yield f"{diff['before']} -> {diff['after']}"
    for side, made_by in diff["made_by"].items():
        yield from (f"  {side.capitalize():<7}{line}" for line in task_lines(made_by))
    names = {"status": "changed status", "output": "changed output"}
    yield "  " + ", ".join(f"{count:,} {names.get(change, change)}" for change, count in counts.items())
    for row in diff["rows"]:
        yield (
            f"{one_line(row['key'], 40)}: {'; '.join(_changes(row['before'], row['after'], width // 2 - 10))}"
        )
    if (rest := sum(counts.values()) - len(diff["rows"])) > 0:
        yield f"... and {rest:,} more; --json lists them all."


def _changes(was: dict[str, Any] | None, now: dict[str, Any] | None, width: int) -> Iterator[str]:
    def status(outcome: dict[str, Any]) -> str:
        return str(outcome["status"] + f" ({outcome['error_type']})" * (outcome["status"] == "failed"))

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
    for name, pair in fields.items():
        if _differ(*pair):
            yield name + " -> ".join(one_line(jsontext.dumps(value), width) for value in pair)
