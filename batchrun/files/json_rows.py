"""Read JSON objects: one on each line, or the elements of one array."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

import msgspec

from .. import jsontext
from ..errors import UsageError
from .limits import NESTING_LIMIT, ROW_LIMIT, nests_too_deeply, row_too_long
from .records import Layout, Record, Table
from .source import CHUNK, Source

# Objects keyed by ids would otherwise make a table as wide as it is long.
COLUMN_LIMIT = 2_000
_TOO_DEEP = f"nested deeper than the limit of {NESTING_LIMIT} levels"
_SPACE = re.compile(r"[ \t\r\n]*")


def read_json_lines(source: Source) -> Table:
    layout = Layout("jsonl")
    return layout, _records(_lines(source), layout, compact=False)


def read_json_array(source: Source) -> Table:
    layout = Layout("jsonl")
    return layout, _records(_elements(source), layout, compact=True)


def _records(texts: Iterator[tuple[int, str]], layout: Layout, compact: bool) -> Iterator[Record]:
    known: set[str] = set()
    for line, text in texts:
        try:
            values = jsontext.loads(text)
            problem = None if isinstance(values, dict) else "not a JSON object"
        except RecursionError:
            problem = _TOO_DEEP
        except ValueError as error:
            problem = f"not valid JSON ({_fault(text, error)})"
        if not problem and text.count("{") + text.count("[") > NESTING_LIMIT and nests_too_deeply(values):
            problem = _TOO_DEEP
        if problem:
            yield line, {}, None, f"{problem}: {text[:300]}"
            continue
        if len(known) < COLUMN_LIMIT and not known.issuperset(values):
            layout.columns += [name for name in values if name not in known][:COLUMN_LIMIT]
            known.update(values)
        yield line, values, msgspec.json.format(text, indent=-1) if compact else text, None


def _fault(text: str, error: ValueError) -> str:
    """Python writes NaN and half characters without a word, and the decoder's words for them mislead."""
    try:
        jsontext.dumps(json.loads(text, parse_constant=str))
    except UnicodeEncodeError as half:
        return f"{half.object[half.start]!a} is half of a character; remove it"
    except (ValueError, RecursionError):
        return str(error).removeprefix("JSON is malformed: ")
    return "it has NaN or Infinity; write null instead"


def _lines(source: Source) -> Iterator[tuple[int, str]]:
    started = False
    for number, line in enumerate(source.lines(), 1):
        if text := line.strip():
            if not started and text in ("{", "["):
                raise UsageError(
                    f"{source.name} is one JSON document over several lines. Give one object a line, as "
                    "`jq -c` writes them, or an array of objects, as from `jq .items`."
                )
            started = True
            yield number, text


def _elements(source: Source) -> Iterator[tuple[int, str]]:
    with source.text() as file:
        window = _Window(file, source.name)
        window.take("[")
        if window.peek() == "]":
            window.take("]")
        else:
            yield window.take_value()
            while window.take(",]") == ",":
                yield window.take_value()
        if window.peek():
            raise window.malformed("more follows the end of the array")


class _Window:
    """The part of a JSON document that is being read, so that memory holds one element and not the array."""

    _decode = json.JSONDecoder(parse_int=str, parse_float=str).raw_decode

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character after any space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space
            self._advance(space.end())
            if self._at < len(self._text) or not self._grow():
                return self._text[self._at : self._at + 1]

    def take(self, allowed: str) -> str:
        if not (found := self.peek()) or found not in allowed:
            wanted = " or ".join(map(repr, allowed))
            raise self.malformed(f"expected {wanted} but found {repr(found) if found else 'the end'}")
        self._at += 1
        return found

    def take_value(self) -> tuple[int, str]:
        """Its line and its text."""
        self.peek()
        while True:
            try:
                _, end = self._decode(self._text, self._at)
            except RecursionError:
                raise UsageError(f"{self._name}: line {self._line} is {_TOO_DEEP}. Flatten it.") from None
            except json.JSONDecodeError as error:
                # An element that the window cuts off fails at the edge, or in its last string.
                cut_off = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if cut_off and self._grow():
                    continue
                self._advance(error.pos)
                raise self.malformed(
                    error.msg.lower().removesuffix(" at").removesuffix(" starting")
                ) from None
            if end < len(self._text) - 2 or not self._grow():  # a number may go on
                found = self._line, self._text[self._at : end]
                self._advance(end)
                return found

    def malformed(self, problem: str) -> UsageError:
        return UsageError(
            f"{self._name} is not a valid JSON array at line {self._line}: {problem}. "
            "Fix it, or export it again."
        )

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _grow(self) -> bool:
        if len(self._text) - self._at > ROW_LIMIT:
            raise row_too_long(f"{self._name}: the element at line {self._line}")
        if more := self._file.read(CHUNK):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
