"""Find the rows in a JSON document: an array, a list inside an object, or one of pandas' tables."""

import json
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from .. import jsontext
from ..errors import UsageError, nearest
from ..job.input_settings import InputSettings
from ..layout import Layout
from .copies import InputCopy
from .grid import distinct
from .json_rows import JsonLinesSource, json_records
from .json_window import Window
from .source import Table
from .text_formats import TextSource, is_json_document

# The line that each row starts on, and its JSON.
Texts = Iterator[tuple[int, str]]
# The keys that lead to a value from the top of the document.
Place = tuple[str, ...]

_OUTLINE_MEMBERS = 200
_OUTLINE_DEPTH = 4
_USUAL_COLUMNS = {"id", "text", "name", "title", "body", "content", "prompt", "question", "label", "url"}
_INTEGER = re.compile(r"-?\d+")
# The names under which a wrapper describes its rows in words.
_ABOUT_ROWS = re.compile(
    r"status|object|kind|source|version|next.*|prev.*|.*(cursor|token|date|time|stamp|_at)"
)
_TROUBLE = re.compile("error|warning|fail", re.IGNORECASE)
_SPOOL_CHUNK = 16_384
_AS_ONE_ROW = "If the file is one row, put it in [ ], or keep it on one line and set input.format=jsonl."
_TWO_OBJECTS = re.compile(r"\{[^\r\n]*[^\[,:\s][ \t]*[\r\n]\s*\{")


class JsonSource(TextSource):
    name = "json"

    def real_format(self, copy: InputCopy, settings: InputSettings) -> str | None:
        head = copy.head().lstrip()
        is_one_value = head.startswith(("{", "[")) and not _TWO_OBJECTS.match(head)
        return None if is_one_value or is_json_document(head, settings) else "jsonl"

    def read(self, copy: InputCopy, settings: InputSettings) -> Table:
        layout = Layout("jsonl")
        with copy.text() as file:
            window = Window(file, copy.name)
            if window.peek() != "{":
                outline = []
            else:
                outline = _outline(window)
                if window.peek():
                    return JsonLinesSource().read(copy, settings)
        texts = _Document(copy, settings, layout.notes).rows(outline)
        return layout, json_records(texts, layout, compact=True)


def _outline(window: Window, depth: int = 0) -> Any:
    """The next value with only the first element of each list, and the first members of each object."""
    if window.peek() == "[":
        return [_parsed(text) for index, (_, text) in enumerate(window.elements()) if index == 0]
    if window.peek() != "{" or depth == _OUTLINE_DEPTH:
        return _parsed(window.take_value()[1])
    found: dict[str, Any] = {}
    for name in window.members():
        if len(found) < _OUTLINE_MEMBERS:
            found[name] = _outline(window, depth + 1)
        else:
            window.take_value()
    return found


def _parsed(text: str) -> Any:
    """Only the kind of a value matters here, so every number is a float."""
    return json.loads(text, parse_int=float)


