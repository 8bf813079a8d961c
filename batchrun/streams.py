"""Standard streams whose reader may go away. That is no reason to fail a row, or to change the exit code."""

import errno
import io
import os
import sys
from typing import Any, TextIO

from .errors import WriteError

# A closed pipe, and a lost terminal.
_READER_GONE = (errno.EPIPE, errno.ECONNRESET, errno.EIO)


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
