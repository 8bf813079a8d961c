"""What a Python file says about other files, read without running it."""

import ast
import contextlib
import functools
import hashlib
import os
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_STARTS_PROGRAM = re.compile(r"run|call|check_call|check_output|[Pp]open|system|create_subprocess_\w+")
_READS = re.compile(r"open|read|read_\w+|load|loadtxt|safe_load|from_file")
_WRITES = re.compile(r"write_text|write_bytes|to_(csv|json|parquet|pickle|excel)|save")
# The calls that paths are usually built with. A method gets its object as the first argument.
_PATH_CALLS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Path", "join", "joinpath"), Path),
    **dict.fromkeys(("str", "fspath", "as_posix"), str),
    **dict.fromkeys(("abspath", "absolute", "normpath", "realpath", "resolve"), Path),
    **dict.fromkeys(("cwd", "getcwd"), Path),
    "dirname": lambda path: Path(path).parent,
    "expanduser": lambda path: Path(path).expanduser(),
    "with_name": lambda path, name: Path(path).with_name(name),
}


@dataclass
class Source:
    """Its paths are as the code gives them, so they may be relative."""

    digest: str
    tree: ast.Module
    imports: list[str] = field(default_factory=list)
    exports: list[str] = field(default_factory=list)
    # What it puts at the start of sys.path, and at the end.
    first_folders: list[Path] = field(default_factory=list)
    last_folders: list[Path] = field(default_factory=list)
    # The Python files that it loads by path, and the files that it writes.
    loads: list[Path] = field(default_factory=list)
    writes: list[Path] = field(default_factory=list)
    commands: list[list[str]] = field(default_factory=list)
    may_read_files: bool = False

    def names_set_at(self, line: int) -> set[str]:
        """The variables that the statement on this line assigns or fills."""
        around = [
            node
            for node in ast.walk(self.tree)
            if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
        ]
        names = set()
        for node in ast.walk(around[-1]) if around else ():
            target: ast.AST | None = None
            if isinstance(getattr(node, "ctx", None), ast.Store):
                target = node
            elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
                target = node.value.func
            while isinstance(target, ast.Attribute | ast.Subscript):
                target = target.value
            if isinstance(target, ast.Name):
                names.add(target.id)
        return names


def import_names(level: int, module: str, members: Iterable[str]) -> list[str]:
    """`from a import b` gives both `a` and `a.b`. A relative import keeps its leading dots."""
    dots = "." * level
    return [dots + module, *(dots + ".".join(filter(None, [module, member])) for member in members)]


def read_source(path: Path) -> Source:
    try:
        return parse_source(path.read_bytes(), path)
    except OSError:
        return parse_source(b"", path)


def parse_quietly(text: str | bytes) -> ast.Module:
    """Code that does not parse gives an empty tree: running it is what reports the mistake."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return ast.parse(text)
        except SyntaxError, ValueError, RecursionError:
            return ast.Module([], [])


@functools.lru_cache(1024)
def parse_source(text: bytes, path: Path) -> Source:
    source = Source(hashlib.sha256(text.replace(b"\r\n", b"\n")).hexdigest(), parse_quietly(text))
    reader = _Reader(source, path)
    # Each statement is taken in the order of the file, so that a variable is known before it is used.
    waiting: list[ast.AST] = [source.tree]
    while waiting:
        node = waiting.pop()
        reader.take(node)
        waiting += reversed(list(ast.iter_child_nodes(node)))
    return source


class _Reader:
    def __init__(self, source: Source, path: Path) -> None:
        self._source = source
        self._variables: dict[str, Any] = {"__file__": str(path)}

    def take(self, node: ast.AST) -> None:
        source = self._source
        if isinstance(node, ast.Import):
            source.imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            source.imports += import_names(node.level, node.module or "", [a.name for a in node.names])
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
            self._assign(node.targets[0] if isinstance(node, ast.Assign) else node.target, node.value)
        elif isinstance(node, ast.Call):
            self._call(node)

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Name) and target.id == "__all__":
            self._source.exports += self._texts(value)
        elif isinstance(target, ast.Name):
            self._variables[target.id] = self._value(value)
        elif _is_sys_path(target.value if isinstance(target, ast.Subscript) else target):
            self._source.last_folders += map(Path, self._texts(value))

    def _call(self, call: ast.Call) -> None:
        source, name, owner = self._source, _last_name(call.func), getattr(call.func, "value", None)
        if _READS.fullmatch(name):
            source.may_read_files = True
        if _is_sys_path(owner) or name == "addsitedir":
            folders = source.first_folders if name == "insert" else source.last_folders
            folders += map(Path, self._texts(*call.args))
        elif name in ("import_module", "__import__") and (texts := self._texts(*call.args)):
            is_in_named_package = texts[0].startswith(".") and len(texts) > 1
            source.imports.append(texts[1] + texts[0] if is_in_named_package else texts[0])
        elif name in ("spec_from_file_location", "SourceFileLoader", "run_path"):
            source.loads += map(Path, self._texts(*call.args[-1:]))
        elif _STARTS_PROGRAM.fullmatch(name):
            source.commands.append(self._texts(*call.args))
        elif name == "open":
            modes = [keyword.value for keyword in call.keywords if keyword.arg == "mode"]
            texts = self._texts(owner, *call.args[:2], *modes)
            if len(texts) > 1 and set(texts[1]) & set("wax+"):
                source.writes.append(Path(texts[0]))
        elif _WRITES.fullmatch(name):
            source.writes += map(Path, self._texts(owner, *call.args[:1])[:1])

    def _texts(self, *nodes: ast.expr | None) -> list[str]:
        """The text of each of these, and of each item of a list among them, as far as it is known."""
        values = [self._value(node) for node in nodes]
        items = [item for value in values for item in (value if isinstance(value, list) else [value])]
        return [str(item) for item in items if isinstance(item, str | Path) and "\0" not in str(item)]

    def _value(self, node: ast.expr | None) -> Any:
        """The path, text, number or list that an expression gives, or None if only running it would tell."""
        with contextlib.suppress(TypeError, ValueError, LookupError, RuntimeError):
            match node:
                case ast.Constant(value):
                    return value
                case ast.Name(name):
                    return self._variables.get(name)
                case ast.List(items) | ast.Tuple(items):
                    return [self._value(item) for item in items]
                case ast.Attribute(_, "pardir"):
                    return os.pardir
                case ast.Attribute(path, "parent"):
                    return Path(self._value(path)).parent
                case ast.Subscript(ast.Attribute(path, "parents"), index):
                    return Path(self._value(path)).parents[self._value(index)]
                case ast.BinOp(left, ast.Div(), right):
                    return Path(self._value(left), self._value(right))
                case ast.BinOp(left, ast.Add(), right):
                    sides = [self._value(left), self._value(right)]
                    if any(isinstance(side, list) for side in sides):
                        return [item for side in sides if isinstance(side, list) for item in side]
                    return "".join(map(os.fspath, sides))
                case ast.JoinedStr(pieces):
                    return "".join("$_" if (text := self._value(p)) is None else str(text) for p in pieces)
                case ast.FormattedValue(value):
                    return self._value(value)
                case ast.Call(function, arguments):
                    build = _PATH_CALLS[_last_name(function)]
                    owner = self._value(getattr(function, "value", None))
                    values = [self._value(argument) for argument in arguments]
                    return build(*values) if owner is None else build(owner, *values)
        return None


def _last_name(node: ast.expr) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _is_sys_path(node: ast.expr | None) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == "path" and _last_name(node.value) == "sys"
