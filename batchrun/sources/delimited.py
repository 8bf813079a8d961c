"""Read CSV and TSV. Cells stay text, and one broken row costs no other."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Any

from ..errors import UsageError
from ..job.input_settings import InputSettings
from ..layout import Layout
from ..sinks.failures import FAILURE_COLUMNS
from ..sinks.results import OUTCOME_COLUMNS
from ..sinks.spreadsheets import is_formula, unescaped
from .copies import InputCopy
from .grid import SAMPLE_LINES, read_grid
from .header_row import Split, commonest, filled
from .limits import ROW_LIMIT
from .source import Record, Table
from .text_formats import TextSource, describes_table

# A name of this many words is more likely a sentence.
_SENTENCE_WORDS = 4


class CsvSource(TextSource):
    name = "csv"
    # The first wins where the file fits several.
    delimiters = ",;\t|"

    def real_format(self, copy: InputCopy, settings: InputSettings) -> str | None:
        return None if describes_table(settings) else super().real_format(copy, settings)

    def read(self, copy: InputCopy, settings: InputSettings) -> Table:
        csv.field_size_limit(max(csv.field_size_limit(), ROW_LIMIT))
        skipped = (settings.header_line or 1) - 1
        head = list(itertools.islice(copy.lines(), skipped, skipped + SAMPLE_LINES))
        declared = re.fullmatch(r'"?sep=(.)"?[,;\t]*\s*', head[0], re.IGNORECASE) if head else None
        if declared:
            skipped, head = skipped + 1, head[1:]
        delimiter = settings.delimiter or (
            declared[1] if declared else _choose_delimiter(head, self.delimiters)
        )
        first = next((line for line in head if line.strip()), "")
        spaced = delimiter != " " and 0 < first.count(delimiter + " ") == first.count(delimiter)
        dialect: dict[str, Any] = {
            "delimiter": delimiter,
            "skipinitialspace": spaced and not settings.columns,
        }

        def rows(**changes: Any) -> Iterator[Split]:
            return _split(itertools.islice(copy.lines(), skipped, None), skipped, dialect | changes)

        # Many programs write tabs with no quoting at all, and then a quote is just a character.
        if delimiter == "\t" and _gains_rows(_widths(rows()), _widths(rows(quoting=csv.QUOTE_NONE))):
            dialect["quoting"] = csv.QUOTE_NONE
        return read_grid(rows(), copy, settings, is_sheet=False)

    def read_input(self, copy: InputCopy, settings: InputSettings) -> Table:
        layout, records = self.read(copy, settings)
        # A person may have removed some of the columns of results or failures.
        is_own_table = len({*OUTCOME_COLUMNS, *FAILURE_COLUMNS}.intersection(layout.columns)) > 1
        return layout, _without_escapes(layout, records) if is_own_table else records

    def check_no_rows(self, copy: InputCopy, columns: list[str], earlier_columns: list[str]) -> None:
        """An export that fails often leaves its error in the file, where it would pass for a header."""
        super().check_no_rows(copy, columns, earlier_columns)
        # A survey's question is a long name too, so a column that the job has had settles it.
        if {name.casefold() for name in earlier_columns} & {name.casefold() for name in columns}:
            return
        if earlier_columns:
            doubt = f"has none of the latest batch's columns ({', '.join(map(repr, earlier_columns[:5]))})"
        elif len(columns) == 1 and len(columns[0].split()) >= _SENTENCE_WORDS:
            doubt = "looks like a message, and not like a column's name"
        else:
            return
        raise UsageError(
            f"{copy.name} has no rows, and its header {', '.join(columns)[:200]!r} {doubt}. "
            "Check that the export worked. If that is the header, run again when the file has a row."
        )


class TsvSource(CsvSource):
    name = "tsv"
    delimiters = "\t,;|"


def _without_escapes(layout: Layout, records: Iterator[Record]) -> Iterator[Record]:
    """The cells of results or failures as they were before it was written."""
    sample = list(itertools.islice(records, SAMPLE_LINES))
    formulas = [cell for _, values, _, _ in sample for cell in values.values() if is_formula(cell)]
    # Where most have no escape, it was written with --exact, and a leading ' is the cell's own.
    is_exact = len([cell for cell in formulas if cell[0] != "'"]) > len(formulas) / 2
    if not is_exact:
        layout.columns = list(map(unescaped, layout.columns))
    for line, values, text, problem in itertools.chain(sample, records):
        if not is_exact and "'" in "".join((*values, *values.values())):
            values = {unescaped(name): unescaped(cell) for name, cell in values.items()}
        yield line, values, text, problem


def _split(lines: Iterator[str], line_number: int, dialect: dict[str, Any]) -> Iterator[Split]:
    """After a broken quote, reading goes on from the next line: the quote must not swallow good rows."""
    again: deque[str] = deque()
    taken: list[str] = []
    read_twice = 0

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, ""):
            taken.append(line)
            yield line

    delimiter, reader = dialect["delimiter"], csv.reader(feed(), strict=True, **dialect)
    while line := again.popleft() if again else next(lines, ""):
        line_number += 1
        # Such a line needs no parser, and splitting it takes a fifth of the time.
        if '"' not in line and not dialect["skipinitialspace"]:
            text = line.rstrip("\r\n")
            yield line_number, text.split(delimiter) if text else [], None
            continue
        again.appendleft(line)
        try:
            yield line_number, next(reader), None
            line_number += len(taken) - 1
        except csv.Error as error:
            read_twice += len(taken) - 1
            if read_twice > 2_000_000 + 20 * line_number:
                raise UsageError(
                    f"Quotes are left open again and again up to line {line_number}. Export the file anew."
                ) from None
            cause = (
                "text follows a closing quote"
                if "expected" in str(error).split() and len(taken) == 1
                else "a quote is never closed"
            )
            cells = taken[0].rstrip("\r\n").split(delimiter)
            yield line_number, cells, cause
            again.extendleft(reversed(taken[1:]))
            reader = csv.reader(feed(), strict=True, **dialect)
        taken.clear()


def _widths(rows: Iterable[Split]) -> Counter[int]:
    """Rows that cannot be split have the width 0."""
    return Counter(0 if problem else len(cells) for _, cells, problem in rows if problem or filled(cells))


def _gains_rows(quoted: Counter[int], literal: Counter[int]) -> bool:
    """Whether literal quotes give more whole rows. A cell with a line break gives more pieces too."""
    width = max((width for width in quoted or literal if width > 1), key=quoted.__getitem__, default=0)
    width = width or max(literal, key=literal.__getitem__, default=0)
    pieces = literal.total() - literal[width] - (quoted.total() - quoted[width])
    return width > 1 and literal[width] - quoted[width] > max(pieces, 0)


def _choose_delimiter(head: list[str], delimiters: str) -> str:
    def fit(delimiter: str) -> tuple[bool, bool, int]:
        rows = _split(iter(head), 0, {"delimiter": delimiter, "skipinitialspace": True})
        widths = [1 if problem else len(cells) for _, cells, problem in rows if filled(cells)]
        width, count = commonest(widths)
        in_header = bool(widths) and widths[0] > 1
        return in_header and width == widths[0], in_header or width > 1, count if width > 1 else 0

    return max(delimiters, key=fit)
