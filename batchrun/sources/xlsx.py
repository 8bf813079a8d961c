"""Read one sheet of a workbook as text.

The cells are streamed from the XML here. openpyxl's reader takes twice as long and cannot tell a formula
that was never calculated from an empty cell; calamine has no number formats and holds the whole sheet.
"""

import itertools
import posixpath
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from openpyxl.utils import column_index_from_string, get_column_letter
from openpyxl.utils.datetime import CALENDAR_MAC_1904, CALENDAR_WINDOWS_1900

from ..errors import UsageError, nearest
from ..job.input_settings import InputSettings
from ..job.row import find_column
from .copies import InputCopy
from .grid import read_grid
from .header_row import Split, filled
from .limits import ROW_LIMIT, check_unpacked, row_too_long
from .source import Source, Table
from .xlsx_numbers import Spelling, builtin_format, plain, spelling_of

_CHUNK = 16_384
# How a workbook spells a character that XML cannot hold. A surrogate is none, and stays as it is.
_ESCAPE = re.compile(r"_x(?![dD][89a-fA-F])([0-9a-fA-F]{4})_")
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, SyntaxError, LookupError, ValueError, ArithmeticError)


class XlsxSource(Source):
    name = "xlsx"

    def read(self, copy: InputCopy, settings: InputSettings) -> Table:
        with _reporting_damage(copy):
            book = _Workbook(copy)
        first = settings.header_line or 1
        rows = itertools.dropwhile(lambda row: row[0] < first, book.rows(_choose_sheet(book, copy, settings)))
        return read_grid(rows, copy, settings, is_sheet=True)


@contextmanager
def _reporting_damage(copy: InputCopy) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, RuntimeError, OSError) as error:
        raise UsageError(
            f"{copy.name} cannot be read as an xlsx workbook ({error}). Save it again as .xlsx with no "
            "password, or name its real format with input.format."
        ) from None


def _choose_sheet(book: _Workbook, copy: InputCopy, settings: InputSettings) -> str:
    if settings.sheet:
        if not (sheet := find_column(settings.sheet, book.sheets)):
            raise UsageError(
                f"input.sheet names {settings.sheet!r}, which is no sheet of {copy.name}. "
                f"{nearest(settings.sheet, book.sheets)}"
            )
        return sheet
    used = [sheet for sheet in book.visible if any(filled(cells) for _, cells, _ in book.rows(sheet))]
    if len(used) > 1:
        raise UsageError(
            f"{copy.name} has {len(used)} filled sheets: {', '.join(map(repr, used[:20]))}. "
            f"Name one, as in --set input.sheet={used[0]!r}."
        )
    if not used:
        raise UsageError(f"{copy.name} is empty. It needs at least a header row.")
    return used[0]


