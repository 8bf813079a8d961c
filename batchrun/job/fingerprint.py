"""What shapes a task's answers, and nothing else."""

import dis
import functools
import hashlib
import inspect
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..jsontext import digest
from . import command_line
from .code import label, source_text
from .settings import Code, TaskSettings

# Only scripts count: a command also names logs and databases, which change as it runs.
_SCRIPTS = {
    ".awk",
    ".bash",
    ".jq",
    ".js",
    ".lua",
    ".mjs",
    ".php",
    ".pl",
    ".py",
    ".r",
    ".rb",
    ".sh",
    ".sql",
    ".ts",
}


def fingerprint_parts(task: TaskSettings, folder: Path) -> dict[str, str]:
    """A digest for each part, under the name that a person knows it by."""
    parts: dict[str, Any] = {
        key: getattr(task, key) for key in ("prompt", "system", "model", "params", "output")
    }
    for key in ("python", "check"):
        code: Code | None = getattr(task, key)
        if isinstance(code, str):
            parts[key] = label(code)
            parts[f"{key} ({Path(code.rpartition(':')[0]).name})"] = source_text(code, folder)
        elif code:
            parts[key] = _describe(code, folder)
    if task.command:
        words = parts["command"] = command_line.split(task.command, "task.command")
        for index, word in enumerate(words):
            is_script = Path(word).suffix.lower() in _SCRIPTS or (index == 0 and word.startswith("."))
            if is_script and len(word) < 255 and (folder / word).is_file():
                parts[f"command ({Path(word).name})"] = hashlib.sha256(
                    (folder / word).read_bytes()
                ).hexdigest()
    return {f"task.{key}": digest(value) for key, value in parts.items() if value is not None}


def _describe(function: Callable[..., Any], folder: Path) -> Any:
    """A function handed over in Python: its source and the constants that it reads."""
    if isinstance(function, functools.partial):
        arguments: dict[Any, Any] = {**dict(enumerate(function.args)), **function.keywords}
        return [_describe(function.func, folder), _constants(arguments)]
    plain = inspect.unwrap(function)
    if not inspect.isfunction(plain):
        owner = getattr(plain, "__self__", plain)
        return [label(function), source_text(type(owner), folder)]
    steps = _instructions(plain.__code__)
    assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    read: dict[str, Any] = {
        step.argval: plain.__globals__.get(step.argval) for step in steps if step.opname == "LOAD_GLOBAL"
    }
    read |= inspect.getclosurevars(plain).nonlocals
    read |= {name: parameter.default for name, parameter in inspect.signature(plain).parameters.items()}
    source = source_text(plain, folder) or [
        [s.opname, s.argrepr if _is_constant(s.argval) else ""] for s in steps
    ]
    return [source, _constants({name: value for name, value in read.items() if name not in assigned})]


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    inner = [step for const in code.co_consts if inspect.iscode(const) for step in _instructions(const)]
    return [*dis.get_instructions(code), *inner]


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, tuple) else isinstance(value, str | int | float)


def _constants(values: dict[Any, Any]) -> dict[str, str]:
    return {str(name): ascii(value) for name, value in values.items() if _is_constant(value)}
