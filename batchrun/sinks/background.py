"""Write a large file on other threads, so that making its text does not wait for the disk."""

import os
import threading
from collections.abc import Callable
from typing import BinaryIO, Self

# In bytes. A smaller file needs no thread.
WRITTEN_AT_ONCE = 1_000_000
# A file is synced as it grows, so that the sync at its end has little left to do.
SYNCED_AT_ONCE = 32_000_000


class BackgroundWriter:
    """An error of the disk's is raised by a later call, or on leaving the `with` block."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._pieces = file, list[bytes]()
        self._size = self._size_written = self._size_synced = 0
        self._writing, self._syncing = _OneAtATime(), _OneAtATime()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._writing.wait()
        self._syncing.wait()
        if not error_type:
            self.flush()
            self._syncing.finish()

    def write(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self._size += len(piece)
        if self._size - self._size_written < WRITTEN_AT_ONCE:
            return
        pieces, self._pieces, self._size_written = self._pieces, [], self._size
        self._writing.start(lambda: self._file.writelines(pieces))
        if self._size - self._size_synced >= SYNCED_AT_ONCE and not self._syncing.is_busy:
            self._size_synced = self._size
            self._syncing.start(lambda: os.fsync(self._file))

    def flush(self) -> None:
        """Returns once the file has every piece so far."""
        self._writing.finish()
        self._file.writelines(self._pieces)
        self._pieces = []


class _OneAtATime:
    """Runs functions on a thread. ThreadPoolExecutor would refuse them once the main thread has ended."""

    _thread: threading.Thread | None = None
    _error: Exception | None = None

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self, function: Callable[[], None]) -> None:
        self.finish()
        self._thread = threading.Thread(target=self._run, args=[function], name="batchrun-write")
        try:
            self._thread.start()
        except RuntimeError:  # The process may have no more threads.
            self._thread = None
            function()

    def _run(self, function: Callable[[], None]) -> None:
        try:
            function()
        except Exception as error:
            self._error = error

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def finish(self) -> None:
        """Waits for the last function, and raises its error."""
        self.wait()
        if self._error:
            raise self._error
