"""Write CSV and TSV that a spreadsheet opens safely."""

import codecs
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

from .. import jsontext
from .background import BackgroundWriter
from .results import Results, pages
from .sink import TextSink
from .spreadsheets import FORMULA_STARTS, is_formula

_MOVED_AT_ONCE = 1 << 20


class CsvSink(TextSink):
    delimiter = ","
    escapes_formulas = True

    def text(self, results: Results) -> Iterator[str]:
        table = TableText(self.delimiter, exact=results.is_exact)
        yield table.lines([name] for name in results.columns.names)
        for page in pages(results):
            yield table.lines(results.columns.by_column(page, as_text=True))
        results.escaped = table.escaped

    def write(self, file: BinaryIO, results: Results) -> None:
        """Excel needs a byte-order mark to read UTF-8. ASCII gets none, as some programs trip on one."""
        is_marked = False
        with BackgroundWriter(file) as writer:
            for text in self.text(results):
                if not is_marked and (results.layout.bom or not text.isascii()):
                    writer.flush()
                    _prepend(file, codecs.BOM_UTF8)
                    is_marked = True
                writer.write(text.encode())


class TsvSink(CsvSink):
    delimiter = "\t"


class TableText:
    """Writes what `csv.writer` would. That goes character by character, which is slow for long answers."""

    def __init__(self, delimiter: str, *, exact: bool = False) -> None:
        self._delimiter, self._is_exact = delimiter, exact
        self.escaped = 0

    def lines(self, columns: Iterable[Sequence[Any]]) -> str:
        rows = zip(*map(self._cells, columns), strict=True)
        return "\r\n".join([*map(self._delimiter.join, rows), ""])

    def _cells(self, values: Sequence[Any]) -> list[str]:
        """Most columns need neither escapes nor quotes, and one look at the whole column tells that."""
        if values.count(None) == len(values):
            return [""] * len(values)
        cells = [value if type(value) is str else jsontext.as_text(value) for value in values]
        if not (self._is_exact or FORMULA_STARTS.isdisjoint([cell[:1] for cell in cells])):
            cells = [self._escape(cell) if cell[:1] in FORMULA_STARTS else cell for cell in cells]
        if self._needs_quotes(cells[0]) or self._needs_quotes("".join(cells)):
            cells = [_quoted(cell) if self._needs_quotes(cell) else cell for cell in cells]
        return cells

    def _escape(self, cell: str) -> str:
        if not is_formula(cell):
            return cell
        self.escaped += 1
        return "'" + cell

    def _needs_quotes(self, text: str) -> bool:
        return self._delimiter in text or '"' in text or "\n" in text or "\r" in text


def _quoted(cell: str) -> str:
    # In a long cell, looking for a quote is much quicker than replacing none.
    if '"' in cell:
        cell = cell.replace('"', '""')
    return f'"{cell}"'


def _prepend(written: BinaryIO, start: bytes) -> None:
    written.flush()
    with open(written.fileno(), "r+b", closefd=False) as file:
        for offset in reversed(range(0, end := file.seek(0, os.SEEK_END), _MOVED_AT_ONCE)):
            file.seek(offset)
            moved = file.read(min(_MOVED_AT_ONCE, end - offset))
            file.seek(offset + len(start))
            file.write(moved)
        file.seek(0)
        file.write(start)
    written.seek(0, os.SEEK_END)
