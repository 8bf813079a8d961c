"""What a job has written to its results table. It tells a person's edit from a stale value.

It is a file of its own, because the checkpoint has one writer and this is written from another thread.
"""

import contextlib
import functools
import sqlite3
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Literal

from .. import jsontext
from ..databases.connect import database_name
from ..errors import WriteError
from ..job.table_target import TableTarget

# A column has held a field in batchrun's own table; or the input has it, and only a result has named it.
ColumnUse = Literal["field", "claimed"]
_SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS columns (target, use, name, PRIMARY KEY (target, use, name));
CREATE TABLE IF NOT EXISTS digests (target, key, digest, PRIMARY KEY (target, key)) WITHOUT ROWID;
"""
_AMONG = "target = ? AND key IN (SELECT value FROM json_each(?))"


class Written:
    def __init__(self, job_folder: Path, target: TableTarget) -> None:
        self._path, self._table = job_folder / "written.db", target

    @functools.cached_property
    def _target(self) -> str:
        return jsontext.digest([Path(database_name(self._table.location)).name, self._table.table])

    def columns(self, use: ColumnUse) -> set[str]:
        if not self._path.exists():
            return set()
        with self._transaction() as db:
            query = "SELECT name FROM columns WHERE target = ? AND use = ?"
            return {name for (name,) in db.execute(query, [self._target, use])}

    def add_column(self, use: ColumnUse, name: str) -> None:
        with self._transaction() as db:
            db.execute("INSERT OR IGNORE INTO columns VALUES (?, ?, ?)", [self._target, use, name])

    def digests(self, keys: Collection[str]) -> dict[str, str]:
        """Of the output that was last written for each."""
        with self._transaction() as db:
            query = f"SELECT key, digest FROM digests WHERE {_AMONG}"
            return dict(db.execute(query, [self._target, jsontext.dumps(list(keys))]))

    def put_digests(self, digests: Mapping[str, str | None]) -> None:
        if digests:
            with self._transaction() as db:
                rows = [(self._target, *pair) for pair in digests.items()]
                db.executemany("INSERT OR REPLACE INTO digests VALUES (?, ?, ?)", rows)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with contextlib.closing(sqlite3.connect(self._path)) as db, db:
                db.executescript(_SCHEMA)
                yield db
        except sqlite3.Error as error:
            raise WriteError(f"{self._path} cannot be used: {error}.") from None
