"""A folder or a glob, as one row for each file."""

import functools
import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from .. import jsontext
from ..errors import UsageError
from ..job.input_settings import InputSettings
from ..layout import Layout
from .copies import Copier, InputCopy
from .encoding import encoding_of
from .limits import ROW_LIMIT
from .source import Record, Source, Table
from .writers import is_recent, read_finished

# Tells batchrun's `batches/` from a folder of the user's own.
STATE_MARKER = ".batchrun"
# Leaves room in the row for the other columns.
TEXT_LIMIT = ROW_LIMIT - 1_000_000
WILDCARD = re.compile(r"[*?]|\[.+\]")
# Unfinished downloads and copies, editors' locks and backups, and what file managers leave.
_SCRATCH = re.compile(
    r"~\$.*|.*~|#.*#|thumbs\.db|desktop\.ini"
    r"|.*\.(part|partial|filepart|crdownload|download|opdownload|aria2|!qb|!ut|tmp|temp|swp)",
    re.IGNORECASE,
)


# By a file's full path, an earlier row whose content to give it, or None to leave the file out.
EarlierRows = Mapping[Path, dict[str, Any] | None]


@dataclass(frozen=True)
class FileSet:
    root: Path
    # One entry for each level below the root; "**" stands for any number of them.
    pattern: tuple[str, ...]

    def would_hold(self, path: Path) -> bool:
        path, root = path.resolve(), self.root.resolve()
        if not path.is_relative_to(root):
            return False
        return self.holds(path.relative_to(root).parts)

    def holds(self, parts: tuple[str, ...]) -> bool:
        """`parts` are the levels of a name below the root."""
        return not any(map(is_hidden, parts)) and self._takes(parts)

    def _takes(self, parts: tuple[str, ...]) -> bool:
        """A pattern such as `*.tmp` asks for scratch files, and gets them."""
        if parts and _SCRATCH.fullmatch(parts[-1]) and not _SCRATCH.fullmatch(self.pattern[-1]):
            return False
        return _matches(parts, self.pattern)

    def is_only_empty(self) -> bool:
        """Whether matching nothing is no sign of a mistake: its folder is there, and has no other files."""
        return bool(WILDCARD.search(self.pattern[0])) and not FileSet(self.root, ("*",)).names()

    def names(self) -> list[str]:
        """Relative to the root, and in an order that no locale or file system changes."""
        found = []

        def visit(folder: str, above: tuple[str, ...]) -> None:
            if os.path.exists(os.path.join(folder, STATE_MARKER)):
                return
            for entry in list(os.scandir(folder)):
                parts = (*above, entry.name)
                if is_hidden(entry.name):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    if "**" in self.pattern or _matches(parts, self.pattern[:-1][: len(parts)]):
                        visit(entry.path, parts)
                elif entry.is_file() and self._takes(parts):
                    found.append("/".join(parts))

        visit(str(self.root), ())
        return sorted(found)


def find_file_set(path: Path) -> FileSet | None:
    """None for a path that names one file. What exists is no pattern, whatever characters its name has."""
    if os.path.exists(path):
        return FileSet(path, ("**",)) if path.is_dir() else None
    root = next((parent for parent in path.parents if os.path.isdir(parent)), None)
    if root is None or not WILDCARD.search(str(path.relative_to(root))):
        return None
    return FileSet(root, path.relative_to(root).parts)


def split_pattern(path: str, wildcard: re.Pattern[str] = WILDCARD) -> tuple[str, tuple[str, ...]]:
    """The folder before the first wildcard, and the levels from there on. With none, all of the folder."""
    parts = path.rstrip("/").split("/")
    first = next((index for index, part in enumerate(parts) if wildcard.search(part)), len(parts))
    return "/".join(parts[:first]), tuple(parts[first:]) or ("**",)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__pycache__", "__MACOSX")


