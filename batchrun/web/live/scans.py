"""Whatever has to read every row. It goes on in the background, and a screen shows what is ready."""

import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from typing import Any

from ...checkpoint.database import Checkpoint, open_checkpoint
from ...checkpoint.folder import JobFolder
from ...checkpoint.live import StatusFile

# Gives a fuller value each time.
type Reader[T] = Callable[[Checkpoint], Iterator[T]]

SCANS_KEPT = 50
# During a run, an open page waits this many times a scan's CPU time before it repeats the scan.
REST = 400
# A scan that no screen has asked for in this many seconds ends early.
ABANDONED_AFTER = 5


def stamp_of(folder: JobFolder) -> str | None:
    """It changes when the job's state does. There is none while that is changing."""
    files = []
    for path in (folder.checkpoint, f"{folder.checkpoint}-wal"):
        with suppress(FileNotFoundError):
            files.append(os.stat(path))
    # A file's time is too coarse to tell a write that has just been made from the next one.
    if folder.is_locked() or any(abs(time.time() - file.st_mtime) < 0.05 for file in files):
        return None
    return ",".join(f"{file.st_mtime_ns}-{file.st_size}" for file in files if file.st_size)


def _writer(folder: JobFolder) -> tuple[str | None, bool]:
    """Who holds the job, and whether they are running rows, rather than reading or writing files."""
    return folder.holder(), StatusFile(folder).read() is not None


class Scan[T]:
    def __init__(self, folder: JobFolder, read: Reader[T], earlier: Scan[T] | None) -> None:
        self.value: T | None = None
        self.is_complete = False
        # The last complete one, which screens show until this one is.
        self.earlier = earlier
        self.stamp, self.writer = stamp_of(folder), _writer(folder)
        self.asked_at = self.rested_at = time.monotonic()
        self.error: Exception | None = None
        self.ended = threading.Event()
        threading.Thread(target=self._read, args=(folder, read), daemon=True).start()

    def _read(self, folder: JobFolder, read: Reader[T]) -> None:
        try:
            with open_checkpoint(folder.checkpoint) as db:
                for self.value in read(db):
                    if time.monotonic() - self.asked_at > ABANDONED_AFTER:
                        return
            self.is_complete, self.earlier = True, None
        except Exception as error:
            self.error = error
        finally:
            self.rested_at = time.monotonic() + REST * time.thread_time()
            self.ended.set()

    def wait(self, until: float) -> Scan[T]:
        """Returns the one to show."""
        self.ended.wait(until - time.monotonic())
        if self.error:
            raise self.error
        return self.earlier or self


class Scans:
    def __init__(self) -> None:
        # The one that was asked for last comes last.
        self._kept: dict[Hashable, Scan[Any]] = {}
        self._lock = threading.Lock()

    def get[T](self, folder: JobFolder, key: Hashable, read: Reader[T], *, may_rest: bool) -> Scan[T]:
        """One that is under way or up to date. With `may_rest`, a recent one will do during a run."""
        with self._lock:
            scan: Scan[T] | None = self._kept.pop((folder, key), None)
            if scan is None:
                scan = Scan(folder, read, None)
            elif scan.ended.is_set() and not _will_do(scan, folder, may_rest):
                scan = Scan(folder, read, scan if scan.is_complete else scan.earlier)
            scan.asked_at = time.monotonic()
            self._kept[folder, key] = scan
            if len(self._kept) > SCANS_KEPT:
                del self._kept[next(iter(self._kept))]
            return scan


def _will_do(scan: Scan[Any], folder: JobFolder, may_rest: bool) -> bool:
    if not scan.is_complete:
        return False
    if folder.is_locked():
        return may_rest and scan.writer == _writer(folder) and time.monotonic() < scan.rested_at
    return scan.stamp is not None and scan.stamp == stamp_of(folder)
