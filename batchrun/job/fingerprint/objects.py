"""Digest a function that was handed over in Python, with the helpers and values that it leads to."""

import contextlib
import functools
import hashlib
import importlib.util
import inspect
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .bytecode import names_imported
from .contents import SIMPLE, Contents, contents_of, counts
from .credentials import keys_in_environment, without_keys
from .definitions import source_of
from .imports import Imports
from .own_state import OwnState
from .ownership import is_own_function
from .python_source import parse_source
from .reloading import refresh
from .scripts import scripts_started

# A digest, or None for a value that cannot be compared.
Digest = str | None


def object_parts(function: Callable[..., Any], folder: Path, state: OwnState) -> Iterator[tuple[str, Digest]]:
    """A digest under the name of each variable. Several may have one name."""
    walk = _Walk(function, folder, state)
    yield from walk.bound_parts(function)
    yield from walk.global_parts()
    # A module that is imported inside a function may not have been loaded yet, so its file stands for it.
    refresh(walk.imports.modules)
    yield from sorted((module.label, module.source.digest) for module in walk.imports.modules.values())
    scripts = scripts_started(walk.commands, folder)
    yield from sorted((path.name, digest) for path, digest in scripts.items())


@dataclass
class _Visit:
    """An object whose digest waits for those of its parts."""

    value: Any
    contents: Contents
    parts: Iterator[Any]
    digests: list[Digest] = field(default_factory=list)


class _Walk:
    def __init__(self, function: Any, folder: Path, state: OwnState) -> None:
        self.imports = Imports(Path.cwd())
        self.commands: list[list[str]] = []
        self._state, self._keys = state, keys_in_environment()
        self._home = _variables_around(function)
        file = self._home.get("__file__")
        self._folder = ascii(str(Path(file).absolute().parent if file else folder))[1:-1]
        # Each digest is kept with its object, so that the id is not given to another.
        self._digests: dict[int, tuple[Digest, Any]] = {}
        self._globals: dict[tuple[int, str], dict[str, Any]] = {}
        self._waiting: list[tuple[dict[str, Any], str]] = []

    def bound_parts(self, function: Any) -> Iterator[tuple[str, Digest]]:
        """Its code and each value that is bound to it, through partials, methods and decorators."""
        layers = [function]
        for layer in layers:
            contents = self._open(layer)
            if contents is None:
                yield type(layer).__name__, None
                continue
            layers += [inner for inner in contents.wrapped if not any(inner is seen for seen in layers)]
            own = Contents(contents.text, contents.items, is_ordered=contents.is_ordered)
            yield "code" if callable(layer) or contents.members else type(layer).__name__, self._digest(own)
            yield from ((name, self._digest(value)) for name, value in contents.members.items())

    def global_parts(self) -> list[tuple[str, Digest]]:
        parts = []
        while self._waiting:
            variables, name = self._waiting.pop()
            if name in variables and counts(variables, name, variables[name], self._state):
                module = None if variables is self._home else variables.get("__name__")
                parts.append((f"{module}.{name}" if module else name, self._digest(variables[name])))
        return parts

    def _open(self, value: Any) -> Contents | None:
        try:
            contents = contents_of(value, self._state)
        except Exception:
            return None
        for variables, name in contents.reads:
            # These say where the code is, and not what it does.
            if (id(variables), name) not in self._globals and name not in ("__file__", "__name__"):
                self._globals[id(variables), name] = variables
                self._waiting.append((variables, name))
        if type(value) is types.FunctionType and is_own_function(value):
            self._add_files(value)
        return contents

    def _add_files(self, function: types.FunctionType) -> None:
        # Only the source shows the scripts that it runs, and the folders that it adds to sys.path.
        if text := source_of(function):
            file = Path(function.__globals__.get("__file__") or "-").absolute()
            source = parse_source(text.encode(errors="replace"), file)
            self.imports.add_code(source)
            self.commands += source.commands
        for name in names_imported(function.__code__):
            with contextlib.suppress(ImportError):
                self.imports.add_name(
                    importlib.util.resolve_name(name, function.__globals__.get("__package__"))
                )

    def _digest(self, root: Any) -> Digest:
        """Each object is read once. A list of visits takes the place of recursion, as data may be deep."""
        top = _Visit(None, Contents(""), iter([root]))
        visits, depths = [top], dict[int, int]()
        while True:
            visit = visits[-1]
            for value in visit.parts:
                if type(value) in SIMPLE:
                    visit.digests.append(_text(value))
                elif (key := id(value)) in self._digests:
                    visit.digests.append(self._digests[key][0])
                elif key in depths:
                    visit.digests.append(f"<{len(visits) - depths[key]} levels up>")
                elif contents := self._open(value):
                    depths[key] = len(visits)
                    visits.append(_Visit(value, contents, iter(self._parts(contents))))
                    break
                else:
                    visit.digests.append(None)
            else:
                digest = self._finish(visits.pop())
                if visit is top:
                    return digest
                self._digests[id(visit.value)] = (digest, visit.value)
                visits[-1].digests.append(digest)

    def _parts(self, contents: Contents) -> list[Any]:
        # In a cycle, a digest depends on where the walk came in, so even a set needs a fixed order.
        items = contents.items if contents.is_ordered else sorted(contents.items, key=self._outline)
        return [*items, *contents.members.values(), *contents.wrapped]

    def _outline(self, value: Any) -> str:
        if type(value) in SIMPLE:
            return _text(value)
        contents = self._open(value) or Contents("")
        parts = [*contents.items, *contents.members.values()]
        return ascii([contents.text, sorted(_text(part) for part in parts if type(part) in SIMPLE)])

    def _finish(self, visit: _Visit) -> Digest:
        digests = [digest for digest in visit.digests if digest is not None]
        if len(digests) < len(visit.digests):
            return None
        if not visit.contents.is_ordered:
            digests.sort()
        text = f"{visit.contents.text!a} {list(visit.contents.members)!a} {','.join(digests)}"
        for key in self._keys:
            text = text.replace(key, "")
        # A path within the project stays the same when the project is moved.
        if self._folder != "/":
            text = text.replace(f"'{self._folder}/", "'<project>/").replace(
                f"'{self._folder}'", "'<project>'"
            )
        return hashlib.sha256(without_keys(text).encode()).hexdigest()


def _text(value: Any) -> str:
    # Python refuses to write a very large number in decimal.
    return hex(value) if type(value) is int else ascii(value)


def _variables_around(function: Any) -> dict[str, Any]:
    """The global variables of the code that a call of this would run."""
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    if not inspect.isroutine(function):
        function = type(function).__call__
    return getattr(function, "__globals__", {})
