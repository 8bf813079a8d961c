"""Standard streams whose reader may go away. That is no reason to fail a row, or to change the exit code."""

import contextlib
import errno
import io
import os
import sys
from collections.abc import Iterable
from typing import Any, TextIO

from .errors import FileError, WriteError
from .text import inert

# A closed pipe, and a lost terminal.
_READER_GONE = (errno.EPIPE, errno.ECONNRESET, errno.EIO)
# The variable that is set for a command whose errors are shown to a person, though it has no terminal.
ATTENDED = "BATCHRUN_ATTENDED"
# The real stderr, while a log file stands in for it.
_real_stderr: int | None = None


class _Outlet(io.FileIO):
    """Messages that cannot be written are dropped. For data the first failure is raised, and only that."""

    holds_data = is_lost = False

    def write(self, data: Any) -> int:
        try:
            return len(data) if self.is_lost else super().write(data)
        except OSError as error:
            if not self.holds_data:
                return len(data)
            self.is_lost = True
            if error.errno in _READER_GONE:
                raise BrokenPipeError from None
            raise WriteError(f"Standard output cannot be written: {error.strerror}.") from None


def outlet(descriptor: int, *, holds_data: bool) -> TextIO:
    raw = _Outlet(descriptor, "w", closefd=False)
    raw.holds_data = holds_data
    # Rows are UTF-8 whatever the locale, and under cron the locale is often plain ASCII.
    return io.TextIOWrapper(
        io.BufferedWriter(raw), "utf-8", "backslashreplace", newline="", line_buffering=not holds_data
    )


def guard_streams(*, stdout_holds_data: bool) -> None:
    # A stream that was closed from the start would hand its number to the next file that is opened.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    sys.stdout, sys.stderr = outlet(1, holds_data=stdout_holds_data), outlet(2, holds_data=False)


def divert_stderr(path: str) -> None:
    """From here on, what this process and its children print goes to a file. `warn` still gets through."""
    global _real_stderr
    try:
        with open(path, "ab") as log:
            _real_stderr = os.dup(2)
            os.dup2(log.fileno(), 2)
    except OSError as error:
        raise FileError(f"--log-file {path} cannot be written: {error.strerror}. Name another.") from None


def restore_stderr() -> None:
    global _real_stderr
    if _real_stderr is not None:
        os.dup2(_real_stderr, 2)
        _real_stderr = None


def has_terminal() -> bool:
    return os.isatty(_real_stderr or 2)


def warn(lines: Iterable[str]) -> None:
    """For what a person has to see, which under cron is sent by mail."""
    text = "".join(f"{inert(line)}\n" for line in lines)
    with contextlib.suppress(OSError):
        sys.stderr.write(text)
    if _real_stderr is not None:
        outlet(_real_stderr, holds_data=False).write(text)
