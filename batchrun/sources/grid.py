"""From rows of cells, be they a CSV file's or a sheet's, to a header and its records."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator

from ..job.input_settings import InputSettings
from ..layout import Layout
from ..text import plural
from .copies import InputCopy
from .header_row import NUMBER, Header, Split, filled, find_header, shown
from .source import Record, Table

SAMPLE_LINES = 200
_TOTAL = re.compile(r"((grand|sub) ?)?totals?:?|sum|summe|gesamt", re.IGNORECASE)


def read_grid(rows: Iterator[Split], copy: InputCopy, settings: InputSettings, *, is_sheet: bool) -> Table:
    """`rows` start at `input.header_line`, and the empty ones are among them."""
    sample = list(itertools.islice(rows, SAMPLE_LINES))
    if is_sheet:  # A sheet stores no empty cells, where its CSV export would have them.
        widest = max((len(cells) for _, cells, _ in sample), default=0)
        sample = [(line, cells + [""] * (widest - len(cells)), problem) for line, cells, problem in sample]
    header, margin = Header(list(settings.columns), 0, 0, []), 0
    if not settings.columns:
        header = find_header(sample, copy, settings, is_sheet)
        # A table that begins at column B has no column A.
        margin = min(_indent(cells) for line, cells, _ in sample if line >= header.line and filled(cells))
    layout = Layout("csv", distinct(header.names[margin:]), copy.has_bom or is_sheet)
    layout.notes += header.notes
    body = itertools.chain((row for row in sample if row[0] > header.last_line), rows)
    return layout, _records(body, header.names[margin:], margin, layout, copy, settings, is_sheet)


def _indent(cells: list[str]) -> int:
    return next(index for index, cell in enumerate(cells) if cell.strip())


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


def _records(
    rows: Iterator[Split],
    names: list[str],
    margin: int,
    layout: Layout,
    copy: InputCopy,
    settings: InputSettings,
    is_sheet: bool,
) -> Iterator[Record]:
    columns, width = list(layout.columns), len(names)
    # Files that were joined repeat their header. With one column, such a line may as well be a row.
    second_name = names[1] if width > 1 and not settings.columns else None
    repeats, last_line, last_cells = 0, 0, list[str]()
    for line, cells, problem in rows:
        if not (cells and (cells[0].strip() or filled(cells))):
            continue
        if margin:
            if filled(cells[:margin]):
                problem = problem or f"{cells[:margin]!r:.200} is left of the header's first column"
            cells = cells[margin:]
        if is_sheet:
            cells += [""] * (width - len(cells))
        if len(cells) != width and not problem and (len(cells) < width or filled(cells) > width):
            left_over = [cell for cell in cells[width:] if cell.strip()]
            extra = f"; left over: {left_over!r:.200}" if left_over else ""
            problem = f"{plural(len(cells), 'field')} where the header has {width}{extra}"
        if not problem and second_name and cells[1] == second_name and _is_header_again(cells, names):
            repeats += 1
            continue
        last_line, last_cells = line, cells
        yield line, dict(zip(columns, cells)), None, problem  # noqa: B905 (the keyword is slow)
    if repeats:
        layout.notes.append(f"{copy.name}: lines that repeat the header are left out ({repeats:,}).")
    if _is_total(last_cells) and not settings.skip_if:
        layout.notes.append(
            f"{copy.name}: line {last_line} ({shown(last_cells)}) looks like a row of totals, and runs "
            "like any other. To leave it out, set input.skip_if."
        )


def _is_header_again(cells: list[str], names: list[str]) -> bool:
    return [cells[0].removeprefix("\ufeff"), *cells[1 : len(names)]] == names


def _is_total(cells: list[str]) -> bool:
    label, *sums = [cell.strip() for cell in cells if cell.strip()] or [""]
    return bool(_TOTAL.fullmatch(label) and sums and all(map(NUMBER.fullmatch, sums)))
