"""Results and failures as CSV, TSV and JSONL."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple, TextIO

from .. import jsontext
from ..policy.suggestions import suggestion
from ..sources.records import Layout, Record

BOM = "\ufeff"
_SAMPLE_ROWS = 200
_MOVED_AT_ONCE = 1 << 20
_OUTCOME = ("_status", "_attempts", "_fallback", "_error")
_FAILURE = ("_step", "_error_type", "_error", "_retryable", "_attempts", "_failed_at", "_suggestion")
_FORMULA = re.compile(r"'*[=+\-@\t\r].", re.DOTALL)
_FORMULA_STARTS = frozenset("'=+-@\t\r")
_NUMBER = re.compile(r"[+-](\d[\d.,]*|[.,]\d+)([eE][+-]?\d+|%)?")


class Result(NamedTuple):
    """One item as the checkpoint has it; `input`, `ignored` and `output` are JSON."""

    row: int
    key: str
    status: str
    input: str
    ignored: str | None
    output: str | None
    attempts: int
    fallback: str | None
    step: str | None
    error_type: str | None
    error: str | None
    retryable: bool | None
    version: str | None
    finished_at: float | None

    def input_values(self) -> dict[str, Any]:
        values: dict[str, Any] = jsontext.loads(self.input)
        return values | jsontext.loads(self.ignored) if self.ignored else values


class Columns:
    """A results table: the input's columns, the output's fields, then the outcome."""

    def __init__(
        self, layout: Layout, fields: Sequence[str], whole_output: bool, models: Mapping[str, str | None]
    ) -> None:
        """`models` has the model of each version of the task, and is empty unless the results mix several."""
        self.layout, self._fields, self._whole, self._models = layout, fields, whole_output, models
        self._names_models = len(set(models.values())) > 1
        outcome = list(_OUTCOME)
        if models:
            outcome += ["_version", "_model"] if self._names_models else ["_version"]
        names = _apart(layout.columns, outcome, "input")
        names += _apart(fields, [*names, *outcome], "output")
        names += _apart(["output"] * whole_output, names, "output")
        self.names = [*names, *outcome]

    def values(self, result: Result) -> list[Any]:
        values = _input_cells(result, self.layout.columns)
        output = None if result.output is None else jsontext.loads(result.output)
        if self._fields and isinstance(output, dict):
            values += map(output.get, self._fields)
            output = None
        else:
            values += [None] * len(self._fields)
        if self._whole:
            values.append(output)
        error = result.error_type and f"{result.error_type}: {result.error}"
        values += (result.status, result.attempts, result.fallback, error)
        if self._models:
            version = result.version if result.output is not None else None
            values.append(version)
            if self._names_models:
                values.append(self._models.get(version or ""))
        return values


def _apart(names: Sequence[str], taken: Sequence[str], prefix: str) -> list[str]:
    """Prefix the names that are taken."""
    renamed, used, own = [], set(taken), set(names)
    for name in names:
        new = name
        while new in used or (new != name and new in own):
            new = f"{prefix}.{new}"
        renamed.append(new)
    return renamed


def _input_cells(result: Result, columns: list[str]) -> list[Any]:
    values = result.input_values()
    return list(values.values()) if list(values) == columns else list(map(values.get, columns))


def _is_formula(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text)


def unescaped(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and _is_formula(cell[1:]) else cell


def is_own_table(columns: Iterable[str]) -> bool:
    """Whether these are the columns of results or failures, though a person may have removed some."""
    return len({*_OUTCOME, *_FAILURE}.intersection(columns)) > 1


def without_escapes(layout: Layout, records: Iterator[Record]) -> Iterator[Record]:
    """The cells of such a table as they were before it was written."""
    sample = list(itertools.islice(records, _SAMPLE_ROWS))
    formulas = [cell for _, values, _, _ in sample for cell in values.values() if _is_formula(cell)]
    # Where most have no escape, it was written with --exact, and a leading ' is the cell's own.
    is_exact = len([cell for cell in formulas if cell[0] != "'"]) > len(formulas) / 2
    if not is_exact:
        layout.columns = list(map(unescaped, layout.columns))
    for line, values, text, problem in itertools.chain(sample, records):
        if not is_exact and "'" in "".join((*values, *values.values())):
            values = {unescaped(name): unescaped(cell) for name, cell in values.items()}
        yield line, values, text, problem


class TableText:
    """Turns rows into lines of CSV or TSV, and counts the cells that it escapes."""

    def __init__(self, delimiter: str, *, exact: bool = False) -> None:
        self._delimiter = delimiter
        self._escaped_starts = frozenset() if exact else _FORMULA_STARTS
        self.escaped = 0

    def _cell(self, value: Any) -> str:
        """For a value that is no text, or text that may need an escape."""
        if type(value) is str:
            if _is_formula(value):
                self.escaped += 1
                return "'" + value
            return value
        return "" if value is None else str(value) if type(value) is int else jsontext.as_text(value)

    def line(self, values: Iterable[Any]) -> str:
        """What `csv.writer` would write. That goes character by character, which is slow for long answers."""
        delimiter, starts = self._delimiter, self._escaped_starts
        # Most cells are ordinary text, and a call for each would slow the whole file down.
        texts = [v if type(v) is str and v[:1] not in starts else self._cell(v) for v in values]
        cells = [
            '"' + cell.replace('"', '""') + '"'
            if delimiter in cell or '"' in cell or "\n" in cell or "\r" in cell
            else cell
            for cell in texts
        ]
        return delimiter.join(cells) + "\r\n"

    def lines(self, results: Iterable[Result], columns: Columns) -> Iterator[str]:
        yield self.line(columns.names)
        yield from map(self.line, map(columns.values, results))


def failure_names(layout: Layout) -> list[str]:
    """The input's columns, as failures.csv calls them."""
    return _apart(layout.columns, ("_key", "_row", *_FAILURE), "input")


