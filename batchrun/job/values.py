"""The types that settings have, and `check`, which holds what a user wrote against one.

A setting's type says what is allowed:

- A dataclass is a section, and its fields are the keys.
- `Literal[...]` is a closed choice.
- `tuple[X, ...]` is a list, or one entry that stands for a list of one.
- `X | None` may be left out. None is only ever the default: a user cannot write it.
- `Annotated[X, ...]` lists steps, which are taken in order. A `Meta` is a constraint, whose description
  says what the value must be. A function gets the value and its key, and converts it or raises.
"""

import dataclasses
import math
import re
import sys
from collections.abc import Collection, Mapping
from pathlib import PurePath
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
from msgspec import Meta

from ..errors import UsageError, nearest

_SECONDS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600, "d": 86400}
_LARGEST = sys.float_info.max


def check(kind: Any, written: Any, where: str) -> Any:
    """The value that `written` stands for. `where` is its key, for the error."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        base, *steps = arguments
        value = written
        for step in steps:
            if isinstance(step, Meta):
                value = _convert(Annotated[base, step], value, written, where)
            else:
                value = step(value, where)
        return value
    if origin is tuple:
        entries = written if isinstance(written, list | tuple) else [written]
        return tuple(check(arguments[0], entry, f"{where}.{index}") for index, entry in enumerate(entries))
    if type(None) in arguments:
        return check(arguments[0], written, where)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return kind(**check_keys(kind, written, where))
    return _convert(kind, written, written, where)


def check_keys(section: type, written: Any, where: str) -> dict[str, Any]:
    """The values of those keys of a section that are given."""
    kinds = {field.name: field.type for field in dataclasses.fields(section)}
    raw = {} if written is None else mapping(written, where, kinds)
    return {key: check(kinds[key], value, f"{where}.{key}".lstrip(".")) for key, value in raw.items()}


def _convert(kind: Any, value: Any, written: Any, where: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError, UnicodeError:
        if get_origin(kind) is Literal:
            hint = nearest(str(written), get_args(kind))
            raise UsageError(f"{where} cannot be {written!r}. {hint}") from None
        wanted = "true or false" if kind is bool else get_args(kind)[1].description
        raise bad(where, written, wanted) from None


def bad(where: str, value: Any, wanted: str) -> UsageError:
    return UsageError(f"{where} is {'empty' if value is None else repr(value)[:200]}; it must be {wanted}.")


def mapping(value: Any, where: str, keys: Collection[str] | None = None) -> dict[str, Any]:
    """A copy. With `keys`, it may have no others."""
    if not isinstance(value, Mapping):
        raise bad(where, value, "a mapping of `key: value` pairs")
    for key in map(str, value):
        if keys is not None and key not in keys:
            raise UsageError(f"Unknown key {f'{where}.{key}'.lstrip('.')!r}. {nearest(key, keys)}")
    return {str(key): entry for key, entry in value.items()}


def _digits_as_text(value: Any, where: str) -> Any:
    return str(value) if isinstance(value, int) and not isinstance(value, bool) else value


def _plain_number(value: Any, where: str) -> Any:
    """msgspec takes neither 3.0 as a whole number, nor numpy's float as a float."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else float(value)
    return value


def _as_seconds(value: Any, where: str) -> Any:
    found = re.fullmatch(r"(\d*\.?\d+) ?(ms|s|m|h|d|)", str(value))
    return float(found[1]) * _SECONDS[found[2]] if found else value


def _template(value: Any, where: str) -> Any:
    """Jinja, or `{file: NAME}`, which comes as text from the command line."""
    if isinstance(value, str) and (found := re.fullmatch(r"\{file: *([^{}\n]+?) *\}", value)):
        value = {"file": found[1].strip("'\"")}
    if not isinstance(value, Mapping):
        return check(Text, value, where)
    if list(value) != ["file"]:
        raise bad(where, value, "text in quotes, or {file: NAME}")
    name = str(value["file"]) if isinstance(value["file"], PurePath) else value["file"]
    return f"{{% include {check(Text, name, f'{where}.file')!r} %}}"


Text = Annotated[str, _digits_as_text, Meta(min_length=1, description="text (put it in quotes)")]
TemplateText = Annotated[str, _template]
Count = Annotated[int, _plain_number, Meta(ge=1, description="a whole number, 1 or more")]
Whole = Annotated[int, _plain_number, Meta(ge=0, description="a whole number, 0 or more")]
_Number = Annotated[float, _plain_number]
Amount = Annotated[_Number, Meta(ge=0, le=_LARGEST, description="a number, 0 or more")]
Positive = Annotated[_Number, Meta(gt=0, le=_LARGEST, description="a number above 0")]
Fraction = Annotated[_Number, Meta(ge=0, le=1, description="a number from 0 to 1, such as 0.25 for 25%")]
Duration = Annotated[
    _Number,
    _as_seconds,
    Meta(ge=0, le=_LARGEST, description="a duration: seconds, or 500ms, 30s, 5m, 2h, 7d"),
]
TimeLimit = Annotated[Duration, Meta(gt=0, description="longer than 0")]


def show_duration(seconds: float) -> str:
    if seconds == math.inf:
        return "none"
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 60:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = [(hours, "h"), (minutes, "m"), (0 if hours else rest, "s")]
    return "".join(f"{amount}{unit}" for amount, unit in parts if amount)


def take(raw: dict[str, Any], key: str, kind: Any, where: str, default: Any = None) -> Any:
    """Remove a key, and return its checked value."""
    return check(kind, raw.pop(key), f"{where}.{key}") if key in raw else default
