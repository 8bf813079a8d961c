"""Let the processes that `multiprocessing` spawns import the job's files.

A file that the job names runs under a module name that is on no path. A spawned process is asked for its
functions by that name, and a pool whose workers cannot find them waits for ever.
"""

import functools
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from typing import Any

_files: dict[str, Path] = {}


def share_with_spawned(name: str, path: Path) -> None:
    _files[name] = path
    _extend_preparation()


@functools.cache
def _extend_preparation() -> None:
    """A new process unpickles this data before anything else, and passes over the keys that it lacks."""
    import multiprocessing.spawn

    usual = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: {**usual(name), "batchrun": _Finder()}


class _Finder:
    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (_files,)

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        return importlib.util.spec_from_file_location(name, _files[name]) if name in _files else None


def _receive(files: dict[str, Path]) -> None:
    for name, path in files.items():
        share_with_spawned(name, path)
    sys.meta_path.append(_Finder())
