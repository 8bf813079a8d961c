"""Match a file that a person has edited with its batch, and see which cells they have changed.

It is a batch's failures.csv, a sheet from `export --where`, or a list that they have written themselves.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from .. import jsontext
from ..checkpoint import outcomes
from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint
from ..errors import UsageError
from ..exports import StoredResults
from ..job.input_settings import InputSettings
from ..job.row import Row, find_column
from ..job.values import check
from ..sinks.failures import FAILURE_COLUMNS, REJECTED_COLUMN, failure_cells, failure_names
from ..sinks.results import Result
from ..sinks.spreadsheets import cut_to_cell, unescaped
from ..sources.likeness import plain_spelling
from ..sources.mangling import Originals, looks_mangled, may_be_mangled
from ..sources.registry import copy_input
from ..stamps import Stamp, Stamper, answer_digest
from ..text import one_line, plural

_PLAIN_KEY = re.compile(r"[1-9]\d{0,10}|[A-Za-z]{1,2}[-_]?\d+")
_MATCHING_COLUMNS = ("_key", "_row", "_stamp")
READING_KEYS = ("encoding", "delimiter", "sheet", "header_line", "header_rows")


def take_reading(settings: dict[str, Any], edited: object) -> InputSettings:
    """Remove the settings that say how an edited file is read, if there is such a file."""
    given = {
        name: settings.pop(f"input.{name}") for name in READING_KEYS if edited and f"input.{name}" in settings
    }
    reading: InputSettings = check(InputSettings, given, "input")
    return reading


class CellChange(NamedTuple):
    # The input's column or the output's field. None stands for the whole output.
    of: str | None
    was: str
    now: str

    def __str__(self) -> str:
        name = "output" if self.of is None else self.of
        return f"{name}: {one_line(repr(self.was), 80)} -> {one_line(repr(self.now), 80)}"

    @property
    def looks_mangled(self) -> bool:
        return looks_mangled(self.was, self.now)

    @property
    def is_deliberate(self) -> bool:
        return not may_be_mangled(self.was, self.now)

    @property
    def mangled_note(self) -> str:
        return f"{self} looks like a spreadsheet's doing, so is not applied (see --as-typed)."


@dataclass
class EditedRow:
    """The cells of a line that differ from the row as it is now."""

    line: int
    item: Result
    stamp: Stamp | None
    inputs: list[CellChange]
    answers: list[CellChange]
    # A `_status` that the row has never had.
    status: str | None = None
    # Since the export. Only a stamp can tell.
    has_new_input: bool = False
    has_new_answer: bool = False


class EditedFile:
    def __init__(self, db: Checkpoint, batch: StoredBatch, path: Path, settings: InputSettings) -> None:
        self._db, self._batch, self._path, self._settings = db, batch, path, settings
        self._columns, self._stamper = StoredResults(db, batch, rows=()).columns, Stamper(db, batch)
        # By the name that each has in the file: the input's columns, and the output's fields.
        self._inputs: dict[str, str] = {}
        self._answers: dict[str, str | None] = {}
        # For each column that no command reads, how many rows have something new in it.
        self._unread = Counter[str]()
        self.is_failure_file = False

    def rows(self, status: str | None = None) -> Iterator[EditedRow]:
        """`status` is that of the rows which the file is expected to have."""
        items, seen = _Items(self._db, self._batch, status), dict[int, int]()
        for line, cells in self._lines():
            item = items.match(cells, f"{self._path}, line {line}")
            if seen.setdefault(item.row, line) != line:
                raise UsageError(
                    f"{self._path}: lines {seen[item.row]} and {line} are both for {item.key!r}. Keep one."
                )
            yield self._compare(line, item, cells)

    def notes(self) -> list[str]:
        """Once the rows have been gone through."""
        return [
            f"Column {name!r} is not read, so what {self._path.name} has there for {plural(count, 'row')} "
            "is not kept."
            for name, count in self._unread.items()
        ]

    def _lines(self) -> Iterator[tuple[int, Row]]:
        with copy_input(self._path, self._settings, self._path.parent) as (source, copy):
            layout, records = source.read(copy, self._settings)
            names = None
            for line, cells, _, problem in records:
                if problem:
                    raise UsageError(
                        f"{self._path}, line {line}: {problem}. Fix that line; nothing was done."
                    )
                names = names or self._learn_columns([unescaped(name) for name in layout.columns])
                texts = {unescaped(name): unescaped(jsontext.as_text(cell)) for name, cell in cells.items()}
                yield line, Row({names.get(name, name): text for name, text in texts.items()})

    def _learn_columns(self, header: list[str]) -> dict[str, str]:
        """Returns batchrun's own spelling of each name."""
        if not find_column("_key", header):
            raise UsageError(
                f"{self._path} has no `_key` column. Start from a batch's failures.csv, or from "
                "`batchrun export --where true -o review.xlsx`."
            )
        layout, is_sheet = self._batch.layout, find_column("_stamp", header)
        self.is_failure_file = not is_sheet and bool(find_column("_error_type", header))
        input_names = self._columns.input_names if is_sheet else failure_names(layout)
        self._inputs = dict(zip(input_names, layout.columns, strict=True))
        self._answers = {
            name: of for name, of in self._columns.answer_names.items() if name not in input_names
        }
        known = {*input_names, *self._columns.names, *FAILURE_COLUMNS, REJECTED_COLUMN}
        spelled = {name: find_column(name, known) or name for name in header}
        return {name: name if own in header else own for name, own in spelled.items()}

    def _compare(self, line: int, item: Result, cells: Row) -> EditedRow:
        # The names are exact by now, and `Team` must not stand in for a deleted `team`.
        texts, output = dict(cells), jsontext.loads(item.output or "null")
        values = item.input_values()
        row = EditedRow(
            line,
            item,
            Stamp.read(texts.get("_stamp", "")),
            _changes(texts, self._inputs, values),
            _changes(texts, self._answers, output if isinstance(output, dict) else {None: output}),
        )
        if row.stamp:
            self._compare_with_stamp(row, row.stamp, texts, output)
        if REJECTED_COLUMN in texts:
            row.answers += self._corrected_rejection(item, texts[REJECTED_COLUMN])
        if "_status" in texts and "_status" not in self._inputs:
            status = texts["_status"].strip().lower()
            row.status = None if status in (item.status, row.stamp and row.stamp.status) else status
        self._count_unread(row, texts)
        return row

    def _compare_with_stamp(self, row: EditedRow, stamp: Stamp, texts: dict[str, str], output: Any) -> None:
        # A column that the file lacks has been deleted from it, or else is new in the input.
        lacking = [column for name, column in self._inputs.items() if name not in texts]
        digests = (self._stamper.row_digest(row.item, without) for without in ((), lacking))
        row.has_new_input = stamp.row not in digests
        # A line that says what the row now says is up to date, as when the same file is given again.
        row.has_new_answer = bool(row.answers) and stamp.answer != answer_digest(output)
        if row.has_new_answer:
            given = {of: texts[name] for name, of in self._answers.items() if texts.get(name)}
            if stamp.answer == answer_digest(given.get(None, given)):
                row.answers = []

    def _corrected_rejection(self, item: Result, cell: str) -> list[CellChange]:
        """The file may be from an earlier try, so no answer that the task has ever given is a person's."""
        rejected = self._rejected.get(item.key, [""])
        if not cell.strip() or any(_is_same(text, cell) for text in rejected):
            return []
        changes = [CellChange(None, text, cell) for text in reversed(rejected)]
        return [next((change for change in changes if not change.is_deliberate), changes[0])]

    @cached_property
    def _rejected(self) -> dict[str, list[str]]:
        return outcomes.rejected_by_key(self._db)

    def _count_unread(self, row: EditedRow, texts: dict[str, str]) -> None:
        item = row.item
        own: dict[str, Any] = dict(zip(FAILURE_COLUMNS, failure_cells(item), strict=True))
        # Once a row has run again, its outcome differs from the file's with no edit.
        is_current = item.status == "failed" and texts.get("_failed_at") == own["_failed_at"]
        if not self.is_failure_file:
            own = dict(zip(self._columns.names, next(self._columns.beside([item]))[1], strict=True))
            is_current = row.stamp is not None and row.stamp == self._stamper.stamp(item)
        read = {*self._inputs, *self._answers, *_MATCHING_COLUMNS, REJECTED_COLUMN, "_status"}
        for name, cell in texts.items():
            was = jsontext.as_text(own.get(name))
            if name in read or _is_same(was, cell) or may_be_mangled(was, cell):
                continue
            if is_current or name not in own:
                self._unread[name] += 1


