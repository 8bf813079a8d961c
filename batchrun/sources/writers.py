"""Wait for whoever is still writing an input file. A file that shows no sign of a writer is read at once."""

import contextlib
import fcntl
import logging
import math
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from ..errors import UsageError

# The seconds without a change after which a writer is taken to be done, if it has closed the file.
QUIET = 2.0
# The same if it has the file open, as an editor or a logger does for good.
IDLE = 30.0
PATIENCE = 600.0
_POLL = 0.05
_LINE_FORMATS = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson")

_log = logging.getLogger("batchrun")
_command_began = math.inf


def watch_since(moment: float) -> None:
    """A file that has changed since a command began has a writer, even one that closes it between rows."""
    global _command_began
    _command_began = moment


def is_recent(path: str) -> bool:
    """A cheap test for the many files of a folder, of which only the recent ones need a closer look."""
    return time.time() - _stamp(path)[1] < IDLE


def read_finished[Content](path: str | Path, read: Callable[[], Content]) -> Content:
    """Call `read` once the file is written, and again if it has changed meanwhile."""
    if not os.path.isfile(path):
        return read()
    deadline, since, has_said = time.monotonic() + PATIENCE, _command_began, False
    while True:
        before = _stamp(path)
        if not _is_being_written(path, before[1], since):
            content = read()
            if _stamp(path) == before:
                return content
        elif not has_said:
            _log.warning("Waiting for %s, which may still be being written.", path)
            has_said = True
        if time.monotonic() > deadline:
            raise UsageError(
                f"{path} is still being written after {PATIENCE / 60:.0f} minutes. "
                "Run again once it is finished, or run on a copy of it."
            )
        time.sleep(_POLL)
        if _stamp(path) != before and not _is_open_for_writing(path):
            since = min(since, time.time() - QUIET)


def _stamp(path: str | Path) -> tuple[int, float]:
    try:
        status = os.stat(path)
    except OSError:  # Reading it will report the cause.
        return 0, 0
    return status.st_size, status.st_mtime


def _is_being_written(path: str | Path, changed_at: float, since: float) -> bool:
    # Another machine's clock may have put the time in the future.
    age = abs(time.time() - changed_at)
    is_open = _is_open_for_writing(path)
    if age < QUIET:
        if is_open is not False or changed_at > since:
            return True
        # A program that calls the library has often just written the file itself, with no last line break.
        return since < math.inf and _ends_within_a_row(path)
    if not is_open:
        return False
    if _is_open_here(path):
        return age < IDLE and _ends_within_a_row(path)
    if age < IDLE:
        return True
    if _ends_within_a_row(path):
        raise UsageError(
            f"{path} ends within a row, and another program has it open for writing. "
            "Run again once that has finished or closed it."
        )
    _log.warning("Another program has %s open for writing. It is read as it stands.", path)
    return False


def _is_open_for_writing(path: str | Path) -> bool | None:
    """Linux refuses a read lease on such a file. None where it will not say, as for another user's file."""
    if sys.platform != "linux":
        return None
    try:
        with open(path, "rb", buffering=0) as file:
            # A writer that comes during the lease causes a signal, and this one is ignored by default.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False


def _is_open_here(path: str | Path) -> bool:
    """A program that hands over its own temporary file cannot close it until the run is done."""
    for handle in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            if handle.samefile(path):
                return True
    return False


def _ends_within_a_row(path: str | Path) -> bool:
    if not str(path).lower().endswith(_LINE_FORMATS):
        return False
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(-1, os.SEEK_END)
        # In UTF-16 a line break ends in a zero byte.
        return file.read(1) not in b"\r\n}]\0"
    return False
