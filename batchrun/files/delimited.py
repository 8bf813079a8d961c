"""Read CSV and TSV. Cells stay text, and one broken row costs no other."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Any

from ..errors import UsageError
from ..job.input_settings import InputSettings
from .records import Layout, Record, Table
from .source import ROW_LIMIT, Source

SAMPLE_LINES = 200
# A row's first line, its cells, and why it could not be split.
Split = tuple[int, list[str], str | None]


def read_delimited(source: Source, settings: InputSettings) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), ROW_LIMIT))
    skipped = (settings.header_line or 1) - 1
    head = list(itertools.islice(source.lines(), skipped, skipped + SAMPLE_LINES))
    declared = re.fullmatch(r'"?sep=(.)"?[,;\t]*\s*', head[0], re.IGNORECASE) if head else None
    if declared:
        skipped, head = skipped + 1, head[1:]
    delimiter = settings.delimiter or (declared[1] if declared else _choose_delimiter(head, source.suffix))
    first = next((line for line in head if line.strip()), "")
    spaced = delimiter != " " and 0 < first.count(delimiter + " ") == first.count(delimiter)
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": spaced and not settings.columns}

    def rows(**changes: Any) -> Iterator[Split]:
        return _split(itertools.islice(source.lines(), skipped, None), skipped, dialect | changes)

    # Many programs write tabs with no quoting at all, and then a quote is just a character.
    if delimiter == "\t" and _well_formed(rows(quoting=csv.QUOTE_NONE)) > _well_formed(rows()):
        dialect["quoting"] = csv.QUOTE_NONE
    if settings.columns:
        header_line, names = 0, list(settings.columns)
    else:
        header_line, names = _find_header(list(itertools.islice(rows(), SAMPLE_LINES)), source, settings)
    layout = Layout("csv", _distinct(names), source.has_bom)
    return layout, _records(rows(), header_line, layout.columns)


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


def _filled(cells: list[str]) -> int:
    """The width without empty cells at the end."""
    return next((index for index in range(len(cells), 0, -1) if cells[index - 1].strip()), 0)


def _commonest(widths: Iterable[int]) -> tuple[int, int]:
    """The usual width and how many rows have it. The earliest wins a tie."""
    return (Counter(widths).most_common(1) or [(0, 0)])[0]


def _well_formed(rows: Iterable[Split]) -> int:
    widths = Counter(len(cells) for _, cells, problem in rows if not problem and len(cells) > 1)
    return max(widths.values(), default=0)


def _choose_delimiter(head: list[str], suffix: str) -> str:
    def fit(delimiter: str) -> tuple[bool, bool, int]:
        rows = _split(iter(head), 0, {"delimiter": delimiter, "skipinitialspace": True})
        widths = [1 if problem else len(cells) for _, cells, problem in rows if _filled(cells)]
        width, count = _commonest(widths)
        in_header = bool(widths) and widths[0] > 1
        return in_header and width == widths[0], in_header or width > 1, count if width > 1 else 0

    return max("\t,;|" if suffix in (".tsv", ".tab") else ",;\t|", key=fit)


def _find_header(sample: list[Split], source: Source, settings: InputSettings) -> tuple[int, list[str]]:
    rows = [(line, cells) for line, cells, _ in sample if _filled(cells)]
    if not rows:
        below = f" from line {settings.header_line} on" if settings.header_line else ""
        raise UsageError(f"{source.name} is empty{below}. It needs a header line and at least one row.")
    if "\0" in "".join(rows[0][1]):
        raise UsageError(f"{source.name} holds NUL bytes. If it is text, try --set input.encoding=utf-16-le.")
    width, _ = _commonest(_filled(cells) for _, cells in rows)
    if len(rows) > 1 and len(rows[1][1]) == _commonest(len(cells) for _, cells in rows)[0]:
        width = max(width, _filled(rows[1][1]))
    line, cells = rows[0]
    last_unnamed = len(cells) >= width and _filled(cells) >= max(width - 1, 2)
    if _filled(cells) < width and not last_unnamed and not settings.header_line:
        line, cells = next(row for row in rows if _filled(row[1]) >= width)
        # An empty row sets a title apart. Without one, the short line may be the real header.
        if not any(number == line - 1 and not _filled(above) for number, above, _ in sample):
            raise UsageError(
                f"{source.name}: line {rows[0][0]} ({' '.join(rows[0][1]).strip()[:60]!r}) has fewer fields "
                f"than the {width} of line {line}. If it is a title, add --set input.header_line={line}. "
                "If it is the header, put the cells that hold separators in quotes, or set input.delimiter."
            )
    if problem := next(problem for number, _, problem in sample if number == line):
        raise UsageError(
            f"{source.name}: in the header on line {line}, {problem}. Fix it, or set input.delimiter."
        )
    return line, cells[: max(width, _filled(cells))]


def _distinct(names: list[str]) -> list[str]:
    names = [name.strip() or f"column_{index}" for index, name in enumerate(names, 1)]
    taken, counts = set(names), Counter[str]()
    for index, name in enumerate(names):
        counts[name] += 1
        if counts[name] > 1:
            candidates = (f"{name}_{number}" for number in itertools.count(counts[name]))
            names[index] = next(candidate for candidate in candidates if candidate not in taken)
            taken.add(names[index])
    return names


def _records(rows: Iterator[Split], header_line: int, columns: list[str]) -> Iterator[Record]:
    width = len(columns)
    for line, cells, problem in rows:
        if line <= header_line or not (cells and (cells[0].strip() or _filled(cells))):
            continue
        if len(cells) != width and not problem and (len(cells) < width or _filled(cells) > width):
            extra = f"; left over: {cells[width:]!r:.200}" if len(cells) > width else ""
            problem = f"{len(cells)} field{'s' * (len(cells) > 1)} where the header has {width}{extra}"
        yield line, dict(zip(columns, cells, strict=False)), None, problem
