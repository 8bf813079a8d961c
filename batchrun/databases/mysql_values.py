"""MySQL's drivers give JSON as text, booleans as numbers or bytes, and a time of day as a duration."""

import datetime
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from .. import jsontext

# The protocol's codes for these types of column.
_TINYINT, _TIME, _BIT, _JSON = 1, 11, 16, 245
_BOOLEANS = {0: False, 1: True, b"\0": False, b"\1": True}


def with_usual_types(rows: Iterable[Sequence[Any]], description: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """`description` is that of the cursor."""
    readers = [_reader(code, width) for _, code, _, width, *_ in description]
    for row in rows:
        yield [
            read(value) if read and value is not None else value
            for read, value in zip(readers, row, strict=True)
        ]


def _reader(code: int, width: int) -> Callable[[Any], Any] | None:
    if code in (_TINYINT, _BIT) and width == 1:
        return lambda value: _BOOLEANS.get(value, value)
    if code == _JSON:
        return jsontext.loads
    return _time_text if code == _TIME else None


def _time_text(time: datetime.timedelta) -> str:
    """As MySQL writes it. It may be negative, or longer than a day."""
    hours, rest = divmod(abs(time), datetime.timedelta(hours=1))
    sign = "-" if time < datetime.timedelta() else ""
    return f"{sign}{hours:02}{str(rest).removeprefix('0')}"