def _is_same(was: str, now: str) -> bool:
    if was != now and was.startswith(("[", "{")) and plain_spelling(was) == plain_spelling(now):
        return True
    return now.splitlines() in (was.splitlines(), cut_to_cell(was).splitlines())


def _changes(
    texts: Mapping[str, str], columns: Mapping[str, str | None], values: Mapping[Any, Any]
) -> list[CellChange]:
    present = ((of, texts[name]) for name, of in columns.items() if name in texts)
    cells = (CellChange(of, jsontext.as_text(values.get(of)), now) for of, now in present)
    return [cell for cell in cells if not _is_same(cell.was, cell.now)]


class _Items:
    def __init__(self, db: Checkpoint, batch: StoredBatch, status: str | None) -> None:
        self._db, self._batch, self._status = db, batch, status

    @cached_property
    def _rows_by_key(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for result in outcomes.results(self._db, self._batch, unprinted=True):
            found[result.key].append(result.row)
        return found

    @cached_property
    def _fragile_keys(self) -> Originals:
        """Plain short numbers and words come through any spreadsheet."""
        expected = outcomes.results(self._db, self._batch, self._status, unprinted=True)
        return Originals(item.key for item in expected if not _PLAIN_KEY.fullmatch(item.key))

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
        if not key:
            raise UsageError(f"{place} has no _key, so it is for no row. Fill that in or delete the line.")
        if alike or rows:
            raise UsageError(
                f"{place}: _key {key!r} could stand for {alike or key!r}, and _row does not say "
                "which row is meant. Start again from the file as it was written, and keep _key and "
                "_row as they are."
            )
        raise UsageError(
            f"{place}: _key {key!r} is not in batch {self._batch.name}. Name the batch that the file is from."
        )