class _Document:
    def __init__(self, copy: InputCopy, settings: InputSettings, notes: list[str]) -> None:
        self._copy, self._settings, self._notes = copy, settings, notes

    def rows(self, outline: Any) -> Texts:
        place = self._named_place(outline)
        value = _value_at(outline, place)
        if isinstance(value, list):
            return self._listed(place, list(self._settings.columns))
        if value.keys() - {"index"} == {"columns", "data"} and _holds(value, list):
            return self._split(place, has_index="index" in value)
        if value.keys() == {"schema", "data"} and "fields" in _value_at(value, ("schema",), dict):
            return self._described(place, value["schema"])
        lists = _row_lists(value, place)
        if self._settings.orient or (_holds(value, dict) and (not lists or _are_alike(value))):
            return self._keyed(place, value)
        if _holds(value, list) and not lists:
            return self._transposed(place)
        if len(lists) == 1 and not _value_at(outline, lists[0]) and not _is_empty_wrapper(value):
            raise self._row_or_wrapper(lists[0])
        if lists:
            return self._only_list(lists)
        if value and all(map(_INTEGER.fullmatch, value)):
            return self._labelled(self._members(place), is_counted=_is_counted(value))
        return self._one_row(place, value)

    def _say(self, note: str) -> None:
        self._notes.append(f"{self._copy.name}: {note}")

    def _named_place(self, outline: Any) -> Place:
        if not (records := self._settings.records):
            return ()
        for place in ((records,), tuple(records.split("."))):
            if isinstance(_value_at(outline, place), list | dict):
                return place
        hint = "The file is an array, so remove that setting."
        if isinstance(outline, dict):
            hint = nearest(records, [".".join(place) for place in _row_lists(outline, ())] or list(outline))
        raise UsageError(f"input.records names {records!r}, which is no list in {self._copy.name}. {hint}")

    def _at(self, place: Place) -> Iterator[Window]:
        """Gives the window once, in front of that value."""
        with self._copy.text() as file:
            window = Window(file, self._copy.name)
            for key in place:
                for name in window.members():
                    if name == key:
                        break
                    _outline(window)
            yield window
            if not place and window.peek():
                raise window.malformed("more follows the end of the array")

    def _elements(self, place: Place) -> Texts:
        for window in self._at(place):
            yield from window.elements()

    def _members(self, place: Place) -> Iterator[tuple[int, str, str]]:
        """The line, the key and the JSON of each."""
        for window in self._at(place):
            for name in window.members():
                line, text = window.take_value()
                yield line, name, text if text.startswith("{") else f'{{"value":{text}}}'

    def _only_list(self, lists: list[Place]) -> Texts:
        names = [".".join(place) for place in lists]
        if len(lists) > 1:
            raise UsageError(
                f"{self._copy.name} has {len(lists)} lists: {', '.join(map(repr, names[:20]))}. "
                f"Name the one with the rows, as in --set input.records={names[0]}."
            )
        self._say(f"the rows are the list {names[0]!r}. {_AS_ONE_ROW}")
        return self._listed(lists[0], list(self._settings.columns))

    def _listed(self, place: Place, names: list[str]) -> Texts:
        """Where the first element is an array, the rows are arrays of cells."""
        for index, (line, text) in enumerate(self._elements(place)):
            if index == 0 and text.startswith("[") and not names:
                names = distinct([""] * len(_parsed(text)))
                self._say("its rows have no names, so they are column_1 and so on. input.columns names them.")
            if names and text.startswith("["):
                cells = [cell for _, cell in Window.of(text).elements()]
                if len(cells) == len(names):
                    text = _row(names, cells)
            yield line, text

    def _split(self, place: Place, has_index: bool) -> Texts:
        names = [_name(text) for _, text in self._elements((*place, "columns"))]
        rows = self._listed((*place, "data"), distinct(names))
        if not has_index:
            yield from rows
            return
        with tempfile.TemporaryFile() as spool:
            labels = _spooled(spool, (_name(text) for _, text in self._elements((*place, "index"))))
            labelled = ((line, next(labels, ""), text) for line, text in rows)
            yield from self._labelled(labelled, is_counted=True)

    def _described(self, place: Place, schema: dict[str, Any]) -> Texts:
        """pandas calls an unnamed index `index`. With it, each row below a deleted one would look changed."""
        has_counter = "pandas_version" in schema and schema.get("primaryKey") == ["index"]
        for line, text in self._listed((*place, "data"), []):
            if has_counter and self._settings.key != "index":
                text = re.sub(r'^\{\s*"index":\s*\d+,', "{", text)
            yield line, text

    def _keyed(self, place: Place, outline: dict[str, Any]) -> Texts:
        orient: str | None = self._settings.orient
        if not orient:
            if not (orient := _orient(outline, self._settings.key)):
                raise UsageError(
                    f"{self._copy.name} is an object of objects, and {next(iter(outline))!r} could be a "
                    "row or a column. For a row, add --set input.orient=index. For a column, add --set "
                    f"input.orient=columns. {_AS_ONE_ROW}"
                )
            kind = "column" if orient == "columns" else "row"
            self._say(f"each key such as {next(iter(outline))!r} is a {kind}. If not, set input.orient.")
        if orient == "columns":
            return self._transposed(place)
        return self._labelled(self._members(place), is_counted=_is_counted(outline))

    def _transposed(self, place: Place) -> Texts:
        """The columns come one after the other, so they wait in a file until the last is read."""
        with tempfile.TemporaryFile() as spool:
            columns = {}
            for window in self._at(place):
                for name in window.members():
                    columns[name] = _spooled(spool, _column_cells(window))
            yield from self._labelled(self._across(columns), is_counted=True)

    def _across(self, columns: dict[str, Iterator[Any]]) -> Iterator[tuple[int, str, str]]:
        while any(cells := [next(column, None) for column in columns.values()]):
            if not all(cells) or len({cell[1] for cell in filter(None, cells)}) > 1:
                raise UsageError(
                    f"{self._copy.name}: the columns {', '.join(map(repr, list(columns)[:5]))} do not have "
                    f"the same rows. Export it again. {_AS_ONE_ROW}"
                )
            lines, labels, texts = zip(*filter(None, cells), strict=True)
            yield lines[0], labels[0], _row(columns, texts)

    def _labelled(self, rows: Iterable[tuple[int, str, str]], is_counted: bool) -> Texts:
        """A row's label becomes a column, unless it only counts the rows and no key asks for it."""
        key = self._settings.key
        for line, label, text in rows:
            if text.startswith("{"):
                row = {name.casefold(): value for name, value in json.loads(text, parse_int=str).items()}
                name = "key" if "id" in row else "id"
                if key and key.casefold() not in row:
                    name = key
                elif (is_counted and _INTEGER.fullmatch(label)) or label == row.get("id") or name in row:
                    name = ""
                if name:
                    text = f"{json.dumps({name: label})[:-1]}{',' if row else ''}{text[1:]}"
            yield line, text

    def _row_or_wrapper(self, place: Place) -> UsageError:
        name = ".".join(place)
        return UsageError(
            f"{self._copy.name} is one JSON object. If its rows are in {name!r}, add --set "
            f"input.records={name}. {_AS_ONE_ROW}"
        )

    def _one_row(self, place: Place, outline: dict[str, Any]) -> Texts:
        for name, value in outline.items():
            if _holds(value, dict) and _are_alike(value):
                raise self._row_or_wrapper((*place, name))
        lists = [name for name, value in outline.items() if isinstance(value, list)]
        if len(lists) == 1 and _USUAL_COLUMNS.isdisjoint(map(str.casefold, outline)):
            # input.records is no remedy here, as it needs a list of objects or arrays.
            raise UsageError(
                f"{self._copy.name} is one JSON object, and {lists[0]!r} in it is a list of plain values. "
                "If each value is a row, remove the object's other keys, as in "
                f"{{{json.dumps(lists[0], ensure_ascii=False)}: [...]}}. {_AS_ONE_ROW}"
            )
        if outline:
            self._say("it is one JSON object, and so one row. If its keys are ids, set input.orient=index.")
            for window in self._at(place):
                yield window.take_value()


