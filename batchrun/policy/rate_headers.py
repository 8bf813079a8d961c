"""What response headers say about waiting."""

import functools
import math
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import NamedTuple

CLOCK_TOLERANCE = 5.0
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(r"(\d+(?:\.\d+)?)(ms|s|m|h|d)")
_FAMILIES = [
    ("requests", "x-ratelimit-{}-requests"),
    ("tokens", "x-ratelimit-{}-tokens"),
    ("requests", "anthropic-ratelimit-requests-{}"),
    ("tokens", "anthropic-ratelimit-tokens-{}"),
    ("requests", "x-ratelimit-{}"),
]
_NAMES = [(unit, [name.format(part) for part in ("remaining", "limit", "reset")]) for unit, name in _FAMILIES]


class Allowance(NamedTuple):
    unit: str
    remaining: float
    limit: float
    full_in: float


def _number(text: str | None) -> float | None:
    try:
        number = float(text or "")
    except ValueError:
        return None
    return number if math.isfinite(number) and number >= 0 else None


def seconds_until(text: str | None, wall_time: float) -> float | None:
    """Seconds, a duration such as 6m0s, an epoch time, an HTTP date or an RFC 3339 time."""
    if not (text := (text or "").strip()):
        return None
    if (number := _number(text)) is not None:
        moment = number / 1000 if number > 1e12 else number
        return max(0.0, moment - wall_time) if number > 1e9 else number
    if not _DURATION.sub("", text):
        seconds = sum(float(amount) * _UNITS[unit] for amount, unit in _DURATION.findall(text))
        return seconds if math.isfinite(seconds) else None
    try:
        date = datetime.fromisoformat(text) if text[:4].isdigit() else parsedate_to_datetime(text)
    except ValueError, OverflowError:
        return None
    return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - wall_time)


def _wait(headers: Mapping[str, str], name: str, wall_time: float) -> float | None:
    """A moment that the server names is on its own clock, and ours may be set wrong."""
    return seconds_until(headers.get(name), _server_time(headers.get("date"), int(wall_time)) or wall_time)


@functools.lru_cache(8)
def _server_time(date: str | None, wall_time: int) -> float | None:
    """None while the clocks agree: ours is the finer."""
    moment = seconds_until(date, 0)
    return moment if moment and abs(moment - wall_time) > CLOCK_TOLERANCE else None


def retry_after(headers: Mapping[str, str], wall_time: float) -> float | None:
    if (milliseconds := _number(headers.get("retry-after-ms"))) is not None:
        return milliseconds / 1000
    return _wait(headers, "retry-after", wall_time)


def used_up_for(headers: Mapping[str, str], wall_time: float) -> list[float | None]:
    """The time until each limit that has nothing left is reset. The server need not say how large it is."""
    return [
        _wait(headers, reset_name, wall_time)
        for _, (remaining_name, _, reset_name) in _NAMES
        if _number(headers.get(remaining_name)) == 0
    ]


def allowances(headers: Mapping[str, str], wall_time: float) -> list[Allowance]:
    found = []
    for unit, (remaining_name, limit_name, reset_name) in _NAMES:
        if remaining_name in headers:
            remaining, limit = _number(headers[remaining_name]), _number(headers.get(limit_name))
            full_in = _wait(headers, reset_name, wall_time)
            if remaining is not None and limit and full_in is not None:
                found.append(Allowance(unit, remaining, limit, full_in))
    return found
