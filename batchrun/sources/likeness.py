"""Whether two rows say the same, though their files differ in format or in the columns that they have."""

import contextlib
import decimal
import re
from collections.abc import Mapping
from typing import Any

from .. import jsontext
from ..layout import PATH_COLUMN

_NUMBER = re.compile(r"[-+]?(\d{1,100}\.?\d{0,100}|\.\d{1,100})([eE][-+]?\d{1,3})?", re.ASCII)
_MOMENT = re.compile(r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d.*)", re.ASCII)
_EXACT = decimal.Context(prec=200)
# A folder's row has these.
_FILE_COLUMNS = {PATH_COLUMN, "name", "sha256"}


def by_column(row_json: str) -> dict[str, Any]:
    """A row's values under their columns' names in lower case, without those that are no part of it."""
    row = {name.casefold(): value for name, value in jsontext.loads(row_json).items()}
    if row.keys() >= _FILE_COLUMNS:
        del row[PATH_COLUMN]
    return row


def plain_spelling(value: Any) -> str:
    """One text for a value, however CSV, JSON, a workbook or a DataFrame would spell it."""
    text = jsontext.as_text(value)
    if _NUMBER.fullmatch(text):
        return str(decimal.Decimal(text).normalize(_EXACT))
    if text.lower() in ("true", "false"):
        return text.lower()
    if moment := _MOMENT.fullmatch(text):
        return f"{moment[1]}T{moment[2]}".removesuffix("T00:00:00")
    if text.startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return jsontext.canonical(_as_in_any_format(jsontext.loads(text))).decode()
    return text.replace("\r\n", "\n")


def _as_in_any_format(value: Any) -> Any:
    """Parquet gives an object a null for each field that others have, and makes 1 among fractions 1.0."""
    if isinstance(value, dict):
        return {name: _as_in_any_format(inner) for name, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return list(map(_as_in_any_format, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def key_in(row: Mapping[str, Any], key_column: str) -> str | None:
    """`row` is from `by_column`."""
    return jsontext.as_text(row.get(key_column)).strip() or None


def changed_columns(was: Mapping[str, Any], now: Mapping[str, Any], key_column: str | None) -> list[str]:
    """A column that only one of them has is no change."""
    return [name for name in now if name in was and _differ(was[name], now[name], name == key_column)]


def _differ(was: Any, now: Any, is_key: bool) -> bool:
    if isinstance(was, str) and isinstance(now, str) and (was == now or is_key or (was + now).isdecimal()):
        # Between two texts, 007 and 7 are different codes, and 1.1 and 1.10 are different keys.
        return was != now
    return plain_spelling(was) != plain_spelling(now)
