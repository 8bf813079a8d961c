"""A private copy of the input, so that what is hashed is exactly what is read."""

import hashlib
import io
import os
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from .. import jsontext
from ..errors import UsageError

ROW_LIMIT = 16_000_000
STDIN = Path("-")
_OTHER_FORMATS = {".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".parquet", ".gz", ".zip", ".pdf"}

# A path, rows as dicts, or a DataFrame.
Data = Path | Iterable[Any]


@dataclass(frozen=True)
class Source:
    name: str
    suffix: str
    digest: str
    copy: IO[bytes]
    encoding: str

    @property
    def has_bom(self) -> bool:
        return os.pread(self.copy.fileno(), 3, 0) == b"\xef\xbb\xbf"

    def lines(self) -> Iterator[str]:
        """Every line with its ending. Start one reading only when the last is done with."""
        try:
            yield from self._decoded("strict")
        except UnicodeError:
            damaged = (n for n, line in enumerate(self._decoded("replace"), 1) if "\ufffd" in line)
            place = "" if self.encoding == "utf-16" else f" at line {next(damaged, 1)}"
            raise UsageError(
                f"{self.name} is not {self.encoding} text{place}. Save it as UTF-8, or name its encoding, "
                "as in --set input.encoding=cp1252 (or utf-16, cp850, ...)."
            ) from None

    def _decoded(self, errors: str) -> Iterator[str]:
        os.lseek(self.copy.fileno(), 0, os.SEEK_SET)
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        with open(self.copy.fileno(), encoding=encoding, errors=errors, newline="", closefd=False) as text:
            number = 0
            while line := text.readline(ROW_LIMIT + 1):
                number += 1
                if len(line) > ROW_LIMIT:
                    raise UsageError(
                        f"{self.name}: line {number} is longer than the limit of {ROW_LIMIT:,} characters "
                        "a row. Keep large content in files, and put their paths in the rows."
                    )
                yield line


@contextmanager
def copy_input(data: Data, encoding: str) -> Iterator[Source]:
    if isinstance(data, Path):
        name, suffix = "standard input" if data == STDIN else str(data), data.suffix.lower()
        chunks = _file_chunks(data)
    else:
        name, suffix, encoding, chunks = "the input", ".jsonl", "utf-8", _row_chunks(data)
    if suffix in _OTHER_FORMATS:
        raise UsageError(f"{name} is a {suffix} file; batchrun reads CSV, TSV and JSONL. Save it as CSV.")
    digest = hashlib.sha256()
    with tempfile.TemporaryFile() as copy:
        try:
            for chunk in chunks:
                digest.update(chunk)
                copy.write(chunk)
            copy.flush()
        except OSError as error:
            raise UsageError(f"{name} cannot be read: {error.strerror or error}. Check the path.") from None
        yield Source(name, suffix, digest.hexdigest(), copy, encoding)


def _file_chunks(path: Path) -> Iterator[bytes]:
    with open(sys.stdin.fileno(), "rb", closefd=False) if path == STDIN else path.open("rb") as file:
        before = os.fstat(file.fileno())
        while chunk := file.read(io.DEFAULT_BUFFER_SIZE * 128):
            yield chunk
        after = os.fstat(file.fileno())
    changed = (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns)
    if changed and stat.S_ISREG(before.st_mode):
        raise UsageError(f"{path} changed while it was being read. Run again once it is fully written.")


def _row_chunks(rows: Iterable[Any]) -> Iterator[bytes]:
    if hasattr(rows, "itertuples"):
        from .frames import frame_rows

        rows = frame_rows(rows)
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise UsageError(
                f"Row {number} is a {type(row).__name__}, and rows must be dicts, as in [{{'text': ...}}]."
            )
        try:
            yield jsontext.encode_row({str(name): value for name, value in row.items()}) + b"\n"
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(f"Row {number} cannot be stored: {error}. Convert that value to text.") from None
