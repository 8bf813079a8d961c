"""Connections and transactions."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from ..errors import UsageError, WriteError
from .schema import FORMAT_VERSION, migrate


class Checkpoint(sqlite3.Connection):
    path: Path

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Inside another, it is part of that one."""
        if self.in_transaction:
            yield
            return
        try:
            self.execute("BEGIN")
            yield
            self.execute("COMMIT")
        except BaseException as error:
            self.rollback()
            if isinstance(error, sqlite3.OperationalError):
                raise WriteError(f"{self.path} cannot be written: {error}.") from None
            raise

    def sync(self) -> None:
        """Make every commit so far safe from a power cut. Any thread may call it."""
        try:
            # Only the log: closing any handle on the database itself would drop SQLite's locks.
            with open(f"{self.path}-wal", "rb") as log:
                os.fsync(log.fileno())
        except FileNotFoundError:
            pass
        except OSError as error:
            raise WriteError(f"{self.path} cannot be synced to disk: {error.strerror}.") from None


def _connect(path: Path, uri: str) -> Checkpoint:
    db = sqlite3.connect(uri, 30, isolation_level=None, check_same_thread=False, factory=Checkpoint, uri=True)
    db.path = path
    return db


@contextlib.contextmanager
def open_checkpoint(path: Path, *, write: bool = False) -> Iterator[Checkpoint]:
    """Only the holder of the job's lock may write. To a reader, a job that never ran is empty."""
    with contextlib.ExitStack() as stack:
        try:
            uri = f"{path.absolute().as_uri()}?mode={'rwc' if write else 'ro'}"
            db = stack.enter_context(
                contextlib.closing(_connect(path, uri if write or path.exists() else ":memory:"))
            )
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise UsageError(f"{path} is of format {version}, from a newer batchrun. Upgrade to use it.")
            if version < FORMAT_VERSION:
                if not write:
                    db = stack.enter_context(contextlib.closing(_connect(path, ":memory:")))
                migrate(db)
            db.execute("PRAGMA synchronous = NORMAL")
            db.execute("PRAGMA wal_autocheckpoint = 4000")
            db.execute("PRAGMA cache_size = -32000")
        except sqlite3.DatabaseError as error:
            raise _unusable(path, error) from None
        try:
            yield db
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorname", "").startswith(
                ("SQLITE_CORRUPT", "SQLITE_IOERR", "SQLITE_FULL")
            ):
                raise _unusable(path, error) from None
            raise


def _unusable(path: Path, error: sqlite3.DatabaseError) -> Exception:
    if isinstance(error, sqlite3.OperationalError):
        return WriteError(f"{path} cannot be used: {error}.")
    return UsageError(
        f"{path} is damaged: {error}. It is left as it is; restore a copy, or use another --state."
    )
