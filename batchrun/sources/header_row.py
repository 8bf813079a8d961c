"""Which lines of a table are its header. Where that is in doubt, the user is asked."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from ..errors import Failure, UsageError
from ..job.input_settings import InputSettings
from ..job.row import Row
from ..job.templates import Condition
from .copies import InputCopy

# A row's first line, its cells, and why it could not be split.
Split = tuple[int, list[str], str | None]

NUMBER = re.compile(r"\s*[-+]?[$€£]?\d[\d.,]*%?\s*")
_DATE = re.compile(r"\s*\d{1,4}([-/.])\d\d?\1\d{1,4}([ T][\d:.+Z-]+)?\s*")
_YEAR = re.compile(r"\s*(19|20)\d\d(\.?\d\d)?\s*")
_MISSING = re.compile(r"\s*(|n/?a|nan|null|none|unknown|tbd|#.*|[-?.]+)\s*", re.IGNORECASE)
_WORD = re.compile(r"\s*[^\W\d][\w.-]*\s*")
_LONGEST_TITLE = 10
# Fewer values than this do not show what kind of value a column holds.
_FEWEST_VALUES = 2


class _Line(NamedTuple):
    number: int
    cells: list[str]

    def __str__(self) -> str:
        return f"line {self.number} ({shown(self.cells)})"


class Header(NamedTuple):
    names: list[str]
    line: int
    # The rows begin after this line.
    last_line: int
    notes: list[str]


def shown(cells: list[str]) -> str:
    return repr(" ".join(filter(None, map(str.strip, cells)))[:60])


def filled(cells: list[str]) -> int:
    """The width without empty cells at the end."""
    return next((index for index in range(len(cells), 0, -1) if cells[index - 1].strip()), 0)


def commonest(widths: Iterable[int]) -> tuple[int, int]:
    """The usual width and how many rows have it. The earliest wins a tie."""
    return (Counter(widths).most_common(1) or [(0, 0)])[0]


def find_header(sample: list[Split], copy: InputCopy, settings: InputSettings, is_sheet: bool) -> Header:
    lines = [_Line(number, cells) for number, cells, _ in sample if filled(cells)]
    if not lines:
        place = f" from line {settings.header_line} on" if settings.header_line else ""
        raise UsageError(f"{copy.name} is empty{place}. It needs at least a header line.")
    blanks = {number for number, cells, _ in sample if not filled(cells)}
    width, _ = commonest(filled(cells) for _, cells in lines)
    if len(lines) > 1 and len(lines[1].cells) == commonest(len(cells) for _, cells in lines)[0]:
        width = max(width, filled(lines[1].cells))
    if len(lines) == 2 and lines[1].number - 1 in blanks:  # A title and a header, with no rows.
        width = max(width, filled(lines[1].cells))
    title = [] if settings.header_line else _title(lines, blanks, width, copy, is_sheet)
    header, *body = lines[len(title) :]
    if problem := next(problem for number, _, problem in sample if number == header.number):
        raise UsageError(
            f"{copy.name}: in the header on line {header.number}, {problem}. Fix it, or set input.delimiter."
        )
    names = header.cells[: max(width, filled(header.cells))]
    notes = [f"{copy.name}: {line} is left out, as a title." for line in title]
    if settings.header_rows:
        extra = body[: settings.header_rows - 1]
    elif extra := _survey_lines(names, body):
        notes += (f"{copy.name}: {line} is left out, as part of the header." for line in extra)
    elif body:
        if not settings.header_line:
            _refuse_data_as_header(header, body, copy)
        _refuse_header_as_data(names, body, copy, settings)
    return Header(names, header.number, [header, *extra][-1].number, notes)


def _title(lines: list[_Line], blanks: set[int], width: int, copy: InputCopy, is_sheet: bool) -> list[_Line]:
    """The lines above the header."""
    first = lines[0]
    if width == 1:
        _refuse_title_of_one_column(lines, blanks, copy)
    is_last_unnamed = len(first.cells) >= width and filled(first.cells) >= max(width - 1, 2)
    if filled(first.cells) >= width or is_last_unnamed:
        return []
    header = next(line for line in lines if filled(line.cells) >= width)
    title = lines[: lines.index(header)]
    # An empty row sets a title apart. Without one, the short line may be the real header.
    if header.number - 1 in blanks and not _could_be_table(title, header):
        return title
    remedy = "give every column a name"
    if not is_sheet:
        remedy = "put the cells that hold separators in quotes, or add --set input.delimiter=tab"
    raise UsageError(
        f"{copy.name}: {first} has fewer fields than the {width} of line {header.number}. "
        f"If it is a title, add --set input.header_line={header.number}. If it is the header, {remedy}."
    )


def _could_be_table(title: list[_Line], header: _Line) -> bool:
    """Whether the table may begin at the title, and only have an empty row in it."""
    first = [cell for cell in title[0].cells if cell.strip()]
    if len(title) > _LONGEST_TITLE:
        return True
    if all(map(_WORD.fullmatch, first)) and (len(title) > 1 or first[0].islower()):
        return True
    cells = [cell for cell in header.cells if cell.strip()]
    is_sentence = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
    return is_sentence or all(map(NUMBER.fullmatch, cells))


def _refuse_title_of_one_column(lines: list[_Line], blanks: set[int], copy: InputCopy) -> None:
    """With one column a title is as wide as the header, so only its wording gives it away."""
    header = next((line for line in lines if not re.match(r"#.*:|```", line.cells[0])), lines[0])
    if len(lines) > 2 and header is lines[0]:
        is_set_apart = lines[1].number - 1 in blanks and lines[2].number - 1 not in blanks
        if is_set_apart and _WORD.fullmatch(lines[1].cells[0]) and not _WORD.fullmatch(header.cells[0]):
            header = lines[1]
    if header is not lines[0]:
        raise UsageError(
            f"{copy.name}: {lines[0]} looks like a title. If the header is {header}, add --set "
            f"input.header_line={header.number}. If not, add --set input.header_line={lines[0].number}."
        )


def _survey_lines(names: list[str], body: list[_Line]) -> list[_Line]:
    if body and _is_surveymonkey_line(body[0].cells, names):
        return body[:1]
    # Qualtrics writes each column's question below its name, and then its id.
    for count, line in enumerate(body[:2], 1):
        if all(re.match(r"""\{["']ImportId["']:""", cell) for cell in line.cells if cell):
            return body[:count]
    return []


def _is_surveymonkey_line(cells: list[str], names: list[str]) -> bool:
    """It has the kind of answer, or the choices, below each question, and nothing below the ids."""
    named = [index for index, name in enumerate(names) if name.strip()]
    if any(_cell_at(cells, index).strip() for index in named[:2]):
        return False
    labels = set(filter(None, map(str.strip, cells)))
    if "Open-Ended Response" in labels or labels == {"Response"}:
        return True
    # Beside other text, `Response` may be an ordinary value.
    return "Response" in labels and "respondentid" in map(_letters, names)


def _typed_columns(lines: list[_Line]) -> dict[int, re.Pattern[str]]:
    """By position, the columns that hold only numbers or only dates, with the pattern of their values."""
    found = {}
    for index in range(max((len(line.cells) for line in lines), default=0)):
        values = [cell for line in lines if not _MISSING.fullmatch(cell := _cell_at(line.cells, index))]
        for kind in (NUMBER, _DATE):
            if len(values) >= _FEWEST_VALUES and all(map(kind.fullmatch, values)):
                found[index] = kind
    return found


def _cell_at(cells: list[str], index: int) -> str:
    return cells[index] if index < len(cells) else ""


def _refuse_data_as_header(header: _Line, body: list[_Line], copy: InputCopy) -> None:
    if not any(NUMBER.fullmatch(cell) or _DATE.fullmatch(cell) for cell in header.cells):
        return
    typed = _typed_columns(body)
    names = [_cell_at(header.cells, index).strip() for index in typed]
    if not typed or not all(kind.fullmatch(name) for kind, name in zip(typed.values(), names, strict=True)):
        return
    # Columns are often named after years, or counted off as pandas does.
    numbers = [cell.strip() for cell in header.cells if NUMBER.fullmatch(cell)]
    is_counted = any(numbers == [str(start + n) for n in range(len(numbers))] for start in (0, 1))
    if all(map(_YEAR.fullmatch, names)) or (is_counted and len(numbers) > 1):
        return
    raise UsageError(
        f"{copy.name}: {header} looks like a row, and not like a header. If the file has no header, name "
        "its columns, as in --set 'input.columns=[text, label]'. "
        f"If that line is the header, add --set input.header_line={header.number}."
    )


def _refuse_header_as_data(
    names: list[str], body: list[_Line], copy: InputCopy, settings: InputSettings
) -> None:
    first = body[0]
    if not _looks_like_header(first.cells, names, body[1:]) or _is_skipped(first.cells, names, settings):
        return
    raise UsageError(
        f"{copy.name}: {first} looks like part of the header. To leave it out, add --set "
        f"input.header_rows=2 (or more). If it has the columns' names, add --set "
        f"input.header_line={first.number}. If it is a row like the others, add --set input.header_rows=1."
    )


def _looks_like_header(cells: list[str], names: list[str], below: list[_Line]) -> bool:
    if len(names) < 2 or len(cells) < len(names):
        return False
    if any(NUMBER.fullmatch(cell) or _DATE.fullmatch(cell) for cell in cells):
        return False
    pairs = list(zip(names, cells, strict=False))
    respelled = [cell for name, cell in pairs if cell != name and _letters(cell) == _letters(name) != ""]
    if len(respelled) >= len(names) / 2:
        return True
    # A name that spans several columns leaves all but the first of them unnamed.
    named = [index for index, name in enumerate(names) if name.strip()]
    subheadings = [cell for name, cell in pairs[named[0] :] if cell.strip() and not name.strip()]
    if len(subheadings) > 1 and all(len(cell) < 40 for cell in subheadings):
        return True
    typed = _typed_columns(below)
    texts = [index for index, cell in enumerate(cells) if not _MISSING.fullmatch(cell)]
    labels = [index for index in texts if index in typed]
    # One odd value is only a bad cell, unless the row has nothing else, as with a row of units.
    return len(labels) > 1 or bool(labels and (subheadings or labels == texts))


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text).casefold()


def _is_skipped(cells: list[str], names: list[str], settings: InputSettings) -> bool:
    if not settings.skip_if:
        return False
    try:
        row = Row(zip(map(str.strip, names), cells, strict=False))
        return Condition(settings.skip_if, "input.skip_if").holds(row)
    except Failure:
        return False
