"""From rows of cells, be they a CSV file's or a sheet's, to a header and its records."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

from ..errors import UsageError
from ..job.input_settings import InputSettings
from .records import Record
from .source import Source

SAMPLE_LINES = 200
# A row's first line, its cells, and why it could not be split.
Split = tuple[int, list[str], str | None]


def read_grid(
    rows: Iterator[Split], source: Source, settings: InputSettings
) -> tuple[list[str], Iterator[Record]]:
    """`rows` start at `input.header_line`, and the empty ones are among them."""
    sample = list(itertools.islice(rows, SAMPLE_LINES))
    if not source.is_text:  # a sheet stores no empty cells, where its CSV export would have them
        widest = max((len(cells) for _, cells, _ in sample), default=0)
        sample = [(line, cells + [""] * (widest - len(cells)), problem) for line, cells, problem in sample]
    header_line, names, margin = 0, list(settings.columns), 0
    if not names:
        header_line, names = _find_header(sample, source, settings)
        # A table that begins at column B has no column A.
        margin = min(_indent(cells) for line, cells, _ in sample if line >= header_line and filled(cells))
    columns = distinct(names[margin:])
    body = itertools.dropwhile(lambda row: row[0] <= header_line, itertools.chain(sample, rows))
    return columns, _records(body, columns, margin, ragged=not source.is_text)


def _indent(cells: list[str]) -> int:
    return next(index for index, cell in enumerate(cells) if cell.strip())


def filled(cells: list[str]) -> int:
    """The width without empty cells at the end."""
    return next((index for index in range(len(cells), 0, -1) if cells[index - 1].strip()), 0)


def commonest(widths: Iterable[int]) -> tuple[int, int]:
    """The usual width and how many rows have it. The earliest wins a tie."""
    return (Counter(widths).most_common(1) or [(0, 0)])[0]


def _find_header(sample: list[Split], source: Source, settings: InputSettings) -> tuple[int, list[str]]:
    rows = [(line, cells) for line, cells, _ in sample if filled(cells)]
    if not rows:
        below = f" from line {settings.header_line} on" if settings.header_line else ""
        raise UsageError(f"{source.name} is empty{below}. It needs a header line and at least one row.")
    if "\0" in "".join(rows[0][1]):
        raise UsageError(f"{source.name} holds NUL bytes. If it is text, try --set input.encoding=utf-16-le.")
    width, _ = commonest(filled(cells) for _, cells in rows)
    if len(rows) > 1 and len(rows[1][1]) == commonest(len(cells) for _, cells in rows)[0]:
        width = max(width, filled(rows[1][1]))
    line, cells = rows[0]
    last_unnamed = len(cells) >= width and filled(cells) >= max(width - 1, 2)
    if filled(cells) < width and not last_unnamed and not settings.header_line:
        line, cells = next(row for row in rows if filled(row[1]) >= width)
        # An empty row sets a title apart. Without one, the short line may be the real header.
        if not any(number == line - 1 and not filled(above) for number, above, _ in sample):
            remedy = (
                "put the cells that hold separators in quotes, or set input.delimiter"
                if source.is_text
                else "give every column a name"
            )
            raise UsageError(
                f"{source.name}: line {rows[0][0]} ({' '.join(rows[0][1]).strip()[:60]!r}) has fewer fields "
                f"than the {width} of line {line}. If it is a title, add --set input.header_line={line}. "
                f"If it is the header, {remedy}."
            )
    if problem := next(problem for number, _, problem in sample if number == line):
        raise UsageError(
            f"{source.name}: in the header on line {line}, {problem}. Fix it, or set input.delimiter."
        )
    return line, cells[: max(width, filled(cells))]


def distinct(names: list[str]) -> list[str]:
    names = [name.strip() or f"column_{index}" for index, name in enumerate(names, 1)]
    taken, counts = set(names), Counter[str]()
    for index, name in enumerate(names):
        counts[name] += 1
        if counts[name] > 1:
            candidates = (f"{name}_{number}" for number in itertools.count(counts[name]))
            names[index] = next(candidate for candidate in candidates if candidate not in taken)
            taken.add(names[index])
    return names


def _records(rows: Iterator[Split], columns: list[str], margin: int, ragged: bool) -> Iterator[Record]:
    width = len(columns)
    for line, cells, problem in rows:
        if not (cells and (cells[0].strip() or filled(cells))):
            continue
        if margin:
            if filled(cells[:margin]):
                problem = problem or f"{cells[:margin]!r:.200} is left of the header's first column"
            cells = cells[margin:]
        if ragged:
            cells += [""] * (width - len(cells))
        if len(cells) != width and not problem and (len(cells) < width or filled(cells) > width):
            left_over = [cell for cell in cells[width:] if cell.strip()]
            extra = f"; left over: {left_over!r:.200}" if left_over else ""
            problem = f"{len(cells)} field{'s' * (len(cells) > 1)} where the header has {width}{extra}"
        yield line, dict(zip(columns, cells, strict=False)), None, problem
