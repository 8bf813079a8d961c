"""Checks for single settings, and the builder that applies them to a section of the job."""

import dataclasses
import math
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import PurePath
from typing import Any, TypeVar

from ..errors import UsageError, nearest

Check = Callable[[Any, str], Any]
Section = TypeVar("Section")

_SECONDS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600, "d": 86400}


def bad(where: str, value: Any, wanted: str) -> UsageError:
    return UsageError(f"{where} is {'empty' if value is None else repr(value)[:200]}; it must be {wanted}.")


def setting(check: Check, default: Any = None) -> Any:
    return dataclasses.field(default=default, metadata={"check": check})


def build(section: type[Section], raw: Any, where: str) -> Section:
    """Make a settings dataclass from what the user wrote, rejecting anything unknown."""
    raw = {} if raw is None else mapping(raw, where)
    fields = dataclasses.fields(section)  # type: ignore[arg-type]
    checks = {field.name: field.metadata["check"] for field in fields if field.metadata}
    reject_unknown(raw, checks, where)
    return section(**{key: checks[key](value, f"{where}.{key}".lstrip(".")) for key, value in raw.items()})


def reject_unknown(raw: Mapping[str, Any], known: Collection[str], where: str) -> None:
    for key in raw:
        if key not in known:
            path = f"{where}.{key}".lstrip(".")
            raise UsageError(f"Unknown key {path!r}. {nearest(key, known)}")


def section_of(section: type) -> Check:
    return lambda value, where: build(section, value, where)


def list_of(check: Check) -> Check:
    """A list, or one entry standing for a list of one."""

    def each(value: Any, where: str) -> tuple[Any, ...]:
        entries = value if isinstance(value, list | tuple) else [value]
        return tuple(check(entry, f"{where}.{index}") for index, entry in enumerate(entries))

    return each


def one_of(*choices: str) -> Check:
    def check(value: Any, where: str) -> Any:
        if value not in choices:
            raise UsageError(f"{where} cannot be {value!r}. {nearest(str(value), choices)}")
        return value

    return check


def anything(value: Any, where: str) -> Any:
    return value


def mapping(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise bad(where, value, "a mapping of `key: value` pairs")
    return {str(key): entry for key, entry in value.items()}


def text(value: Any, where: str) -> str:
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str) or not value:
        raise bad(where, value, "text (put it in quotes)")
    return value


def template(value: Any, where: str) -> str:
    """Jinja, or `{file: NAME}`, which comes as text from the command line."""
    if isinstance(value, str) and (found := re.fullmatch(r"\{file: *([^{}\n]+?) *\}", value)):
        value = {"file": found[1].strip("'\"")}
    if not isinstance(value, Mapping):
        return text(value, where)
    if list(value) != ["file"]:
        raise bad(where, value, "text in quotes, or {file: NAME}")
    name = value["file"]
    return f"{{% include {text(str(name) if isinstance(name, PurePath) else name, f'{where}.file')!r} %}}"


def boolean(value: Any, where: str) -> bool:
    if not isinstance(value, bool):
        raise bad(where, value, "true or false")
    return value


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def count(value: Any, where: str) -> int:
    if not _is_number(value) or value < 1 or value != int(value):
        raise bad(where, value, "a whole number, 1 or more")
    return int(value)


def whole(value: Any, where: str) -> int:
    if not _is_number(value) or value < 0 or value != int(value):
        raise bad(where, value, "a whole number, 0 or more")
    return int(value)


def amount(value: Any, where: str) -> float:
    if not _is_number(value) or value < 0:
        raise bad(where, value, "a number, 0 or more")
    return float(value)


def positive(value: Any, where: str) -> float:
    if not _is_number(value) or value <= 0:
        raise bad(where, value, "a number above 0")
    return float(value)


def fraction(value: Any, where: str) -> float:
    if not _is_number(value) or not 0 <= value <= 1:
        raise bad(where, value, "a number from 0 to 1, such as 0.25 for 25%")
    return float(value)


def duration(value: Any, where: str) -> float:
    if _is_number(value) and value >= 0:
        return float(value)
    if match := re.fullmatch(r"(\d*\.?\d+) ?(ms|s|m|h|d|)", str(value)):
        return float(match[1]) * _SECONDS[match[2]]
    raise bad(where, value, "a duration: seconds, or 500ms, 30s, 5m, 2h, 7d")


def time_limit(value: Any, where: str) -> float:
    if seconds := duration(value, where):
        return seconds
    raise bad(where, value, "longer than 0")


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
