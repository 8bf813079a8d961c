"""What batchrun needs of a database."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

# `json` is PostgreSQL's and MySQL's. Elsewhere JSON is `text`, as is any type that is given as text.
# `any` is a SQLite column with no type.
ColumnType = Literal["integer", "number", "boolean", "text", "uuid", "json", "array", "bytes", "any"]
Rows = Sequence[Sequence[Any]]


class DatabaseError(Exception):
    """In the database's own words, without any password."""


class Unavailable(DatabaseError):
    """It cannot be reached, or is busy. That may pass."""


class BadValue(DatabaseError):
    """A row's values do not fit its table. Other rows may."""


class Database(ABC):
    """One connection. Its methods raise DatabaseError, and all but `select` belong in a `transaction`."""

    # What stands for a bound value in a statement.
    mark = "?"
    # How many a statement may have.
    most_values = 30_000
    is_postgresql = False

    @abstractmethod
    def quoted(self, name: str) -> str: ...

    def quoted_table(self, table: str) -> str:
        return ".".join(map(self.quoted, table.split(".", 1)))

    @abstractmethod
    def select(self, query: str | None, table: str | None) -> Generator[Sequence[Any]]:
        """The names of the columns and then each row, in flat memory. It cannot write."""

    @abstractmethod
    def transaction(self) -> AbstractContextManager[None]: ...

    @abstractmethod
    def execute(self, statement: str, values: Sequence[Any] = ()) -> Rows: ...

    @abstractmethod
    def execute_many(self, statement: str, rows: Rows) -> None: ...

    @abstractmethod
    def columns(self, table: str) -> dict[str, ColumnType]:
        """Empty if there is no such table."""

    @abstractmethod
    def table_names(self) -> list[str]:
        """With those of views."""

    @abstractmethod
    def create_table(self, table: str, key: str, types: Mapping[str, ColumnType]) -> None:
        """`key` is one of the columns."""

    @abstractmethod
    def add_column(self, table: str, column: str, kind: ColumnType) -> None: ...

    @abstractmethod
    def change_type(self, table: str, column: str, kind: ColumnType) -> None: ...

    @abstractmethod
    def close(self) -> None: ...
