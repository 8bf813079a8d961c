"""A private copy of the input, so that what is hashed is exactly what is read."""

import dataclasses
import gzip
import hashlib
import os
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TextIO

from .. import jsontext
from ..errors import UsageError, WriteError
from ..job.input_settings import InputSettings
from .binary import refuse_binary
from .encoding import MARKED, encoding_of
from .folder import find_file_set, write_listing
from .formats import input_format
from .limits import ROW_LIMIT, check_unpacked, row_too_long
from .writers import read_finished

STDIN = Path("-")
CHUNK = 1 << 20
_GZIP_MAGIC = b"\x1f\x8b"

# A path, rows as dicts, or a DataFrame.
Data = Path | Iterable[Any]


@dataclass(frozen=True)
class Source:
    name: str
    # A value of `input.format`, or "folder".
    format: str
    digest: str
    copy: IO[bytes]
    encoding: str
    # False for rows that a program has handed over.
    is_file: bool = True

    @property
    def is_text(self) -> bool:
        return self.format not in ("xlsx", "parquet", "folder")

    @property
    def unit(self) -> str:
        """What a message counts to say where a record is."""
        return "line" if self.is_text else "file" if self.format == "folder" else "row"

    @property
    def size(self) -> int:
        return os.fstat(self.copy.fileno()).st_size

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
        refuse_binary(self.name, os.pread(self.copy.fileno(), 4096, 0), self.encoding)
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
        os.lseek(self.copy.fileno(), 0, os.SEEK_SET)
        return open(self.copy.fileno(), encoding=self.encoding, errors=errors, newline="", closefd=False)


def named_after(path: Path) -> Path:
    """The path whose stem names a job that has no file."""
    files = None if path == STDIN else find_file_set(path)
    return files.root.resolve() if files else _without_gz(path)


def storable_path(path: Path, *, resolved: bool = True) -> str:
    """Absolute, and with any bytes that are no text spelled out: SQLite holds only UTF-8."""
    whole = path.resolve() if resolved else os.path.abspath(path)
    return str(whole).encode(errors="backslashreplace").decode()


def _without_gz(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


@contextmanager
def copy_input(data: Data, settings: InputSettings, job_folder: Path) -> Iterator[Source]:
    """A folder's paths are given from `job_folder`, and any state folder is left out."""
    name = "the input" if not isinstance(data, Path) else "standard input" if data == STDIN else str(data)
    with ExitStack() as copies:

        def keep(chunks: Iterable[bytes], format: str = "", encoding: str = "utf-8") -> Source:
            digest = hashlib.sha256()
            try:
                copy = copies.enter_context(tempfile.TemporaryFile())
                # A handle of its own, so that a failed write is not tried again when the copy is closed.
                with open(copy.fileno(), "wb", closefd=False) as writer:
                    for chunk in _reading(chunks, name):
                        digest.update(chunk)
                        writer.write(chunk)
                copy.seek(0)
            except OSError as error:
                raise WriteError(
                    f"A copy of {name} cannot be written in {tempfile.tempdir or 'a temporary folder'} "
                    f"(TMPDIR): {error.strerror}."
                ) from None
            encoding = encoding_of(os.pread(copy.fileno(), 4, 0), encoding)
            return Source(name, format, digest.hexdigest(), copy, encoding, isinstance(data, Path))

        if not isinstance(data, Path):
            yield keep(_row_chunks(data), "jsonl")
        elif data != STDIN and (files := find_file_set(data)):
            if settings.format:
                raise UsageError(
                    f"input.format is {settings.format}, but {name} gives one item per file. "
                    "Name one file, or remove input.format."
                )
            yield keep(write_listing(files, job_folder, settings.encoding), "folder")
        else:
            source = read_finished(data, lambda: keep(_file_chunks(data), encoding=settings.encoding))
            # It is the unpacked bytes that are hashed: gzip's own hold the time of packing.
            if os.pread(source.copy.fileno(), 2, 0) == _GZIP_MAGIC:
                source = keep(_unpacked_chunks(source), encoding=settings.encoding)
            format = input_format(name, _without_gz(data).suffix.lower(), settings, source.head)
            yield dataclasses.replace(source, format=format)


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


def _unpacked_chunks(packed: Source) -> Iterator[bytes]:
    try:
        with gzip.GzipFile(fileobj=packed.copy, mode="rb") as file:
            while chunk := file.read(CHUNK):
                # Against the part that is read so far, so that a bomb of any size is refused as soon.
                check_unpacked(packed.name, packed.copy.tell(), file.tell())
                yield chunk
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(
            f"{packed.name} is a damaged gzip file ({error}). Copy or export it again."
        ) from None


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
