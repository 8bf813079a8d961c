"""Read CSV and TSV. Cells stay text, and one broken row costs no other."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Any

from ..errors import UsageError
from ..job.input_settings import InputSettings
from .grid import SAMPLE_LINES, read_grid
from .header_row import Split, commonest, filled
from .limits import ROW_LIMIT
from .records import Table
from .source import Source


def read_delimited(source: Source, settings: InputSettings) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), ROW_LIMIT))
    skipped = (settings.header_line or 1) - 1
    head = list(itertools.islice(source.lines(), skipped, skipped + SAMPLE_LINES))
    declared = re.fullmatch(r'"?sep=(.)"?[,;\t]*\s*', head[0], re.IGNORECASE) if head else None
    if declared:
        skipped, head = skipped + 1, head[1:]
    delimiter = settings.delimiter or (declared[1] if declared else _choose_delimiter(head, source.format))
    first = next((line for line in head if line.strip()), "")
    spaced = delimiter != " " and 0 < first.count(delimiter + " ") == first.count(delimiter)
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": spaced and not settings.columns}

    def rows(**changes: Any) -> Iterator[Split]:
        return _split(itertools.islice(source.lines(), skipped, None), skipped, dialect | changes)

    # Many programs write tabs with no quoting at all, and then a quote is just a character.
    if delimiter == "\t" and _gains_rows(_widths(rows()), _widths(rows(quoting=csv.QUOTE_NONE))):
        dialect["quoting"] = csv.QUOTE_NONE
    return read_grid(rows(), source, settings)


def _split(lines: Iterator[str], line_number: int, dialect: dict[str, Any]) -> Iterator[Split]:
    """After a broken quote, reading goes on from the next line: the quote must not swallow good rows."""
    again: deque[str] = deque()
    taken: list[str] = []
    read_twice = 0

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, ""):
            taken.append(line)
            yield line

    while True:
        try:
            for cells in csv.reader(feed(), strict=True, **dialect):
                yield line_number + 1, cells, None
                line_number += len(taken)
                taken.clear()
            return
        except csv.Error as error:
            line_number += 1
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
            cells = taken[0].rstrip("\r\n").split(dialect["delimiter"])
            yield line_number, cells, cause
            again.extendleft(reversed(taken[1:]))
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


def _choose_delimiter(head: list[str], format: str) -> str:
    def fit(delimiter: str) -> tuple[bool, bool, int]:
        rows = _split(iter(head), 0, {"delimiter": delimiter, "skipinitialspace": True})
        widths = [1 if problem else len(cells) for _, cells, problem in rows if filled(cells)]
        width, count = commonest(widths)
        in_header = bool(widths) and widths[0] > 1
        return in_header and width == widths[0], in_header or width > 1, count if width > 1 else 0

    return max("\t,;|" if format == "tsv" else ",;\t|", key=fit)
