"""The job file's `input` section."""

import codecs
from dataclasses import dataclass
from typing import Any

from . import values as v
from .values import setting


def _encoding(value: Any, where: str) -> str:
    try:
        "".encode(v.text(value, where))
        return codecs.lookup(value).name
    except (LookupError, TypeError):
        raise v.bad(where, value, "an encoding such as utf-8, utf-16, cp1252 or cp850") from None


def _delimiter(value: Any, where: str) -> str:
    character = "\t" if value in ("tab", r"\t") else v.text(value, where)
    if len(character) != 1 or character in '"\r\n':
        raise v.bad(where, value, "one character, or `tab`")
    return character


@dataclass(frozen=True)
class InputSettings:
    path: str | None = setting(v.text)
    key: str | None = setting(v.text)
    skip_if: str | None = setting(v.text)
    ignore: tuple[str, ...] = setting(v.list_of(v.text), ())
    encoding: str = setting(_encoding, "utf-8")
    delimiter: str | None = setting(_delimiter)
    columns: tuple[str, ...] = setting(v.list_of(v.text), ())
    header_line: int | None = setting(v.count)
    format: str | None = setting(v.one_of("csv", "tsv", "jsonl", "json", "lines", "xlsx", "parquet"))
    sheet: str | None = setting(v.text)
    records: str | None = setting(v.text)
    orient: str | None = setting(v.one_of("columns", "index"))
    header_rows: int | None = setting(v.count)
    max_age: float | None = setting(v.time_limit)
