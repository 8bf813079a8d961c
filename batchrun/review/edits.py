"""`retry --from`: match an edited failure file with its batch, and see what a person changed."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from .. import jsontext
from ..checkpoint import outcomes
from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint
from ..checkpoint.fixes import Edits, Fix
from ..errors import PERSON_TYPES, UsageError
from ..job.input_settings import InputSettings
from ..job.row import Row, find_column
from ..sinks.failures import failure_names
from ..sinks.results import Result
from ..sinks.spreadsheets import unescaped
from ..sources.mangling import Originals, looks_mangled
from ..sources.registry import copy_input
from ..text import one_line, plural

_PLAIN_KEY = re.compile(r"[1-9]\d{0,10}|[A-Za-z]{1,2}[-_]?\d+")


def read_edits(
    db: Checkpoint, batch: StoredBatch, path: Path, settings: InputSettings, *, as_typed: bool
) -> Edits:
    edits, items, seen, settled = Edits(), _Items(db, batch), dict[int, int](), 0
    for line, cells in _lines(path, settings):
        item = items.match(cells, f"{path}, line {line}")
        if seen.setdefault(item.row, line) != line:
            raise UsageError(
                f"{path}: lines {seen[item.row]} and {line} are both for {item.key!r}. Keep one."
            )
        if item.status not in ("failed", "pending"):
            settled += 1
        elif item.error_type in PERSON_TYPES:
            ways = (
                "`approve` or `deny`" if item.error_type == "NeedsApproval" else "`resolve` or `retry --key`"
            )
            edits.notes.append(f"{item.key}: left out, as it is {item.error_type}. Use {ways}.")
        else:
            _compare(item, cells, batch, edits, as_typed)
    if settled:
        edits.notes.append(f"{plural(settled, 'row')} of {path.name} left out: no longer failed.")
    return edits


def _lines(path: Path, settings: InputSettings) -> Iterator[tuple[int, Row]]:
    with copy_input(path, settings, path.parent) as (source, copy):
        layout, records = source.read(copy, settings)
        for line, cells, _, problem in records:
            if problem:
                raise UsageError(f"{path}, line {line}: {problem}. Fix that line; nothing was run.")
            if not find_column("_key", layout.columns):
                raise UsageError(f"{path} has no `_key` column. Start from a batch's failures.csv.")
            yield (
                line,
                Row({unescaped(name): unescaped(jsontext.as_text(cell)) for name, cell in cells.items()}),
            )


class _Items:
    def __init__(self, db: Checkpoint, batch: StoredBatch) -> None:
        self._db, self._batch = db, batch

    @cached_property
    def _rows_by_key(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for result in outcomes.results(self._db, self._batch):
            found[result.key].append(result.row)
        return found

    @cached_property
    def _fragile_keys(self) -> Originals:
        """Of failed items. Plain short numbers and words come through any spreadsheet."""
        failed = outcomes.results(self._db, self._batch, "failed")
        return Originals(item.key for item in failed if not _PLAIN_KEY.fullmatch(item.key))

    def match(self, cells: Row, place: str) -> Result:
        """`_row` tells apart keys that a spreadsheet has made the same, as it does 7 and 007."""
        key, row = cells["_key"].strip(), cells.get("_row", "").strip()
        item = (
            outcomes.result_at(self._db, self._batch, int(row)) if row.isdecimal() and len(row) < 12 else None
        )
        if item and (item.key == key or looks_mangled(item.key, key)):
            return item
        rows = self._rows_by_key.get(key, [])
        alike = self._fragile_keys.behind(key)
        if len(rows) == 1 and not alike and (item := outcomes.result_at(self._db, self._batch, rows[0])):
            return item
        if alike or rows:
            raise UsageError(
                f"{place}: _key {key!r} could stand for {alike or key!r}, and _row does not say "
                "which row is meant. Start again from this batch's failures.csv, and keep _key and "
                "_row as they are."
            )
        raise UsageError(
            f"{place}: _key {key!r} is not in batch {self._batch.name}. Name the batch that the file is from."
        )


def _compare(item: Result, cells: Row, batch: StoredBatch, edits: Edits, as_typed: bool) -> None:
    values, fixed, changes = item.input_values(), jsontext.loads(item.input), []
    for column, name in zip(batch.layout.columns, failure_names(batch.layout), strict=True):
        was, now = jsontext.as_text(values.get(column)), cells.get(name)
        if now is None or now.splitlines() == was.splitlines():
            continue
        change = f"{column}: {one_line(repr(was), 80)} -> {one_line(repr(now), 80)}"
        if find_column(column, batch.layout.hidden):
            edits.notes.append(f"{item.key}: {change} is not applied: input.ignore hides it from the task.")
        elif not as_typed and looks_mangled(was, now):
            edits.notes.append(
                f"{item.key}: {change} looks like a spreadsheet's doing, so is not applied (see --as-typed)."
            )
        else:
            fixed[column] = _typed(now, values.get(column, ""))
            changes.append(change)
    edits.notes += (f"{item.key}: {change}" for change in changes)
    if changes:
        if batch.layout.has_text_cells:  # A row that was too short gets its missing cells.
            shown = [name for name in batch.layout.columns if not find_column(name, batch.layout.hidden)]
            fixed = dict.fromkeys(shown, "") | fixed
        edits.fixes.append(Fix(item.row, item.key, jsontext.dumps(fixed), changes))
    if changes or item.step != "input":
        edits.rows.append(item.row)
    else:
        edits.notes.append(f"{item.key}: left out, as it could not be read and is not edited.")


def _typed(cell: str, was: Any) -> Any:
    """Where JSON input held a number, a list or the like, so does the fix."""
    if not isinstance(was, str):
        with contextlib.suppress(ValueError, RecursionError):
            return jsontext.loads(cell.lower() if cell in ("TRUE", "FALSE") else cell or "null")
    return cell
