"""Which type of column a field gets, and its values as that type takes them."""

import base64
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import msgspec

from .. import jsontext
from ..databases.database import ColumnType

_OF_SCHEMA: dict[str, ColumnType] = {
    "integer": "integer",
    "number": "number",
    "boolean": "boolean",
    "string": "text",
    "array": "json",
    "object": "json",
}
_OF_VALUE: dict[type, ColumnType] = {int: "integer", float: "number", bool: "boolean", str: "text"}
_KEY_SHAPES: dict[ColumnType, re.Pattern[str]] = {
    "integer": re.compile(r"0|-?[1-9][0-9]*"),
    "uuid": re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"),
}
_BIGINT = range(-(2**63), 2**63)


def type_of_schema(schema: Any) -> ColumnType | None:
    """None where it leaves that to the values."""
    named = schema.get("type") if isinstance(schema, dict) else None
    names = named if isinstance(named, list) else [named]
    return _widest({_OF_SCHEMA[name] for name in names if name in _OF_SCHEMA})


def type_of_values(values: Iterable[Any], present: ColumnType | None = None) -> ColumnType | None:
    """One that holds them all, and what a column of the `present` type holds."""
    if present in ("text", "json", "array"):
        return present
    kinds = {_type_of(value) for value in values if value is not None}
    return _widest(kinds | {present} if present else kinds)


def _type_of(value: Any) -> ColumnType:
    if type(value) is int and value not in _BIGINT:
        return "text"
    return _OF_VALUE.get(type(value), "json")


def _widest(kinds: set[ColumnType]) -> ColumnType | None:
    if len(kinds) < 2:
        return next(iter(kinds), None)
    return "number" if kinds == {"integer", "number"} else "text"


def type_of_keys(keys: Iterable[str]) -> ColumnType:
    """So that the table can be joined with the one that the keys come from."""
    shapes = dict(_KEY_SHAPES)
    for key in keys:
        shapes = {kind: shape for kind, shape in shapes.items() if shape.fullmatch(key)}
        if "integer" in shapes and (len(key) > 20 or int(key) not in _BIGINT):
            return "text"
    return next(iter(shapes), "text")


def key_forms(key: str, kind: ColumnType) -> list[Any]:
    """A column with no type tells 7 from '7', and may have either. The first is the one to add."""
    return [int(key), key] if kind == "any" and type_of_keys([key]) == "integer" else [key]


def bytes_behind(key: str) -> list[bytes]:
    """A query gives a binary key as base64. Empty if this key is not that."""
    try:
        return [base64.b64decode(key, validate=True)]
    except ValueError:
        return []


def is_integer(text: str) -> bool:
    return bool(re.fullmatch(r"[+-]?[0-9]{1,20}", text))


def cell(value: Any, kind: ColumnType) -> Any:
    """A JSON value as it is bound. One of another type goes as text, for the database to take or refuse."""
    if value is None:
        return None
    match kind, value:
        case "json", _:
            return jsontext.canonical(value).decode()
        case "array", list():
            return [None if entry is None else jsontext.as_text(entry) for entry in value]
        case "boolean", bool():
            return value
        case "boolean", 0 | 1:
            return bool(value)
        case "integer" | "number" | "any", int() if value in _BIGINT:
            return int(value)
        case "integer", float() if value.is_integer():
            return cell(int(value), kind)
        case "number" | "any", float():
            return value
    return jsontext.as_text(value)


def stored_cell(value: Any, kind: ColumnType) -> Any:
    """What a table holds, in the form that `cell` gives."""
    if type(value) not in _OF_VALUE and value is not None:
        is_number = isinstance(value, Decimal)
        value = float(value) if is_number and kind == "number" else msgspec.to_builtins(value, enc_hook=str)
    return cell(value, kind)
