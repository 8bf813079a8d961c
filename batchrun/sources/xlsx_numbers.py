"""A spreadsheet's number as the text that a person would read off it. No digit is rounded away."""

import datetime
import functools
import re
from collections.abc import Callable
from decimal import Decimal

from openpyxl.styles.numbers import BUILTIN_FORMATS, is_date_format, is_timedelta_format
from openpyxl.utils.datetime import from_excel

# From the number as the file stores it to its text.
Spelling = Callable[[str], str]

# Built-in date formats of East Asian and Thai locales, which a file names only by number.
_LOCAL_DATES = {*range(27, 37), *range(50, 59), *range(71, 82)}
_TOKEN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|.')


def builtin_format(number: int) -> str:
    return "yyyy-mm-dd" if number in _LOCAL_DATES else BUILTIN_FORMATS.get(number, "General")


def spelling_of(code: str, epoch: datetime.datetime) -> Spelling:
    if is_timedelta_format(code):
        return _duration
    if is_date_format(code):
        return functools.partial(_moment, epoch=epoch, shows_time="h" in code.lower())
    tokens = _TOKEN.findall(code)
    tokens = [token for token in tokens[: [*tokens, ";"].index(";")] if token[0] not in "[_*"]
    shape = "".join(token for token in tokens if len(token) == 1)
    if shape.count("0") > 1 and not re.search(r"[#?.,%Ee]", shape):
        return functools.partial(_masked, mask=tokens)
    if (
        digits := re.search(r"(0*)(?:\.(0+))?(?![\d#,.?])", shape.lstrip("$(#, "))
    ) and "E" not in shape.upper():
        whole, decimals = len(digits[1]), len(digits[2] or "")
        if whole > 1 or decimals or "%" in shape:
            return functools.partial(_padded, whole=whole, decimals=decimals, percent="%" in shape)
    return plain


def plain(stored: str) -> str:
    if stored.isdecimal():
        return stored
    # A spreadsheet shows 15 digits, which hides the binary noise in 0.30000000000000004.
    exact = re.fullmatch(r"-?\d+(\.0*)?", stored)
    return format(Decimal(stored.partition(".")[0] if exact else f"{float(stored):.15g}"), "f")


def _padded(stored: str, whole: int, decimals: int, percent: bool) -> str:
    number = Decimal(plain(stored)).scaleb(2 if percent else 0)
    before, _, after = format(abs(number), "f").partition(".")
    after = after.ljust(decimals, "0")
    digits = f"{before.zfill(whole)}.{after}".removesuffix(".")
    text = f"-{digits}" if number < 0 else digits
    return f"{text}%" if percent else text


def _masked(stored: str, mask: list[str]) -> str:
    """For formats such as 00000, 000-00-0000 and "INV-"0000."""
    if not (number := plain(stored)).isdecimal():
        return _padded(stored, mask.count("0"), 0, percent=False)
    number = number.zfill(mask.count("0"))
    first = len(number) - mask.count("0") + 1
    digits = iter([number[:first], *number[first:]])
    return "".join(next(digits) if token == "0" else token.removeprefix("\\").strip('"') for token in mask)


def _duration(stored: str) -> str:
    seconds, milliseconds = divmod(round(abs(float(stored)) * 86_400_000), 1000)
    fraction = f".{milliseconds:03}" if milliseconds else ""
    sign = "-" if float(stored) < 0 else ""
    return f"{sign}{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}{fraction}"


def _moment(stored: str, epoch: datetime.datetime, shows_time: bool) -> str:
    if not 0 <= float(stored) < 2_957_000:  # no date, and a spreadsheet shows ####
        return plain(stored)
    moment = from_excel(float(stored), epoch)
    assert isinstance(moment, datetime.datetime | datetime.time)
    text = moment.isoformat(timespec="milliseconds" if moment.microsecond else "seconds")
    return text if shows_time else text.removesuffix("T00:00:00")