def write_for_excel(file: TextIO, lines: Iterator[str], *, always_marked: bool) -> None:
    """Excel needs a byte-order mark to read UTF-8. Plain ASCII does without, as some programs trip on one."""
    for line in lines:
        file.write(line)
        if always_marked or not line.isascii():
            file.flush()
            _prepend(file.fileno(), BOM.encode())
            file.seek(0, os.SEEK_END)
            break
    file.writelines(lines)


def _prepend(handle: int, start: bytes) -> None:
    with open(handle, "r+b", closefd=False) as file:
        for offset in reversed(range(0, end := file.seek(0, os.SEEK_END), _MOVED_AT_ONCE)):
            file.seek(offset)
            moved = file.read(min(_MOVED_AT_ONCE, end - offset))
            file.seek(offset + len(start))
            file.write(moved)
        file.seek(0)
        file.write(start)


def write_json_lines(file: TextIO, results: Iterable[Result]) -> None:
    for result in results:
        line = {
            "key": result.key,
            "status": result.status,
            "input": result.input_values() if result.ignored else jsontext.Raw(result.input),
            "output": result.output and jsontext.Raw(result.output),
            "attempts": result.attempts,
            "fallback": result.fallback,
            "error": result.error_type and {"type": result.error_type, "message": result.error},
            "version": result.version,
        }
        file.write(jsontext.encode(line).decode() + "\n")


def write_failures(file: TextIO, failed: Iterable[Result], layout: Layout) -> None:
    file.write(BOM)  # Excel takes a file without one for the local code page
    table = TableText(",")
    file.write(table.line(["_key", "_row", *failure_names(layout), *_FAILURE]))
    for result in failed:
        failed_at = datetime.fromtimestamp(result.finished_at or 0, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        cells = [result.key, result.row, *_input_cells(result, layout.columns), result.step]
        cells += (result.error_type, result.error, bool(result.retryable), result.attempts, failed_at)
        file.write(table.line([*cells, suggestion(result.error_type or "")]))
