"""Connections and transactions."""

import contextlib
import fcntl
import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from .. import jsontext
from ..errors import UsageError, WriteError
from .results_view import read_vectors_as_json
from .schema import FORMAT_VERSION, create_missing

# The first with RETURNING.
OLDEST_SQLITE = (3, 35)
# The fault of the file or the disk; any other error of SQLite's is a bug of ours.
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_CANNOT_WRITE = (
    *(sqlite3.SQLITE_IOERR, sqlite3.SQLITE_FULL, sqlite3.SQLITE_READONLY),
    *(sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PERM),
)


class Checkpoint(sqlite3.Connection):
    path: Path
    # It is a reader's temporary copy, so what is written to it is thrown away.
    is_copy = False
    # Of the file that a writer has opened.
    inode: int | None = None

    @property
    def is_gone(self) -> bool:
        """Whether the file has been deleted or replaced. SQLite would go on writing to it without a word."""
        try:
            return self.inode is not None and self.path.stat().st_ino != self.inode
        except FileNotFoundError, NotADirectoryError:
            return True

    def save_as(self, path: Path) -> None:
        try:
            with contextlib.closing(sqlite3.connect(path)) as copy:
                self.backup(copy)
        except sqlite3.Error as error:
            raise WriteError(f"{path} cannot be written: {error}.") from None

    @property
    def state_folder(self) -> Path:
        return self.path.parent.parent

    def has(self, query: str, values: Sequence[Any] | Mapping[str, Any] = ()) -> bool:
        """Whether the query finds a row."""
        return bool(self.execute(f"SELECT EXISTS ({query})", values).fetchone()[0])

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
            if _error_code(error) in _CANNOT_WRITE:
                raise WriteError(f"{self.path} cannot be written: {error}.") from None
            raise

    def sync(self) -> None:
        """Make every commit so far safe from a power cut. Any thread may call it."""
        if self.is_gone:
            raise WriteError(f"{self.path} was deleted or replaced during the run.")
        try:
            # Only the log: closing any handle on the database itself would drop SQLite's locks.
            with open(f"{self.path}-wal", "rb") as log:
                _flush_to_disk(log.fileno())
        except FileNotFoundError:
            pass
        except OSError as error:
            raise WriteError(f"{self.path} cannot be synced to disk: {error.strerror}.") from None


def _flush_to_disk(handle: int) -> None:
    # On macOS, `fsync` leaves the data in the drive's cache. Some file systems there offer nothing better.
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        with contextlib.suppress(OSError):
            fcntl.fcntl(handle, full_sync)
            return
    os.fsync(handle)


def _connect(path: Path, uri: str) -> Checkpoint:
    if sqlite3.sqlite_version_info < OLDEST_SQLITE:
        raise UsageError(
            f"This Python has SQLite {sqlite3.sqlite_version}, and batchrun needs "
            f"{'.'.join(map(str, OLDEST_SQLITE))} or later. Install a Python from uv or conda."
        )
    db = sqlite3.connect(
        uri, timeout=30, isolation_level=None, check_same_thread=False, factory=Checkpoint, uri=True
    )
    db.path = path
    return db


@contextlib.contextmanager
def open_checkpoint(path: Path, *, write: bool = False) -> Iterator[Checkpoint]:
    """Only the holder of the job's lock may write. To a reader, a job that never ran is empty."""
    with _explaining_errors(path), contextlib.ExitStack() as stack:
        # SQLite would take an emptied file for a new one, and every row would be paid for again.
        if path.exists() and not path.stat().st_size and path.with_name("latest").is_symlink():
            raise _damaged(path, "it is empty")
        db = stack.enter_context(contextlib.closing(_connect(path, _address(path, write))))
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise UsageError(f"{path} is of format {version}, from a newer batchrun. Upgrade to use it.")
        # Before anything is written on top of the damage, or paid for.
        if write and (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise _damaged(path, verdict.splitlines()[-1])
        if version < FORMAT_VERSION:
            if not write:
                # A reader holds no lock, so it migrates a temporary copy. SQLite deletes that on closing.
                copy = stack.enter_context(contextlib.closing(_connect(path, "")))
                db.backup(copy)
                db, copy.is_copy = copy, True
            _make_current(db, version)
        if write:
            db.inode = path.stat().st_ino
        db.execute("PRAGMA synchronous = NORMAL")
        # It matters only on macOS, where the log could otherwise be reused before its pages are on disk.
        db.execute("PRAGMA checkpoint_fullfsync = ON")
        # The run waits while the log is copied. A long log has mostly been synced by then, on another thread.
        db.execute("PRAGMA wal_autocheckpoint = 16000")
        db.execute("PRAGMA cache_size = -32000")
        # Temporary tables hold a whole input, which then takes fewer writes and is not zeroed when dropped.
        db.execute("PRAGMA temp.page_size = 32768")
        db.execute("PRAGMA temp.secure_delete = OFF")
        read_vectors_as_json(db)
        yield db


def _make_current(db: Checkpoint, version: int) -> None:
    """In one transaction, so that a kill or a full disk leaves the checkpoint as it was."""
    db.execute("PRAGMA journal_mode = WAL")
    # Format 1 stored a job's secrets. VACUUM clears the space that it has freed, and secure_delete what the
    # migration frees. In this order, no kill can leave an upgraded file that still has them.
    may_hold_secrets = version == 1 and not db.is_copy
    if may_hold_secrets:
        db.execute("PRAGMA secure_delete = ON")
        db.execute("VACUUM")
    with db.transaction():
        if version == 1:
            # Imported only when needed: sqlite-utils brings pandas with it.
            from . import migration

            migration.from_format_1(db, job_name=db.path.parent.name)
        else:
            create_missing(db)
        db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    if may_hold_secrets:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def _address(path: Path, write: bool) -> str:
    # `Path.as_uri` would import the whole of urllib.request for this.
    uri = f"file://{quote(bytes(path.absolute()))}"
    if write:
        return f"{uri}?mode=rwc"
    if not path.exists():
        return ":memory:"
    # A reader makes the log's files if they are missing. Where it cannot, no run can either.
    is_frozen = not os.access(path.parent, os.W_OK) and not os.path.exists(f"{path}-wal")
    return f"{uri}?mode=ro&immutable={is_frozen:d}"


@contextlib.contextmanager
def _explaining_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except jsontext.DecodeError as error:
        raise _damaged(path, f"a stored value is not JSON ({error})") from None
    except UnicodeEncodeError as error:  # from an argument, such as a key
        raise UsageError(f"{error.object!a:.200} has characters that are no text. Type it again.") from None
    except sqlite3.DatabaseError as error:
        # Python's sqlite3 raises this one by itself, and so with no code, for text that is not UTF-8.
        if isinstance(error, sqlite3.OperationalError) and _error_code(error) is None:
            raise _damaged(path, "a stored value is not text") from None
        if _error_code(error) in _DAMAGE:
            raise _damaged(path, str(error)) from None
        if _error_code(error) in _CANNOT_WRITE:
            raise WriteError(f"{path} cannot be used: {error}.") from None
        raise


def _error_code(error: BaseException) -> int | None:
    """SQLite's primary code, which is the low byte of its extended one."""
    code: int | None = getattr(error, "sqlite_errorcode", None)
    return None if code is None else code & 0xFF


def _damaged(path: Path, reason: str) -> UsageError:
    return UsageError(
        f"{path} is damaged: {reason}. It is left as it is; restore a copy, or use another --state."
    )
