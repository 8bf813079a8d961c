"""A private copy of the input, so that what is hashed is exactly what is read."""

import gzip
import hashlib
import os
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TextIO

from ..errors import UsageError, WriteError
from ..job.locations import Location, Url
from .binary import refuse_binary
from .encoding import MARKED, encoding_of
from .limits import ROW_LIMIT, check_unpacked, row_too_long
from .writers import read_finished

STDIN = Path("-")
CHUNK = 1 << 20
_GZIP_MAGIC = b"\x1f\x8b"


@dataclass(frozen=True)
class DatabaseInput:
    """The sets have columns that results are written to, in lower case, so that no write changes a row."""

    location: Location
    # Those that the job names.
    left_out: Collection[str] = ()
    # Those that only a result has named. They were empty when the first run read them, and stay so.
    read_as_empty: Collection[str] = ()


@dataclass(frozen=True)
class RemoteInput:
    url: Url
    # Makes and returns the folder that keeps the job's downloads.
    make_cache: Callable[[], Path]
    # What a row's `path` is relative to. With None it is absolute.
    paths_from: Path | None
    shows_progress: bool


# A path, a URL, a database, rows as dicts, or a DataFrame.
Data = Path | RemoteInput | DatabaseInput | Iterable[Any]


@dataclass(frozen=True)
class InputCopy:
    # What messages call the input.
    name: str
    digest: str
    file: IO[bytes]
    encoding: str

    @property
    def size(self) -> int:
        return os.fstat(self.file.fileno()).st_size

    @property
    def has_bom(self) -> bool:
        return self.encoding in MARKED

    def lines(self) -> Iterator[str]:
        """Every line with its ending."""
        with self.text() as text:
            number = 0
            while line := text.readline(ROW_LIMIT + 1):
                number += 1
                if len(line) > ROW_LIMIT:
                    raise row_too_long(f"{self.name}: line {number}")
                yield line

    def head(self) -> str:
        with self.text() as text:
            return text.read(65_536)

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        """From the start. Begin one reading only when the last is done with."""
        refuse_binary(self.name, os.pread(self.file.fileno(), 4096, 0), self.encoding)
        try:
            with self._decoded("strict") as text:
                yield text
        except UnicodeError:
            place = "" if self.encoding in ("utf-16", "utf-32") else f" at line {self._first_damaged_line()}"
            raise UsageError(
                f"{self.name} is not {self.encoding.removesuffix('-sig')} text{place}. Save it as UTF-8, or "
                "name its encoding, as in --set input.encoding=cp1252 (or cp850, shift_jis, ...)."
            ) from None

    def _first_damaged_line(self) -> int:
        with self._decoded("replace") as text:
            return next((number for number, line in enumerate(text, 1) if "\ufffd" in line), 1)

    def _decoded(self, errors: str) -> TextIO:
        os.lseek(self.file.fileno(), 0, os.SEEK_SET)
        return open(self.file.fileno(), encoding=self.encoding, errors=errors, newline="", closefd=False)


class Copier(ExitStack):
    """Makes copies of one input, which last until it is closed."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def copy_chunks(self, chunks: Iterable[bytes], encoding: str = "utf-8") -> InputCopy:
        digest = hashlib.sha256()
        try:
            file = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            # A handle of its own, so that a failed write is not tried again when the copy is closed.
            with open(file.fileno(), "wb", closefd=False) as writer:
                for chunk in _reading(chunks, self.name):
                    digest.update(chunk)
                    writer.write(chunk)
            file.seek(0)
        except OSError as error:
            raise WriteError(
                f"A copy of {self.name} cannot be written in {tempfile.tempdir or 'a temporary folder'} "
                f"(TMPDIR): {error.strerror}."
            ) from None
        encoding = encoding_of(os.pread(file.fileno(), 4, 0), encoding)
        return InputCopy(self.name, digest.hexdigest(), file, encoding)

    def copy_file(self, path: Path, encoding: str) -> InputCopy:
        """Once its writer has finished, and unpacked if it is gzipped."""
        copy = read_finished(path, lambda: self.copy_chunks(_file_chunks(path), encoding))
        # It is the unpacked bytes that are hashed: gzip's own hold the time of packing.
        if os.pread(copy.file.fileno(), 2, 0) == _GZIP_MAGIC:
            return self.copy_chunks(_unpacked_chunks(copy), encoding)
        return copy


def storable_input(data: Data) -> str | None:
    if isinstance(data, RemoteInput):
        return str(data.url)
    return storable_path(data) if isinstance(data, Path) and data != STDIN else None


def storable_path(path: Path, *, resolved: bool = True) -> str:
    """Absolute, and with any bytes that are no text spelled out: SQLite holds only UTF-8."""
    whole = path.resolve() if resolved else os.path.abspath(path)
    return str(whole).encode(errors="backslashreplace").decode()


def _reading(chunks: Iterable[bytes], name: str) -> Iterator[bytes]:
    try:
        yield from chunks
    except OSError as error:
        raise UsageError(
            f"{error.filename or name} cannot be read: {error.strerror or error}. Check the path."
        ) from None


def _file_chunks(path: Path) -> Iterator[bytes]:
    with open(0, "rb", closefd=False) if path == STDIN else path.open("rb") as file:
        while chunk := file.read(CHUNK):
            yield chunk


def _unpacked_chunks(packed: InputCopy) -> Iterator[bytes]:
    try:
        with gzip.GzipFile(fileobj=packed.file, mode="rb") as file:
            while chunk := file.read(CHUNK):
                # Against the part that is read so far, so that a bomb of any size is refused as soon.
                check_unpacked(packed.name, packed.file.tell(), file.tell())
                yield chunk
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(
            f"{packed.name} is a damaged gzip file ({error}). Copy or export it again."
        ) from None