def _matches(parts: tuple[str, ...], pattern: tuple[str, ...]) -> bool:
    if not parts or not pattern:
        return not parts and not pattern
    if pattern[0] == "**":
        return any(_matches(parts[skipped:], pattern[1:]) for skipped in range(len(parts) + 1))
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


class FolderSource(Source):
    name, unit, key_column = "folder", "file", "name"
    lists_files = True

    def __init__(self, earlier: EarlierRows | None = None) -> None:
        self._earlier = earlier or {}

    def copy(self, data: Any, settings: InputSettings, job_folder: Path, copier: Copier) -> InputCopy:
        self.refuse_format(settings, copier.name)
        files = find_file_set(data) or FileSet(data, ("**",))
        return copier.copy_chunks(_listing(files, job_folder, settings.encoding, self._earlier))

    def refuse_format(self, settings: InputSettings, name: str) -> None:
        if settings.format:
            raise UsageError(
                f"input.format is {settings.format}, but {name} gives one item per file. "
                "Name one file, or remove input.format."
            )

    def read(self, copy: InputCopy, settings: InputSettings) -> Table:
        layout = Layout("csv", ["path", "name", "stem", "size", "sha256"])

        def records() -> Iterator[Record]:
            for number, (row, problem) in enumerate(map(jsontext.loads, copy.file), 1):
                if "text" in row and "text" not in layout.columns:
                    layout.columns.append("text")
                yield number, row, None, problem
            if not copy.file.tell():  # With no files, nothing says that a template cannot use their text.
                layout.columns.append("text")

        return layout, records()


def _listing(files: FileSet, job_folder: Path, encoding: str, earlier: EarlierRows) -> Iterator[bytes]:
    root = files.root.resolve()
    before = {os.path.relpath(path, root): row for path, row in earlier.items() if files.would_hold(path)}
    names = sorted({*files.names(), *before} - {name for name, row in before.items() if row is None})
    if not names and not files.is_only_empty():
        raise UsageError(
            f"No file matches {files.root.joinpath(*files.pattern)} (hidden ones aside). Check the path."
        )
    # Commands run in the job's folder. A leading "./" keeps them from taking "-x" for an option.
    prefix = os.path.relpath(root, job_folder.resolve())
    prefix = f"./{prefix}" if prefix.startswith("-") else prefix
    for name in names:
        path = name if prefix == "." and not name.startswith("-") else f"{prefix}/{name}"
        read = functools.partial(_finished_content, os.path.join(root, name), encoding, before.get(name))
        yield file_line(path, name, read)


def _finished_content(file: str, encoding: str, was: dict[str, Any] | None) -> dict[str, Any]:
    if was:
        return {column: was[column] for column in ("size", "sha256", "text") if column in was}
    read = functools.partial(file_content, file, encoding)
    return read_finished(file, read) if is_recent(file) else read()


def file_line(path: str, name: str, read: Callable[[], dict[str, Any]], problem: str | None = None) -> bytes:
    """A line of JSON: the file's row, and what is wrong with it. Dates have no part in it."""
    row: dict[str, Any] = {"path": _printable(path), "name": _printable(name)}
    row["stem"] = os.path.splitext(os.path.basename(row["name"]))[0]
    try:
        if not problem:
            row |= read()
        if row["path"].encode() != os.fsencode(path):
            problem = f"the name of {row['path']} is not UTF-8; rename it"
    except OSError as error:
        problem = f"{row['path']} cannot be read: {error.strerror}"
    return jsontext.encode([row, problem]) + b"\n"


def _printable(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")


def file_content(path: str, encoding: str) -> dict[str, Any]:
    """A file that is no text has no `text`, so a prompt that needs it fails rather than being sent blank."""
    with open(path, "rb") as file:
        if (size := os.fstat(file.fileno()).st_size) > TEXT_LIMIT:
            return {"size": size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}
        data = file.read()
    content = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    with suppress(UnicodeError):
        if "\0" not in (text := data.decode(encoding_of(data, encoding))):
            content["text"] = text
    return content
