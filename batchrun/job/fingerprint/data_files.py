"""Notice the files that the user's modules read as they are imported, and digest files."""

import contextlib
import functools
import hashlib
import os
import stat
import sys
import threading
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .credentials import without_key_settings
from .ownership import is_own_source

# A larger file is taken for data, and is not searched for keys.
_LARGEST_SETTINGS = 100_000


class Opened(NamedTuple):
    path: Path
    is_written: bool
    # The module whose import opened it, with the line that was running and the module's variables.
    module: Path
    line: int
    variables: dict[str, Any]


_watching: dict[int, list[Opened]] = {}


@contextlib.contextmanager
def watch_files(report: Callable[[list[Opened]], None]) -> Iterator[None]:
    """Report at the end what this thread opened while one of the user's modules was being imported."""
    _add_hook()
    thread = threading.get_ident()
    outer, _watching[thread] = _watching.get(thread), []
    try:
        yield
    finally:
        report(_watching.pop(thread))
        if outer is not None:
            _watching[thread] = outer


@functools.cache
def _add_hook() -> None:
    """Python has no way to remove an audit hook, so it is added once and does nothing between imports."""
    sys.addaudithook(_notice)


def _notice(event: str, arguments: tuple[Any, ...]) -> None:
    if not _watching or event != "open" or threading.get_ident() not in _watching:
        return
    file, _, flags = arguments
    frame: types.FrameType | None = sys._getframe(1)
    # Python itself opens modules to import them, and to quote them in a warning.
    if isinstance(file, int) or not frame or _is_reading_code(frame):
        return
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    if frame and is_own_source(frame.f_code.co_filename):
        path, module = (Path(os.path.abspath(name)) for name in (os.fsdecode(file), frame.f_code.co_filename))
        is_written = bool(flags & (os.O_WRONLY | os.O_RDWR))
        opened = Opened(path, is_written, module, frame.f_lineno, frame.f_globals)
        _watching[threading.get_ident()].append(opened)


def _is_reading_code(frame: types.FrameType) -> bool:
    name = str(frame.f_globals.get("__name__"))
    return name in ("tokenize", "zipimport") or name.endswith(("_bootstrap_external", "importlib_external"))


def file_digest(path: Path) -> str | None:
    """None unless it is an ordinary file that can be read."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            return None
        if status.st_size > _LARGEST_SETTINGS:
            return _large_digest(path, status.st_size, status.st_ctime_ns)
        text = without_key_settings(path.read_bytes().decode("latin-1"))
        return hashlib.sha256(text.encode("latin-1")).hexdigest()
    except OSError:
        return None


@functools.lru_cache(256)
def _large_digest(path: Path, size: int, changed_at: int) -> str:
    """The size and time are only there to make the cache miss once the file has changed."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
