"""The job file's `input` section."""

import codecs
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from ..errors import UsageError
from .locations import WrittenLocation
from .values import Count, Text, TimeLimit, bad, check


def _encoding(value: Any, where: str) -> str:
    try:
        "".encode(check(Text, value, where))
        return codecs.lookup(value).name
    except LookupError, TypeError:
        raise bad(where, value, "an encoding such as utf-8, utf-16, cp1252 or cp850") from None


def _delimiter(value: Any, where: str) -> str:
    character: str = "\t" if value in ("tab", r"\t") else check(Text, value, where)
    if len(character) != 1 or character in '"\r\n':
        raise bad(where, value, "one character, or `tab`")
    return character


@dataclass(frozen=True)
class InputSettings:
    path: WrittenLocation | None = None
    query: Text | None = None
    table: Text | None = None
    key: Text | None = None
    skip_if: Text | None = None
    ignore: tuple[Text, ...] = ()
    encoding: Annotated[str, _encoding] = "utf-8"
    delimiter: Annotated[str, _delimiter] | None = None
    columns: tuple[Text, ...] = ()
    header_line: Count | None = None
    format: Text | None = None
    sheet: Text | None = None
    records: Text | None = None
    orient: Literal["columns", "index"] | None = None
    header_rows: Count | None = None
    max_age: TimeLimit | None = None

    def __post_init__(self) -> None:
        if self.query and self.table:
            raise UsageError("input has both `query` and `table`. Keep one.")

    @property
    def is_database(self) -> bool:
        return bool(self.query or self.table)