def _value_at(outline: Any, place: Place, kind: type = object) -> Any:
    """An empty tuple where there is no value of that kind."""
    for key in place:
        outline = outline.get(key, ()) if isinstance(outline, dict) else ()
    return outline if isinstance(outline, kind) else ()


def _holds(value: Any, kind: type) -> bool:
    """Whether it is an object with only this kind of value."""
    return isinstance(value, dict) and bool(value) and all(isinstance(one, kind) for one in value.values())


def _are_alike(objects: dict[str, dict[str, Any]]) -> bool:
    return len(objects) > 1 and bool(set.intersection(*map(set, objects.values())))


def _is_counted(labels: Iterable[str]) -> bool:
    return "0" in labels and all(map(_INTEGER.fullmatch, labels))


def _row_lists(outline: dict[str, Any], place: Place) -> list[Place]:
    """The lists that could hold rows. An empty one counts, since tomorrow it may be the one that is full."""
    found: list[Place] = []
    for name, value in outline.items():
        if isinstance(value, list) and all(isinstance(first, dict | list) for first in value):
            found.append((*place, name))
        elif isinstance(value, dict):
            found += _row_lists(value, (*place, name))
    return found


def _is_empty_wrapper(outline: dict[str, Any]) -> bool:
    """Whether an object says only that there are no rows, and is neither a row nor an error's report."""
    for name, value in outline.items():
        if name.casefold() in _USUAL_COLUMNS or (
            isinstance(value, list) and (value or _TROUBLE.search(name))
        ):
            return False
        if (
            isinstance(value, str)
            and value
            and (_TROUBLE.search(value) or not _ABOUT_ROWS.fullmatch(name.lower()))
        ):
            return False
        if isinstance(value, dict) and not _is_empty_wrapper(value):
            return False
    return True


