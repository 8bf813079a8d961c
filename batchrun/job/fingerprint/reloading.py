"""Make the code that runs be the code that is on disk, which is what the fingerprint describes.

Python imports a name once for each process, and trusts a .pyc file whose source has the same size and second.
"""

import contextlib
import glob
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import time
import types
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .data_files import Opened, file_digest
from .imports import Module, find
from .ownership import is_own_source


@dataclass
class _Record:
    """What a module was made from."""

    module: Module
    opened: list[Opened] = field(default_factory=list)
    data: dict[Path, str | None] = field(default_factory=dict)


_records: dict[Path, _Record] = {}
# The names in sys.modules of the files that were run by their path.
_file_modules: dict[Path, str] = {}


class _Neighbours:
    """An import hook that gives a job its own helpers.py when another folder's comes first in sys.path."""

    def __init__(self) -> None:
        # For each name, the file that Python would find and the file that the job means.
        self.files: dict[str, tuple[Path, Path]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self.files:
            return None
        other, own = self.files[name]
        if find(name, sys.path).file != other or not own.is_file():
            return None
        return importlib.util.spec_from_file_location(name, own)


_neighbours = _Neighbours()


def refresh(modules: Mapping[Path, Module]) -> bool:
    """Have Python forget any outdated copy of these modules. Returns whether there was one."""
    outdated = {path for path, module in modules.items() if _is_outdated(module)}
    known = [*(record.module for record in _records.values()), *modules.values()]
    while importers := {module.path for module in known if module.needs & outdated} - outdated:
        outdated |= importers
    names = {name for module in known if module.path in outdated for name in module.names}
    for path in outdated:
        _records.pop(path, None)
        sys.modules.pop(_file_modules.pop(path, ""), None)
    if any(module.names and path not in _records for path, module in modules.items()):
        importlib.invalidate_caches()
    for path, module in modules.items():
        if path not in _records:
            remove_stale_bytecode(path)
        _records.setdefault(path, _Record(module)).module = module
        for name in module.names:
            _prefer(name, path)
            if (loaded := _loaded_file(name)) and not _is_same(loaded, path) and is_own_source(loaded):
                names.add(name)
    return _forget(names)


def remember_file_module(path: Path, name: str) -> None:
    _file_modules[path] = name


def remember_files(opened: Iterable[Opened]) -> None:
    for file in opened:
        if record := _records.get(file.module):
            record.opened.append(file)
            if not file.is_written:
                record.data[file.path] = file_digest(file.path)


def files_opened_by(path: Path) -> list[Opened]:
    return _records[path].opened if path in _records else []


def remove_stale_bytecode(path: Path) -> None:
    """Remove the .pyc files, of any Python version, that are not newer than this source."""
    with contextlib.suppress(OSError, NotImplementedError):
        folder = Path(importlib.util.cache_from_source(path)).parent
        for compiled in folder.glob(f"{glob.escape(path.stem)}.*.pyc"):
            if compiled.stat().st_mtime_ns <= path.stat().st_ctime_ns:
                compiled.unlink()


def _is_outdated(module: Module) -> bool:
    if record := _records.get(module.path):
        written = {file.path for file in record.opened if file.is_written}
        return (
            record.module.source.digest != module.source.digest
            or not record.module.needs <= module.needs
            or any(file_digest(path) != record.data[path] for path in record.data.keys() - written)
        )
    if not any(_is_same(_loaded_file(name), module.path) for name in module.names):
        return False
    # The program imported it by itself. That copy is kept when it is surely current, as it may have been set
    # up by hand. One that may read files is not, since nobody saw which.
    return module.source.may_read_files or module.path.stat().st_ctime >= _process_start()


def _process_start() -> float:
    """A moment before this process could have imported anything. It is 0 where the system does not say."""
    try:
        # The count of ticks is rounded down, and Python takes longer than one tick to start.
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19]) + 1
        return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")
    except OSError, AttributeError:
        return 0


def _loaded_file(name: str) -> str | None:
    return getattr(sys.modules.get(name), "__file__", None)


def _is_same(file: str | Path | None, path: Path) -> bool:
    return file is not None and (str(file) == str(path) or os.path.realpath(file) == os.path.realpath(path))


def _prefer(name: str, path: Path) -> None:
    _neighbours.files.pop(name, None)
    usual = find(name, sys.path).file
    if usual and not _is_same(usual, path) and is_own_source(usual):
        _neighbours.files[name] = (usual, path)
        if _neighbours not in sys.meta_path:
            sys.meta_path.insert(0, _neighbours)


def _forget(names: Iterable[str]) -> bool:
    """A whole package goes at once, because it holds its modules as attributes."""
    packages = {name.partition(".")[0] for name in names if name in sys.modules}
    if not packages:
        return False
    forgotten = False
    for name in [name for name in list(sys.modules) if name.partition(".")[0] in packages]:
        file = _loaded_file(name)
        # A module that starts a run as it is imported would start it again.
        is_running = getattr(getattr(sys.modules[name], "__spec__", None), "_initializing", False)
        if (file is None or is_own_source(file)) and not is_running:
            del sys.modules[name]
            forgotten = True
    return forgotten
