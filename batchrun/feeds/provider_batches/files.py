"""The temporary files that hold a submission's requests and its results."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import IO

from ...errors import WriteError


@contextlib.contextmanager
def scratch_file() -> Iterator[IO[bytes]]:
    try:
        with tempfile.TemporaryFile() as file:
            yield file
    except OSError as error:
        raise WriteError(f"{tempfile.gettempdir()} cannot be written: {error.strerror}.") from None


def for_upload(file: IO[bytes]) -> IO[bytes]:
    """A second handle: aiohttp closes what it sends from another thread, which would race our own close."""
    file.flush()
    handle = os.fdopen(os.dup(file.fileno()), "rb")
    handle.seek(0)
    return handle


def lines_of(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    return (line for line in file if line.strip())
