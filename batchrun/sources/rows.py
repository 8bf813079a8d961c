"""From an input's records to a batch's rows, each with its key and its identity."""

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Any

from .. import jsontext
from ..errors import Failure, UsageError, nearest
from ..job.input_settings import InputSettings
from ..job.row import Row, find_column
from ..job.templates import Condition
from ..layout import PATH_COLUMN, Layout
from ..plugin_guard import code_digests, name_of
from ..sinks.spreadsheets import SHEET_CELL_LIMIT, fits_sheet_cell
from .limits import ROW_LIMIT, row_too_long
from .source import Input, Record

# Row number, line, key, digest, the JSON that the task sees, the JSON of ignored columns, and for a row
# that is not to be run, `Skip` or `BadRow` and the reason. What a row lacks is empty text, and the digest
# is a bytearray, because sqlite3 takes twice as long over a row with None or bytes in it.
InputRow = tuple[int, int, str, bytearray, str, str, str, str]

_EMPTY_HASH = hashlib.blake2b(digest_size=16)


def input_digest(given: Input, settings: InputSettings) -> str:
    """What a batch is found by: the content and how it is read, but not where it lies.

    Defaults are left out, so that a setting added in a later version finds the same batches.
    """
    chosen = {
        field.name: value
        for field in dataclasses.fields(settings)
        if field.name not in ("path", "format", "max_age")
        and (value := getattr(settings, field.name)) != field.default
    }
    return jsontext.digest([given.copy.digest, given.source.name, chosen, *code_digests(type(given.source))])


def read_rows(given: Input, settings: InputSettings) -> tuple[Layout, Iterator[InputRow]]:
    """The layout is complete, and the settings are checked against it, once the rows are used up."""
    layout, records = given.source.read_input(given.copy, settings)
    layout.hidden, layout.is_checked = settings.ignore, True
    layout.plugin = name_of(given.source)
    if key_column := settings.key or given.source.key_column:
        layout.key_column = key_column.casefold()
    return layout, _rows(records, layout, given, settings)


def check_no_rows(given: Input, layout: Layout, earlier_columns: list[str]) -> None:
    """An export that has failed must not pass for a night with no rows."""
    if not layout.rows:
        given.source.check_no_rows(given.copy, layout.columns, earlier_columns)


def with_keys_in_digests(rows: Iterator[InputRow]) -> Iterator[InputRow]:
    """Keeps rows that differ only in an ignored key from sharing an outcome."""
    for number, line, key, digest, *rest in rows:
        yield number, line, key, row_digest(digest + key.encode()), *rest  # type: ignore[misc]


def _rows(
    records: Iterator[Record], layout: Layout, given: Input, settings: InputSettings
) -> Iterator[InputRow]:
    skip_if = Condition(settings.skip_if, "input.skip_if") if settings.skip_if else None
    source, name = given.source, given.copy.name
    key_column = settings.key or source.key_column
    number = bad = 0
    first_problem = ""
    # Rows that have only these names, as most do, are spared the folding.
    folded_names = {column.casefold() for column in layout.columns}
    for number, (line, values, text, problem) in enumerate(records, 1):
        key = verdict = reason = ignored = ""
        text = text or jsontext.encode(values).decode()
        if len(text) > SHEET_CELL_LIMIT // 2:
            _measure(values, number, layout, f"{name}: {source.unit} {line}")
        if key_column:
            cell = values[key_column] if key_column in values else Row(values).get(key_column)
            key = jsontext.as_text(cell).strip()
        if skip_if and not problem:
            try:
                if skip_if.holds(Row(values)):
                    verdict, reason = "Skip", f"skip_if: {skip_if.source}"
            except Failure as failure:
                problem = failure.message
        if settings.key and not (key or verdict or problem):
            problem = f"the key column {settings.key!r} is empty"
        if settings.ignore:
            hidden = [column for ignore in settings.ignore if (column := find_column(ignore, values))]
            ignored = jsontext.encode({c: values.pop(c) for c in hidden if c in values}).decode()
            text = jsontext.encode(values).decode()
        if problem:
            verdict, reason = "BadRow", f"{source.unit} {line}: {problem}"
            bad, first_problem = bad + 1, first_problem or reason
        if source.lists_files:
            values.pop(PATH_COLUMN, None)
        if not folded_names.issuperset(values):
            values = _with_folded_names(values)
        digest = row_digest(jsontext.canonical(values or {"": problem}))
        yield number, line, key, digest, text, ignored, verdict, reason
    layout.rows = number
    if not number:
        layout.notes.append(f"There are no rows in {name}.")
    if layout.columns:
        _check_names(settings, skip_if, layout.columns)
    if number and bad == number:
        raise UsageError(
            f"No row of {name} can be read; {first_problem}. Fix the file, or the job's `input` section."
        )


def _measure(values: dict[str, Any], number: int, layout: Layout, place: str) -> None:
    cells = {name: jsontext.as_text(value) for name, value in values.items()}
    if sum(map(len, cells.values())) > ROW_LIMIT:
        raise row_too_long(place)
    too_long = ((number, name) for name, cell in cells.items() if not fits_sheet_cell(cell))
    layout.long_cell = layout.long_cell or next(too_long, None)


def _with_folded_names(values: dict[str, Any]) -> dict[str, Any]:
    """A row is the same row when its columns change their letter case."""
    folded = {name.casefold(): value for name, value in values.items()}
    return folded if len(folded) == len(values) else values


def row_digest(content: bytes | bytearray) -> bytearray:
    hashed = _EMPTY_HASH.copy()
    hashed.update(content)
    return bytearray(hashed.digest())


def _check_names(settings: InputSettings, skip_if: Condition | None, columns: list[str]) -> None:
    for where, name in [("input.key", settings.key), *(("input.ignore", name) for name in settings.ignore)]:
        if name and not find_column(name, columns):
            raise UsageError(f"{where} names {name!r}, which is no column. {nearest(name, columns)}")
    if all(any(find_column(name, [column]) for name in settings.ignore) for column in columns):
        raise UsageError("input.ignore hides every column from the task. Leave at least one.")
    if skip_if:
        skip_if.check_columns(columns)
