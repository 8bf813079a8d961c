"""A row that is parsed once for all the elements of its list, so that a long list takes linear time."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from .. import jsontext
from .row import Row


class SharedRow:
    def __init__(self, text: str) -> None:
        self.text = text
        self.values: dict[str, Any] = jsontext.loads(text)

    def copy(self) -> Row:
        """Changes to it reach no other copy."""
        row = _LazyCopy(self.values)
        row._shared = self
        return row


def _after_copying_all(method: Callable[..., Any]) -> Any:
    def adapted(row: _LazyCopy, *arguments: Any) -> Any:
        for name in list(row):
            row[name]
        return method(row, *arguments)

    return adapted


class _LazyCopy(Row):
    """A list or an object in it is copied only when it is read, as the longest one seldom is."""

    _shared: SharedRow | None = None

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        if isinstance(value, list | dict) and self._shared and value is self._shared.values.get(name):
            value = self[name] = jsontext.loads(jsontext.encode(value))
        return value

    def __iter__(self) -> Iterator[str]:
        """Only where this is overridden do `dict(row)`, `**row` and `row.copy()` use `__getitem__`."""
        return super().__iter__()

    values, items = _after_copying_all(Row.values), _after_copying_all(Row.items)
    pop, popitem = _after_copying_all(Row.pop), _after_copying_all(Row.popitem)
    setdefault = _after_copying_all(Row.setdefault)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker process gets the text, and parses it once too."""
        shared = self._shared
        if shared and list(self) == list(shared.values) and all(self._is_shared(name) for name in self):
            return _copy_from_text, (shared.text,)
        return Row, (dict(self),)

    def _is_shared(self, name: str) -> bool:
        return self._shared is not None and super().__getitem__(name) is self._shared.values[name]


_recent_rows = functools.lru_cache(maxsize=4)(SharedRow)


def _copy_from_text(text: str) -> Row:
    return _recent_rows(text).copy()
