"""A row as tasks and templates see it."""

from collections.abc import Iterable
from typing import Any


def find_column(name: Any, columns: Iterable[str]) -> str | None:
    """The column with this name, else the only one that differs from it in letter case."""
    if not isinstance(name, str):
        return None
    folded = name.casefold()
    alike = [column for column in columns if column.casefold() == folded]
    return name if name in alike else alike[0] if len(alike) == 1 else None


class Row(dict[str, Any]):
    """A dict that still finds `text` when an export has renamed the column to `Text`."""

    __slots__ = ()

    def __missing__(self, name: str) -> Any:
        if (column := find_column(name, self)) is None:
            raise KeyError(name)
        return self[column]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or find_column(name, self) is not None

    def get(self, name: str, default: Any = None, /) -> Any:
        try:
            return self[name]
        except KeyError:
            return default
