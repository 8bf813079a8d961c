"""Write a large file on other threads, so that making its text does not wait for the disk."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO, Self

# In bytes. A smaller file needs no thread.
WRITTEN_AT_ONCE = 1_000_000
# A file is synced as it grows, so that the sync at its end has little left to do.
SYNCED_AT_ONCE = 32_000_000


class BackgroundWriter:
    """An error of the disk's is raised by a later call, or on leaving the `with` block."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._threads = file, ThreadPoolExecutor(2, "batchrun-write")
        self._pieces: list[bytes] = []
        self._size = self._size_written = self._size_synced = 0
        self._writing: Future[Any] | None = None
        self._syncing: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._threads.shutdown()
        if not error_type:
            self.flush()
            self._check_sync()

    def write(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self._size += len(piece)
        if self._size - self._size_written < WRITTEN_AT_ONCE:
            return
        self._wait_for_thread()
        pieces, self._pieces, self._size_written = self._pieces, [], self._size
        self._writing = self._threads.submit(self._file.writelines, pieces)
        if self._size - self._size_synced >= SYNCED_AT_ONCE and (not self._syncing or self._syncing.done()):
            self._check_sync()
            self._size_synced, self._syncing = self._size, self._threads.submit(os.fsync, self._file)

    def flush(self) -> None:
        """Returns once the file has every piece so far."""
        self._wait_for_thread()
        self._file.writelines(self._pieces)
        self._pieces = []

    def _wait_for_thread(self) -> None:
        if self._writing:
            self._writing.result()

    def _check_sync(self) -> None:
        if self._syncing:
            self._syncing.result()
