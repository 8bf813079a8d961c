"""Find the user's own modules that some code imports, without running any of them."""

import contextlib
import importlib.machinery
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from .ownership import is_own_source
from .python_source import Source, read_source

_SUFFIXES = (*importlib.machinery.EXTENSION_SUFFIXES, ".py")


@dataclass
class Module:
    path: Path
    source: Source
    # A file that is run by its path has no name to be imported by.
    names: set[str] = field(default_factory=set)
    needs: set[Path] = field(default_factory=set)

    @property
    def label(self) -> str:
        """Its path from the folder that it is imported from."""
        depth = min(self.names, default="").count(".") + 1
        if self.names and self.path.stem == "__init__":
            depth += 1
        return "/".join(self.path.parts[-depth:])


class Place(NamedTuple):
    """Where a module is. Only a package has folders, and a namespace package has no file."""

    file: Path | None
    folders: list[Path]


def find(name: str, folders: Iterable[str | Path]) -> Place:
    """Look for a dotted name in these folders, as Python would."""
    first, _, rest = name.partition(".")
    place = Place(None, [])
    for folder in folders:
        stem = os.path.join(folder, first)
        is_folder = os.path.isdir(stem)
        if is_folder and os.path.isfile(f"{stem}/__init__.py"):
            place = Place(_full(f"{stem}/__init__.py"), [_full(stem)])
            break
        if file := next((stem + suffix for suffix in _SUFFIXES if os.path.isfile(stem + suffix)), None):
            place = Place(_full(file), [])
            break
        if is_folder:
            place.folders.append(_full(stem))
    return find(rest, place.folders) if rest else place


def _full(path: str | Path) -> Path:
    return Path(os.path.abspath(path))


class Imports:
    """The modules in `modules` grow with each file, name or piece of code that is added."""

    def __init__(self, cwd: Path, *, first: Sequence[Path] = (), last: Sequence[Path] = ()) -> None:
        """`first` comes before installed packages and `last` after them, but before other own folders."""
        self.modules: dict[Path, Module] = {}
        self._cwd, self._first, self._last = cwd, list(first), list(last)
        self._places: dict[str, Place] = {}
        self._waiting: list[Module] = []

    def add_file(self, path: Path) -> None:
        self._module(path)
        self._follow()

    def add_name(self, name: str) -> None:
        self._import(name, None)
        self._follow()

    def add_code(self, source: Source) -> None:
        """Add what this code imports, but not the code itself."""
        self._waiting.append(Module(self._cwd / "-", source))
        self._follow()

    def _follow(self) -> None:
        while self._waiting:
            module = self._waiting.pop()
            if self._add_folders(module.source):
                # What was looked for earlier may be in one of the new folders.
                self._places.clear()
                self._waiting += self.modules.values()
            for name in module.source.imports:
                module.needs.update(self._import(name, module))
            for path in (_full(self._cwd / path) for path in module.source.loads):
                if os.path.isfile(path) and is_own_source(path):
                    module.needs.add(self._module(path).path)

    def _add_folders(self, source: Source) -> bool:
        count = len(self._first) + len(self._last)
        for folder in (_full(self._cwd / folder) for folder in source.first_folders):
            if folder not in self._first:
                self._first.insert(0, folder)
        for folder in (_full(self._cwd / folder) for folder in source.last_folders):
            if folder not in self._last:
                self._last.append(folder)
        return len(self._first) + len(self._last) > count

    def _module(self, path: Path) -> Module:
        if path not in self.modules:
            self.modules[path] = Module(path, read_source(path))
            self._waiting.append(self.modules[path])
        return self.modules[path]

    def _import(self, name: str, importer: Module | None) -> list[Path]:
        found = []
        for full_name, place in self._steps(name.removesuffix("*"), importer):
            if place.file and is_own_source(place.file):
                module = self._module(place.file)
                module.names.update(filter(None, [full_name]))
                found.append(module.path)
        if name.endswith("*") and found:
            for export in self.modules[found[-1]].source.exports:
                found += self._import(name.removesuffix("*") + export.strip("*"), importer)
        return found

    def _steps(self, name: str, importer: Module | None) -> Iterator[tuple[str, Place]]:
        """Each package on the way to a module, and then the module."""
        level = len(name) - len(name.lstrip("."))
        parts = [part for part in name.split(".") if part]
        if level and importer and level <= len(importer.path.parents):
            folder = importer.path.parents[level - 1]
            full_name = ".".join(importer.label.split("/")[:-level])
            start = folder / "__init__.py"
            place = Place(start if os.path.isfile(start) else None, [folder])
        elif parts and not level:
            full_name = parts.pop(0)
            if full_name not in self._places:
                self._places[full_name] = self._top_level(full_name)
            place = self._places[full_name]
        else:
            return
        yield full_name, place
        for part in parts:
            full_name, place = full_name and f"{full_name}.{part}", find(part, place.folders)
            yield full_name, place

    def _top_level(self, name: str) -> Place:
        nowhere = Place(None, [])
        if name in sys.stdlib_module_names or name == "__main__":
            shadow = find(name, self._first)
            return shadow if shadow.file and name != "__main__" else nowhere
        usual = find(name, [*self._first, *sys.path, *self._last])
        if usual.file and not is_own_source(usual.file):
            return nowhere
        place = find(name, [*self._first, *self._last, *sys.path])
        if not place.file:
            # An editable install may be found by an import hook, with no entry in sys.path.
            for finder in sys.meta_path:
                with contextlib.suppress(Exception):
                    if (spec := finder.find_spec(name, None)) and spec.has_location and spec.origin:
                        return Place(_full(spec.origin), [*map(_full, spec.submodule_search_locations or ())])
        return place
