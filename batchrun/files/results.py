"""Results and failures as CSV, TSV and JSONL."""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple, TextIO

from .. import jsontext
from .records import Layout
from .suggestions import suggestion

BOM = "\ufeff"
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


def _cell(value: Any) -> str:
    if type(value) is str:
        if value[:1] in _FORMULA_STARTS and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
            return "'" + value
        return value
    return "" if value is None else str(value) if type(value) is int else jsontext.as_text(value)


def _line(values: Iterable[Any], delimiter: str) -> str:
    """What `csv.writer` would write. That goes character by character, which is slow for long answers."""
    cells = [
        '"' + cell.replace('"', '""') + '"'
        if delimiter in cell or '"' in cell or "\n" in cell or "\r" in cell
        else cell
        for cell in map(_cell, values)
    ]
    return delimiter.join(cells) + "\r\n"


def unescaped(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and _cell(cell[1:]) == cell else cell


def failure_names(layout: Layout) -> list[str]:
    """The input's columns, as failures.csv calls them."""
    return _apart(layout.columns, ("_key", "_row", *_FAILURE), "input")


def write_table(file: TextIO, results: Iterable[Result], columns: Columns, delimiter: str) -> None:
    file.write(_line(columns.names, delimiter))
    file.writelines(_line(columns.values(result), delimiter) for result in results)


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
    file.write(_line(["_key", "_row", *failure_names(layout), *_FAILURE], ","))
    for result in failed:
        failed_at = datetime.fromtimestamp(result.finished_at or 0, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        cells = [result.key, result.row, *_input_cells(result, layout.columns), result.step]
        cells += (result.error_type, result.error, bool(result.retryable), result.attempts, failed_at)
        file.write(_line([*cells, suggestion(result.error_type or "")], ","))
