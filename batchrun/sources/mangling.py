"""What a spreadsheet does to a cell that nobody has touched."""

import calendar
import contextlib
import re
import unicodedata
from collections.abc import Iterable
from datetime import date, timedelta
from decimal import Decimal

from ..sinks.spreadsheets import SHEET_CELL_LIMIT

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,12})?")
_GROUPED = re.compile(r"[-+]?\d{1,3}(,\d{3})+(\.\d*)?")
_MONTHS = {name.lower(): number for number, name in enumerate(calendar.month_abbr) if name}
_MONTH = re.compile(f"({'|'.join(_MONTHS)})[a-z]*", re.IGNORECASE)
_MOMENT = re.compile(r"\d{1,4}([-/.:, T]+\d{1,6}){1,6} ?([AP]M|Z)?", re.IGNORECASE)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
# A spreadsheet may take the zeros off the front of these, but keeps every other digit.
_CODE = re.compile("[0-9]{1,15}")
_WORD = re.compile(r"[\w-]+", re.ASCII)
_SHEET_EPOCH = date(1899, 12, 30)
_CONTROL_CHARACTERS = re.compile("[\0-\x08\x0b-\x1f]")
_LOST_CHARACTERS = re.compile("[^ -~\n\t]")


def looks_mangled(was: str, now: str) -> bool:
    """Whether opening and saving alone could have made this change."""
    if len(was) > SHEET_CELL_LIMIT and len(now) > SHEET_CELL_LIMIT // 2:
        return was.startswith(now)
    return (
        now in (_LOST_CHARACTERS.sub("?", was), re.sub("[^\0-\xff]", "?", was), was.removeprefix("'"))
        or (was.lower() in ("true", "false") and now == was.upper())
        or (was.startswith("=") and now.startswith("#"))
        or _is_same_number(was.strip(), now.strip())
        or _is_same_moment(was.strip(), now.strip())
    )


def may_be_mangled(was: str, now: str) -> bool:
    """Also true of the changes that a person makes to tidy an input, and a spreadsheet makes at times."""
    if looks_mangled(was, now):
        return True
    was, now = _as_it_looks(was), _as_it_looks(now)
    with contextlib.suppress(ValueError, OverflowError):
        # A date that has lost its format shows as a number of days.
        if _ISO_DATE.match(was) and _SHEET_EPOCH + timedelta(float(now) // 1) == date.fromisoformat(was[:10]):
            return True
    amounts = [re.sub(r"^\((.*)\)$", r"-\1", re.sub("[$€£]", "", text)) for text in (was, now)]
    is_same_amount = bool(_NUMBER.fullmatch(amounts[0])) and amounts[0] == amounts[1]
    return was == now or is_same_amount or _is_same_number(*amounts) or _is_same_moment(now, was)


def _as_it_looks(text: str) -> str:
    return unicodedata.normalize("NFC", _CONTROL_CHARACTERS.sub("", text)).replace("\xa0", " ").strip()


def could_be_mangled(now: str) -> bool:
    """Whether a cell has the form of something that a spreadsheet rewrote."""
    return (
        "?" in now or now in ("TRUE", "FALSE") or bool(re.fullmatch(r"[-+\d.,eE%$€£]+", now) or _moment(now))
    )


class Originals:
    """Texts that a spreadsheet may have rewritten, arranged so that a cell is compared with few of them."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._codes: dict[str, list[str]] = {}
        self._others: list[str] = []
        for text in texts:
            if _CODE.fullmatch(text):
                self._codes.setdefault(text.lstrip("0"), []).append(text)
            elif not _WORD.fullmatch(text) or could_be_mangled(text.upper()):
                self._others.append(text)

    def behind(self, cell: str) -> str | None:
        """Another text that a spreadsheet could have turned into this cell."""
        if not could_be_mangled(cell):
            return None
        if _CODE.fullmatch(cell):
            codes = self._codes.get(cell.lstrip("0"), [])
        else:
            codes = [code for same_value in self._codes.values() for code in same_value]
        return next(
            (text for text in codes + self._others if text != cell and looks_mangled(text, cell)), None
        )


def _is_same_number(was: str, now: str) -> bool:
    if was[-1:] == now[-1:] == "%":
        was, now = was[:-1], now[:-1]
    if was[:1] in "$€£":
        was, now = was[1:], now.removeprefix(was[:1])
    if was == now:  # only spaces or a currency sign went, which a person does on purpose
        return False
    was = was.replace(",", "") if _GROUPED.fullmatch(was) else was
    if not _NUMBER.fullmatch(was):
        return False
    for reading in filter(_NUMBER.fullmatch, (now.replace(",", "."), now.replace(",", ""))):
        before, after = Decimal(was), Decimal(reading)
        digits = len(re.sub(r"\D", "", reading.lower().partition("e")[0]).strip("0"))
        # Long numbers are cut to 15 digits, or to as many as the column shows.
        may_be_rounded = (
            "e" in reading.lower()
            or ("." in reading and digits >= 9)
            or len(before.as_tuple().digits) > 15 >= digits
        )
        if before == after or (
            may_be_rounded and abs(before - after) <= abs(before) / 10 ** max(digits - 1, 2)
        ):
            return True
    return False


def _is_same_moment(was: str, now: str) -> bool:
    before, after = _moment(was), _moment(now)
    if not (before and after) or _NUMBER.fullmatch(now):
        return False
    # A whole date that is rewritten as ISO is a person's fix.
    if _ISO_DATE.match(now) and not _ISO_DATE.match(was) and len(before) >= 3:
        return False
    if now[-1] in "mM":  # a twelve-hour clock
        after += [(hour + 12) % 24 for hour in after]
    # Seconds may be dropped.
    return {part % 100 for part in before[:5]} <= {part % 100 for part in after}


def _moment(text: str) -> list[int]:
    numeric = _MONTH.sub(lambda month: f" {_MONTHS[month[1].lower()]} ", text[:60]).strip()
    return list(map(int, re.findall(r"\d+", numeric))) if _MOMENT.fullmatch(numeric) else []