def _orient(table: dict[str, dict[str, Any]], key: str | None) -> str | None:
    """Whether the outer keys are `columns` or the `index` of the rows. None where nothing tells."""
    outer, inner = list(table), list(next(iter(table.values())))
    if any(values.keys() != set(inner) for values in table.values()):
        return "index"
    if not inner:
        return "columns"
    by_outer = [list(values.values()) for values in table.values()]
    by_inner = [[values[name] for values in table.values()] for name in inner]
    # Each is a sign that these keys name columns, given their values. The surest comes first.
    signs: list[Callable[[list[str], list[list[Any]]], bool]] = [
        lambda names, _: not all(map(_INTEGER.fullmatch, names)),
        lambda _, columns: all(len(set(map(type, column)) - {type(None)}) < 2 for column in columns),
        lambda names, _: any(name == key or name.casefold() in _USUAL_COLUMNS for name in names),
    ]
    for sign in signs:
        if (is_outer := sign(outer, by_outer)) != sign(inner, by_inner):
            return "columns" if is_outer else "index"
    # Outer keys with digits are ids. Inner ones with digits may just as well be columns such as q1.
    are_ids = [all(re.search(r"\d", name) for name in names) for names in (outer, inner)]
    return "index" if are_ids == [True, False] else None


def _name(text: str) -> str:
    return str(json.loads(text)) if text.startswith('"') else text


def _row(names: Iterable[str], cells: Iterable[str]) -> str:
    """From each cell's own JSON, so that no number loses digits."""
    return "{" + ",".join(f"{json.dumps(name)}:{cell}" for name, cell in zip(names, cells, strict=True)) + "}"


def _column_cells(window: Window) -> Iterator[tuple[int, str, str]]:
    """The line, the row's label and the JSON of each."""
    if window.peek() == "[":
        yield from ((line, str(index), text) for index, (line, text) in enumerate(window.elements()))
        return
    for label in window.members():
        line, text = window.take_value()
        yield line, label, text


def _spooled(spool: IO[bytes], values: Iterable[Any]) -> Iterator[Any]:
    """Append the values to the file now, and read them back later, a few at a time."""
    start = spool.seek(0, 2)
    spool.writelines(jsontext.encode(value) + b"\n" for value in values)
    end = spool.tell()

    def read_back(at: int) -> Iterator[Any]:
        while at < end:
            spool.seek(at)
            for line in spool.readlines(_SPOOL_CHUNK):
                if at < end:
                    at += len(line)
                    yield jsontext.loads(line)

    return read_back(start)
