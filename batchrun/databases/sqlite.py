"""A SQLite file. sqlite-utils lists, makes and alters its tables. Rows go straight through sqlite3."""

import contextlib
import functools
import sqlite3
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .database import BadValue, ColumnType, Database, DatabaseError, Rows, Unavailable

if TYPE_CHECKING:
    import sqlite_utils

_TYPE_NAMES = {"integer": "INTEGER", "number": "REAL", "boolean": "BOOLEAN"}
# The first of these words that a declared type has decides it, much as it does for SQLite itself.
_TYPE_WORDS: dict[str, ColumnType] = {
    "INT": "integer",
    "BOOL": "boolean",
    **dict.fromkeys(("REAL", "FLOA", "DOUB", "NUM", "DEC"), "number"),
    **dict.fromkeys(("BLOB", "ANY"), "any"),
}


class SqliteDatabase(Database):
    def __init__(self, path: Path, *, write: bool) -> None:
        address = f"{path.absolute().as_uri()}?mode={'rwc' if write else 'ro'}"
        with _explaining():
            self._db = sqlite3.connect(address, uri=True, isolation_level=None, check_same_thread=False)
        # ATTACH and VACUUM INTO would write to other files.
        self._db.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)

    def quoted(self, name: str) -> str:
        # In double quotes, a name that is no column would be taken for text.
        return "`" + name.replace("`", "``") + "`"

    def quoted_table(self, table: str) -> str:
        return self.quoted(table)

    def select(self, query: str | None, table: str | None) -> Generator[Sequence[Any]]:
        with _explaining():
            cursor = self._db.execute(query or f"SELECT * FROM {self.quoted(table or '')}")
            yield [column[0] for column in cursor.description or ()]
            yield from cursor

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        with _explaining(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    def execute(self, statement: str, values: Sequence[Any] = ()) -> Rows:
        return self._db.execute(statement, values).fetchall()

    def execute_many(self, statement: str, rows: Rows) -> None:
        self._db.executemany(statement, rows)

    @functools.cached_property
    def _utils(self) -> sqlite_utils.Database:
        # It imports pandas, which takes most of a second, so a run that changes no table does without it.
        import sqlite_utils.db

        # It would make such a column INTEGER, and a reader would then get numbers.
        sqlite_utils.db.COLUMN_TYPE_MAPPING.setdefault("BOOLEAN", "BOOLEAN")
        return sqlite_utils.Database(self._db, recursive_triggers=False, execute_plugins=False)

    def table_names(self) -> list[str]:
        return [*self._utils.table_names(), *self._utils.view_names()]

    def columns(self, table: str) -> dict[str, ColumnType]:
        found = self.execute("SELECT name, type FROM pragma_table_info(?)", [table])
        return {name: _kind(declared) for name, declared in found}

    def create_table(self, table: str, key: str, types: Mapping[str, ColumnType]) -> None:
        self._utils.create_table(
            table, {name: _TYPE_NAMES.get(kind, "TEXT") for name, kind in types.items()}, pk=key
        )

    def add_column(self, table: str, column: str, kind: ColumnType) -> None:
        self._utils.table(table).add_column(column, _TYPE_NAMES.get(kind, "TEXT"))

    def change_type(self, table: str, column: str, kind: ColumnType) -> None:
        """Any column can hold any value."""

    def close(self) -> None:
        self._db.close()


def _kind(declared: str) -> ColumnType:
    return next((kind for word, kind in _TYPE_WORDS.items() if word in (declared.upper() or "ANY")), "text")


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except (sqlite3.IntegrityError, sqlite3.DataError) as error:
        raise BadValue(str(error)) from None
    except sqlite3.Error as error:
        is_busy = getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")
        raise (Unavailable if is_busy else DatabaseError)(str(error).rstrip(".")) from None