class _Workbook:
    def __init__(self, copy: InputCopy) -> None:
        self._copy, self._zip = copy, zipfile.ZipFile(copy.file)
        check_unpacked(copy.name, copy.size, sum(entry.file_size for entry in self._zip.infolist()))
        main = dict(self._links("").values())["officeDocument"]
        links, book = self._links(main), self._parse(main)
        parts = dict(links.values())
        # Strict and transitional workbooks differ in their namespace.
        self._space = book.tag[: book.tag.find("}") + 1]
        self.sheets: dict[str, str] = {}
        self.visible: list[str] = []
        for sheet in book.iterfind("{*}sheets/{*}sheet"):
            kind, part = links[{name.rpartition("}")[2]: value for name, value in sheet.items()}["id"]]
            if kind == "worksheet":
                self.sheets[sheet.attrib["name"]] = part
                if sheet.get("state", "visible") == "visible":
                    self.visible.append(sheet.attrib["name"])
        self._awaits_calculation = _is_set(book, "calcPr", "fullCalcOnLoad")
        self._spellings = self._read_spellings(parts.get("styles"), _is_set(book, "workbookPr", "date1904"))
        strings = self._stream(parts["sharedStrings"], "si") if "sharedStrings" in parts else ()
        self._strings = list(map(self._text, strings))

    def rows(self, sheet: str) -> Iterator[Split]:
        """A gap between rows gives one empty row."""
        number = characters = 0
        with _reporting_damage(self._copy):
            for row in self._stream(self.sheets[sheet], "row"):
                previous, number = number, int(row.get("r") or number + 1)
                if number > previous + 1:
                    yield number - 1, [], None
                cells, problem = self._cells(row, number)
                # A shared string is stored once, however many cells show it.
                characters += len(cells) + sum(map(len, cells))
                check_unpacked(self._copy.name, self._copy.size, characters)
                yield number, cells, problem

    def _cells(self, row: Element, number: int) -> tuple[list[str], str | None]:
        cells: list[str] = []
        problem, column = None, 0
        value_tag, formula_tag = self._space + "v", self._space + "f"
        for cell in row:
            place = cell.get("r")
            column = column_index_from_string(place.rstrip("0123456789")) if place else column + 1
            kind, text = cell.get("t"), cell.findtext(value_tag)
            # Programs that write formulas without calculating them leave no value, or a 0 and a flag.
            no_value = (
                text is None or (not text and kind != "str") or (text == "0" and self._awaits_calculation)
            )
            if no_value and cell.find(formula_tag) is not None:
                text = "=" + (cell.findtext(formula_tag) or "")
                problem = problem or (
                    f"the formula in {get_column_letter(column)}{number} has no saved result; "
                    "open the workbook in a spreadsheet, recalculate and save it"
                )
            elif kind == "inlineStr":
                text = "".join(map(self._text, cell.findall(self._space + "is")))
            elif not text:
                continue
            elif kind == "s":
                text = self._strings[int(text)]
            elif kind is None or kind == "n":
                text = self._spellings.get(cell.get("s", "0"), plain)(text)
            elif kind == "b":
                text = "TRUE" if text in ("1", "true") else "FALSE"
            else:  # a formula's text, an error such as #N/A, or a date that is ISO already
                text = text.removesuffix("T00:00:00") if kind == "d" else _unescape(text)
            if column != len(cells) + 1:
                if column <= len(cells):
                    raise ValueError(f"cell {place} is out of order")
                cells += [""] * (column - 1 - len(cells))
            cells.append(text)
        return cells, problem

    def _text(self, string: Element) -> str:
        """Its plain text or its styled runs, but not the phonetic guide."""
        tag = self._space + "t"
        if (text := string.findtext(tag)) is None or len(string) > 1:
            text = (text or "") + "".join(run.findtext(tag, "") for run in string.findall(self._space + "r"))
        return _unescape(text)

    def _read_spellings(self, part: str | None, from_1904: bool) -> dict[str, Spelling]:
        if not part:
            return {}
        styles, epoch = self._parse(part), CALENDAR_MAC_1904 if from_1904 else CALENDAR_WINDOWS_1900
        own = {code.get("numFmtId"): code.get("formatCode") for code in styles.iterfind("{*}numFmts/*")}
        used = (style.get("numFmtId", "0") for style in styles.iterfind("{*}cellXfs/*"))
        return {
            str(index): spelling_of(own.get(number) or builtin_format(int(number)), epoch)
            for index, number in enumerate(used)
        }

    def _links(self, part: str) -> dict[str, tuple[str, str]]:
        """By id, the kind and the name of each part that this one refers to."""
        folder, name = posixpath.split(part)
        return {
            link.attrib["Id"]: (
                posixpath.basename(link.attrib["Type"]),
                posixpath.normpath(posixpath.join(folder, link.attrib["Target"])).lstrip("/"),
            )
            for link in self._parse(posixpath.join(folder, "_rels", f"{name}.rels"))
        }

    def _parse(self, part: str) -> Element:
        if self._zip.getinfo(part).file_size > 4 * ROW_LIMIT:
            raise ValueError(f"{part} is far too large")
        return ElementTree.fromstring(self._zip.read(part))

    def _stream(self, part: str, name: str) -> Iterator[Element]:
        """The rows of a sheet or the shared strings, each dropped from the tree once it is whole."""
        builder = ElementTree.TreeBuilder()
        # A root of our own gives a hold on the tree as it grows, with no call into Python for each element.
        document, parser = builder.start("document", {}), ElementTree.XMLParser(target=builder)
        parent_path, tag, unfinished = "*/{*}sheetData" if name == "row" else "*", self._space + name, 0
        with self._zip.open(part) as file:
            while True:
                chunk = file.read(_CHUNK)
                parser.feed(chunk) if chunk else parser.close()
                whole: list[Element] = []
                if (parent := document.find(parent_path)) is not None:
                    if chunk and parent is not document[0] and parent is not document[0][-1]:
                        # What follows the cells is of no use, but the checksum is at its end.
                        while chunk := file.read(_CHUNK):
                            pass
                    whole = parent[: -1 if chunk else None]
                    del parent[: len(whole)]
                unfinished = 0 if whole else unfinished + len(chunk)
                if unfinished > 2 * ROW_LIMIT:
                    raise row_too_long(f"{self._copy.name}: a row in {part}")
                yield from (element for element in whole if element.tag == tag)
                if not chunk:
                    return


def _is_set(book: Element, section: str, flag: str) -> bool:
    return any(found.get(flag) in ("1", "true") for found in book.iterfind("{*}" + section))


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), text) if "_x" in text else text
