"""Walk through a JSON document of any size, a value at a time."""

import io
import json
import re
from collections.abc import Iterator
from typing import TextIO

from ..errors import UsageError
from .copies import CHUNK
from .limits import NESTING_LIMIT, ROW_LIMIT, row_too_long

TOO_DEEP = f"nested deeper than the limit of {NESTING_LIMIT} levels"
_SPACE = re.compile(r"[ \t\r\n]*")


class Window:
    """The part of a JSON document that is being read, so that memory holds one element and not the array."""

    _decode = json.JSONDecoder(parse_int=str, parse_float=str).raw_decode

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._at, self._line = "", 0, 1

    @classmethod
    def of(cls, text: str) -> Window:
        return cls(io.StringIO(text), "")

    def elements(self) -> Iterator[tuple[int, str]]:
        """The line and the text of each value in the array that comes next."""
        return (self.take_value() for _ in self._entries("[", "]"))

    def members(self) -> Iterator[str]:
        """The keys of the object that comes next. The caller takes the value of each."""
        for _ in self._entries("{", "}"):
            if self.peek() != '"':
                raise self.malformed("expected a key in double quotes")
            name = json.loads(self.take_value()[1]).encode(errors="replace").decode()
            self.take(":")
            yield name

    def _entries(self, opening: str, closing: str) -> Iterator[None]:
        self.take(opening)
        if self.peek() == closing:
            self.take(closing)
            return
        yield
        while self.take("," + closing) == ",":
            yield

    def peek(self) -> str:
        """The next character after any space, or nothing at the end."""
        if (found := self._text[self._at : self._at + 1]) > " ":
            return found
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
                raise UsageError(f"{self._name}: line {self._line} is {TOO_DEEP}. Flatten it.") from None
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
            f"{self._name} is not valid JSON at line {self._line}: {problem}. Fix it, or export it again."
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
