"""The rows that `retry` or `export` is asked for."""

import shlex
from collections.abc import Collection

from .. import jsontext
from ..checkpoint import outcomes, resolutions
from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint
from ..checkpoint.queue import Selection
from ..errors import ERROR_TYPES, Failure, UsageError, nearest
from ..exports import StoredResults
from ..job.jinja import NO_NUMBER
from ..job.row import Row
from ..job.templates import Condition
from .causes import cause_id

# Each is there with and without a leading underscore, unless a column has that name.
_FACTS = ("key", "row", "status", "attempts", "fallback", "error", "error_type", "step", "version")


def rows_where(db: Checkpoint, batch: StoredBatch, expression: str) -> set[int]:
    condition, results = Condition(expression, "--where"), StoredResults(db, batch)
    columns, giver = results.columns, results.giver()
    condition.check_columns({*columns.names, "output", "_by", *_FACTS, *(f"_{name}" for name in _FACTS)})
    chosen, problem = set(), None
    for result, cells in columns.beside(results):
        facts = {prefix + name: getattr(result, name) for name in _FACTS for prefix in ("", "_")}
        values = {**facts, "_by": giver(result), "output": jsontext.loads(result.output or "{}")}
        values |= {
            name: value
            for name, value in zip(columns.names, cells, strict=True)
            if name != "output" or value is not None
        }
        if "agreement" in results.extra and result.agreement is None:
            values["_agreement"] = NO_NUMBER
        try:
            if condition.holds(Row(values)):
                chosen.add(result.row)
        except Failure as failure:
            # A row with no output has none of its fields, and so does not match a test of them.
            problem = problem or (result.output and f"{failure.message} (key {result.key!r}).")
    if problem:
        raise UsageError(problem)
    return chosen


def rows_to_export(db: Checkpoint, batch: StoredBatch, expression: str | None) -> list[int] | None:
    return None if expression is None else sorted(rows_where(db, batch, expression))


def rows_with_cause(db: Checkpoint, batch: StoredBatch, causes: Collection[str]) -> set[int]:
    failed = outcomes.results(db, batch, "failed")
    chosen = {item.row for item in failed if cause_id(item.error_type or "", item.error or "") in causes}
    if not chosen:
        raise UsageError(
            f"No failed row has the cause {', '.join(causes)}. `batchrun failures` lists today's."
        )
    return chosen


def check_selection(db: Checkpoint, batch: StoredBatch, selection: Selection) -> None:
    can_run = outcomes.runnable_keys(db, batch, selection.keys) if selection.keys else {}
    for key in selection.keys:
        if key not in can_run:
            raise UsageError(
                f"Key {key!r} is not in batch {batch.name}. `batchrun failures` lists the failed ones."
            )
        if not can_run[key]:
            raise UsageError(f"Key {key!r} was turned away as the input was read. Fix its row and use `run`.")
    for target in resolutions.targets(db, batch, "key", selection.keys) if selection.keys else ():
        if target.given_by:
            raise UsageError(
                f"Key {target.key!r} has a person's answer, which no run replaces. To take it back first: "
                f"batchrun resolve {shlex.quote(target.key)} --undo"
            )
    present = [kind for kind, *_ in outcomes.commonest_errors(db, batch, -1)] if selection.errors else []
    for kind in selection.errors:
        if kind not in present and kind not in ERROR_TYPES and not kind.endswith(("Error", "Exception")):
            raise UsageError(
                f"--error {kind} is no error type. {nearest(kind, [*present, *sorted(ERROR_TYPES)])}"
            )
