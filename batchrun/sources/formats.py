"""Which format a file has, and whether a batch can be written in it."""

import csv
import importlib.util
import re
from collections.abc import Callable
from pathlib import Path

from ..errors import UsageError
from ..job.input_settings import InputSettings
from .limits import SHEET_CELL_LIMIT, SHEET_COLUMN_LIMIT, SHEET_ROW_LIMIT
from .records import Layout

TEXT_OUTPUTS = ("csv", "tsv", "jsonl")
_OUTPUTS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".xlsx": "xlsx",
    ".parquet": "parquet",
}
_INPUTS = _OUTPUTS | {".tab": "tsv", ".json": "json", ".txt": "lines", ".xlsm": "xlsx", ".pq": "parquet"}
_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")
_ARCHIVES = (".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".7z")
_DOCUMENTS = (".pdf", ".docx", ".png", ".jpg", ".jpeg")
# No line of CSV or JSONL begins as an array of objects does, or an object that goes over several lines.
_DOCUMENT = re.compile(r'\[\s*\{\s*"|\[\s*\]\s*$|\{\s*\n\s*"')
_PANDAS_TABLE = re.compile(
    r'\{"([^"]*":\{"\d+":|\d+":\{|columns":\[.*\],"(index|data)":\[|schema":\{"fields")'
)
_TWO_OBJECTS = re.compile(r"\{[^\r\n]*[^\[,:\s][ \t]*[\r\n]\s*\{")
# Room for the output's fields and the outcome, which are not known before the run.
_RESULT_COLUMNS = 256


def input_format(name: str, suffix: str, settings: InputSettings, read_head: Callable[[], str]) -> str:
    """By the setting, else by the extension. The first characters tell JSON from other text."""
    if settings.format:
        return settings.format
    for suffixes, remedy in (
        (_SPREADSHEETS, "Save it as .xlsx or CSV."),
        (_ARCHIVES, "Unpack it, and name the file or the folder."),
        (_DOCUMENTS, "For one item per file, name its folder or a quoted pattern."),
    ):
        if suffix in suffixes:
            raise UsageError(f"{name} is a {suffix} file, which batchrun reads no rows from. {remedy}")
    format = _INPUTS.get(suffix, "csv")
    if format in ("xlsx", "parquet"):
        return format
    is_table = settings.delimiter or settings.columns or settings.header_line or settings.header_rows
    if is_table and format not in ("json", "jsonl"):
        return "csv" if format == "lines" else format
    head = read_head().lstrip()
    if settings.records or settings.orient or _DOCUMENT.match(head):
        return "json"
    if format == "json":
        is_document = head.startswith(("{", "[")) and not _TWO_OBJECTS.match(head)
        return "json" if is_document else "jsonl"
    if re.match(r'\{ ?"', head):
        return "json" if "\n" not in head.rstrip() and _PANDAS_TABLE.match(head) else "jsonl"
    if format == "lines":
        _refuse_table(name, head)
    return format


def _refuse_table(name: str, head: str) -> None:
    """Spreadsheets save tables as .txt too, and read as lines their header would be an item."""
    lines = [line for line in re.split(r"[\r\n]+", head)[:21] if line.strip()]
    for delimiter in "\t,;":
        if len(lines) > 1 and delimiter in lines[0] and delimiter + " " not in lines[0]:
            widths = [len(cells) for cells in csv.reader(lines, delimiter=delimiter)]
            if len(set(widths[: max(2, len(widths) - 1)])) == 1:  # the last may be cut off
                raise UsageError(
                    f"{name} looks like a table, with the header {lines[0][:60]!r}. If it is one, add "
                    "--set input.format=csv. If each line is one text, add --set input.format=lines."
                )


def output_format(path: Path) -> str:
    if not (format := _OUTPUTS.get(path.suffix.lower())):
        raise UsageError(
            f"{path} cannot be written: its name must end in .csv, .tsv, .jsonl, .xlsx or .parquet."
        )
    if format == "parquet":
        require_pyarrow(str(path))
    return format


def require_pyarrow(name: str) -> None:
    if not importlib.util.find_spec("pyarrow"):
        raise UsageError(
            f"{name} is a Parquet file, which needs batchrun's `parquet` extra. "
            "Run `pip install pyarrow` in batchrun's environment, or use JSONL."
        )


def check_room(path: Path, layout: Layout) -> None:
    """Before any call: the file must be able to hold all of the input."""
    if output_format(path) != "xlsx":
        return
    check_sheet_size(path, layout.rows, len(layout.columns) + _RESULT_COLUMNS)
    if layout.long_cell:
        row, column = layout.long_cell
        raise _no_room(
            path, f"{column!r} in row {row:,} is longer than a cell's {SHEET_CELL_LIMIT:,} characters"
        )


def check_sheet_size(path: Path, rows: int, columns: int) -> None:
    if rows >= SHEET_ROW_LIMIT:
        raise _no_room(path, f"it has {rows:,} rows, and a sheet holds {SHEET_ROW_LIMIT - 1:,}")
    if columns > SHEET_COLUMN_LIMIT:
        raise _no_room(path, f"it needs up to {columns:,} columns, and a sheet holds {SHEET_COLUMN_LIMIT:,}")


def _no_room(path: Path, reason: str) -> UsageError:
    return UsageError(f"{path} cannot hold this batch: {reason}. Write .csv, .jsonl or .parquet instead.")
