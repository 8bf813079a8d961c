"""When a limit will lift, as its message says."""

import contextlib
import re
from datetime import datetime, timedelta, tzinfo

from ..errors import Failure
from .rate_headers import seconds_until

# No usage limit lasts longer, so a longer wait is a misreading.
LONGEST_WAIT = 32 * 86400.0
# A time of day that passed less than this long ago is today's: the other side's clock is behind ours.
JUST_PASSED = timedelta(minutes=30)

_STATED_WAIT = re.compile(
    r"(?:again|retry|resets?) (?:in|after) (?:about |~)?"
    r"((?:[\d.]+ ?(?!month)(?:ms|[smhd])[a-z]*,? ?(?:and )?)+)"
    r'|"(?:retryDelay|resets?_at|resets_in_seconds|X-RateLimit-Reset)":"?([\w.:+-]+)',
    re.IGNORECASE,
)
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_LEAD = r"\b(?:resets?|again|access|until)(?: at| on| after|:)? "
_TIMESTAMP = re.compile(
    rf"(?:\||{_LEAD})(\d{{10}}(?:\d{{3}})?(?!\d)|\d{{4}}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]+))", re.IGNORECASE
)
_CLOCK_TIME = re.compile(
    rf"{_LEAD}(?:(?:(?P<date>\d{{4}}-\d\d-\d\d)"
    rf"|(?P<month>{'|'.join(_MONTHS)})[a-z]* (?P<day>\d\d?)(?:st|nd|rd|th)?(?:,? (?P<year>\d{{4}}))?)"
    r",?[ T](?:at )?)?"
    r"(?P<hour>\d\d?)(?=:\d\d| ?[ap]m\b)(?::(?P<minute>\d\d))?(?::(?P<second>\d\d))? ?(?P<half>[ap]m\b)?"
    r" ?\(?(?P<zone>(?:UTC|GMT)\b(?![+-])|[a-z]+(?:/[\w+-]+)+)?",
    re.IGNORECASE,
)


def stated_waits(text: str, wall_time: float) -> list[float | None]:
    """Such as "try again in 2 hours 5 minutes", and the fields in which error bodies give one."""
    waits = []
    for in_words, in_field in _STATED_WAIT.findall(text):
        # "2 hours 5 minutes" becomes "2h5m".
        parts = re.findall(r"([\d.]+) ?(ms|[smhd])", in_words.lower().replace("milli", "ms"))
        waits.append(seconds_until("".join(map("".join, parts)) or in_field, wall_time))
    return waits


def seconds_to_reset(failure: Failure, wall_time: float) -> float | None:
    """The longest that the error names; 0 if that time has passed."""
    text = failure.all_that_was_said
    waits = [failure.resets_in, *stated_waits(text, wall_time)]
    if stamps := _TIMESTAMP.findall(text):
        waits += [seconds_until(stamp, wall_time) for stamp in stamps]
    else:
        for found in _CLOCK_TIME.finditer(text):
            # There is no such date, or no such zone.
            with contextlib.suppress(ValueError, LookupError, OSError, OverflowError):
                waits.append(max(_moment(found, wall_time).timestamp() - wall_time, 0.0))
    return max((wait for wait in waits if wait is not None and wait <= LONGEST_WAIT), default=None)


def _moment(found: re.Match[str], wall_time: float) -> datetime:
    """With no zone it is local time, as a program on this machine would print it."""
    now, hour = datetime.fromtimestamp(wall_time, _zone(found["zone"])), int(found["hour"])
    if half := found["half"]:
        hour = hour % 12 + (12 if half.lower() == "pm" else 0)
    moment = now.replace(
        hour=hour, minute=int(found["minute"] or 0), second=int(found["second"] or 0), microsecond=0
    )
    if found["date"]:
        return datetime.combine(datetime.fromisoformat(found["date"]), moment.timetz())
    if found["month"]:
        month = _MONTHS.index(found["month"].lower()) + 1
        year = now.year + 1 if (now.month, month) == (12, 1) else now.year
        return moment.replace(year=int(found["year"] or year), month=month, day=int(found["day"]))
    days = (moment + timedelta(days=offset) for offset in (-1, 0, 1))
    return next(each for each in days if each > now - JUST_PASSED)


def _zone(name: str | None) -> tzinfo | None:
    from zoneinfo import ZoneInfo

    return ZoneInfo(name if "/" in name else "UTC") if name else None
