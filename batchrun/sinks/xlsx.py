"""Write a table as a workbook in which nothing is live and nothing is lost unseen.

XlsxWriter makes the workbook, and the cells are streamed into its sheet here, at a quarter of its cost.
"""

import datetime
import io
import itertools
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import xlsxwriter
from xlsxwriter.utility import xl_col_to_name

from .. import jsontext
from ..errors import UsageError
from ..layout import Layout
from .results import Results
from .sink import Sink
from .spreadsheets import SHEET_CELL_LIMIT, SHEET_COLUMN_LIMIT, SHEET_ROW_LIMIT, cut_to_cell

# Room for the output's fields and the outcome, which are not known before the run.
_RESULT_COLUMNS = 256
# A spreadsheet keeps 15 digits of a number.
_LONG_NUMBER = 10**15
_SHEET = "xl/worksheets/sheet1.xml"
# What XML cannot hold, and text that looks like the escape for it.
_SPECIAL = re.compile(r"[&<>\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9a-fA-F]{4})")
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "\r": "&#13;"}


class XlsxSink(Sink):
    def check(self, path: Path, layout: Layout) -> None:
        _check_size(path, layout.rows, len(layout.columns) + _RESULT_COLUMNS)
        if layout.long_cell:
            row, column = layout.long_cell
            raise _no_room(
                path, f"{column!r} in row {row:,} is longer than a cell's {SHEET_CELL_LIMIT:,} characters"
            )

    def save(self, path: Path, results: Results) -> None:
        _check_size(path, results.count(), len(results.columns.names))
        super().save(path, results)

    def write(self, file: BinaryIO, results: Results) -> None:
        _write_workbook(file, results.columns.names, results.rows(), results.count())


def _check_size(path: Path, rows: int, columns: int) -> None:
    if rows >= SHEET_ROW_LIMIT:
        raise _no_room(path, f"it has {rows:,} rows, and a sheet holds {SHEET_ROW_LIMIT - 1:,}")
    if columns > SHEET_COLUMN_LIMIT:
        raise _no_room(path, f"it needs up to {columns:,} columns, and a sheet holds {SHEET_COLUMN_LIMIT:,}")


def _no_room(path: Path, reason: str) -> UsageError:
    return UsageError(f"{path} cannot hold this batch: {reason}. Write .csv, .jsonl or .parquet instead.")


def _write_workbook(file: BinaryIO, names: list[str], rows: Iterable[Sequence[Any]], count: int) -> None:
    with (
        _blank(names, count) as blank,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=3) as book,
    ):
        for entry in blank.infolist():
            if entry.filename != _SHEET:
                book.writestr(entry, blank.read(entry))
        before, after = re.split(b"(?<=<sheetData>).*(?=</sheetData>)", blank.read(_SHEET))
        # Spooled first: only a huge sheet may have zip64 headers, which some spreadsheets reject.
        with tempfile.TemporaryFile() as xml:
            xml.writelines(itertools.chain([before], _rows(names, rows), [after]))
            with book.open(_SHEET, "w", force_zip64=xml.tell() > zipfile.ZIP64_LIMIT) as sheet:
                xml.seek(0)
                shutil.copyfileobj(xml, sheet)


def _rows(names: list[str], rows: Iterable[Sequence[Any]]) -> Iterator[bytes]:
    letters = [xl_col_to_name(column) for column in range(len(names))]
    for number, values in enumerate(itertools.chain([names], rows), 1):
        place = f'{number}" s="1"' if number == 1 else f'{number}"'
        cells = [
            f'<c r="{letter}{place}{_content(value)}</c>'
            for letter, value in zip(letters, values, strict=True)
            if value is not None and value != ""
        ]
        yield f'<row r="{number}">{"".join(cells)}</row>'.encode()


def _blank(names: list[str], count: int) -> zipfile.ZipFile:
    """A workbook of the right extent, with a filter and a frozen header whose style is number 1."""
    with xlsxwriter.Workbook(made := io.BytesIO(), {"in_memory": True}) as book:
        # With a fixed date the same results give the same bytes, and the file is left alone.
        book.set_properties({"created": datetime.datetime(2000, 1, 1)})
        sheet, bold = book.add_worksheet("results"), book.add_format({"bold": True})
        for column, name in enumerate(names):
            sheet.set_column(column, column, min(max(len(name) + 2, 14), 40))
        sheet.write_blank(0, 0, None, bold)
        sheet.write_blank(count, len(names) - 1, None, bold)
        sheet.freeze_panes(1, 0)
        sheet.autofilter(0, 0, count, len(names) - 1)
    return zipfile.ZipFile(made)


def _content(value: Any) -> str:
    """The end of a cell's opening tag, and its value. No kind of cell here is a formula or a link."""
    if type(value) is not str:
        if type(value) is bool:
            return f' t="b"><v>{value:d}</v>'
        if type(value) is float or (type(value) is int and abs(value) < _LONG_NUMBER):
            return f"><v>{value}</v>"
        value = jsontext.as_text(value)
    text = _SPECIAL.sub(_escape, cut_to_cell(value))
    return f' t="inlineStr"><is><t xml:space="preserve">{text}</t></is>'


def _escape(found: re.Match[str]) -> str:
    return _ENTITIES.get(found[0]) or f"_x{ord(found[0]):04X}_"
