"""Write a table as a workbook in which nothing is live and nothing is lost unseen."""

import datetime
import tempfile
from collections.abc import Iterable
from typing import IO, Any

import xlsxwriter
from xlsxwriter.exceptions import FileCreateError

from .. import jsontext
from .limits import SHEET_CELL_LIMIT, fits_sheet_cell

# A spreadsheet keeps this many digits of a number.
_DIGITS = 15


def write_xlsx(file: IO[bytes], names: list[str], rows: Iterable[list[Any]]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        book = xlsxwriter.Workbook(file, {"constant_memory": True, "tmpdir": scratch, "use_zip64": True})
        # With a fixed date the same results give the same bytes, and the file is left alone.
        book.set_properties({"created": datetime.datetime(2000, 1, 1)})
        sheet, bold = book.add_worksheet("results"), book.add_format({"bold": True})
        sheet.freeze_panes(1, 0)
        for column, name in enumerate(names):
            sheet.set_column(column, column, min(max(len(name) + 2, 14), 40))
            _write_text(sheet, 0, column, name, bold)
        row = 0
        for row, values in enumerate(rows, 1):
            for column, value in enumerate(values):
                if value is None or value == "":
                    continue
                if type(value) is bool:
                    sheet.write_boolean(row, column, value)
                elif type(value) is float or (type(value) is int and abs(value) < 10**_DIGITS):
                    sheet.write_number(row, column, value)
                else:
                    _write_text(sheet, row, column, jsontext.as_text(value))
        sheet.autofilter(0, 0, row, len(names) - 1)
        try:
            book.close()
        except FileCreateError as error:
            raise error.args[0] from None  # the OSError behind it


def _write_text(sheet: Any, row: int, column: int, text: str, style: Any = None) -> None:
    if not fits_sheet_cell(text):
        note = f" [cut: {len(text):,} characters in all; export to .jsonl for the whole text]"
        kept = text.encode("utf-16-le")[: 2 * (SHEET_CELL_LIMIT - len(note))]
        text = kept.decode("utf-16-le", "ignore") + note
    if text.startswith("<r>") and text.endswith("</r>"):  # XlsxWriter would take it for its own markup
        sheet.write_rich_string(row, column, text[:1], text[1:2], text[2:])
    else:
        sheet.write_string(row, column, text, style)
