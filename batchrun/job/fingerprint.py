"""What shapes a task's answers, and nothing else."""

import dis
import functools
import hashlib
import inspect
import os
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..jsontext import digest
from . import command_line
from .code import label, source_text
from .reached import Reach
from .scripts import named_scripts
from .settings import Code, TaskSettings


def named_parts(task: TaskSettings, folder: Path) -> dict[str, str]:
    """A digest for each part that the task names itself, under the name that a person knows it by.

    A checkpoint of format 1 knows its tasks by these alone, so their names and digests must never change.
    """
    return {name: digest(value) for name, value in _parts(task, folder, "task") if value is not None}


def reached_parts(task: TaskSettings, folder: Path) -> dict[str, str]:
    """A digest for each piece of the user's own code, and each value, that the named parts lead to."""
    found: dict[tuple[str, str], list[str | None]] = {}
    for where, name, value in Reach(task, folder).parts(task, "task"):
        found.setdefault((where, name), []).append(value)
    taken = named_parts(task, folder) if found else {}
    parts = {}
    for (where, name), digests in found.items():
        if None in digests:
            # No earlier run has this digest, so the user is asked before any result is reused.
            parts[f"{where} ({name}, which cannot be compared)"] = os.urandom(8).hex()
        elif f"{where} ({name})" in taken:
            parts[f"{where} (another {name})"] = digest(digests)
        else:
            parts[f"{where} ({name})"] = digest(digests)
    return parts


def _parts(task: TaskSettings, folder: Path, where: str) -> Iterator[tuple[str, Any]]:
    yield from (
        (f"{where}.{key}", getattr(task, key)) for key in ("prompt", "system", "model", "params", "output")
    )
    yield f"{where}.attachments", task.attachments or None
    yield f"{where}.steps", [step.name for step in task.steps] or None
    yield (
        f"{where}.tools",
        [[tool.name, tool.description, tool.mcp and tool.mcp.only] for tool in task.tools] or None,
    )
    for key in ("python", "check"):
        code: Code | None = getattr(task, key)
        if isinstance(code, str):
            yield f"{where}.{key}", label(code)
            yield f"{where}.{key} ({Path(code.rpartition(':')[0]).name})", source_text(code, folder)
        elif code:
            yield f"{where}.{key}", _describe(code, folder)
    if task.command:
        yield from _program(command_line.split(task.command, f"{where}.command"), folder, f"{where}.command")
    if task.reflect:
        yield from _parts(task.reflect, folder, f"{where}.reflect")
    for part in (*task.steps, *task.tools):
        yield from _parts(part.task, folder, part.where)
    for tool in task.tools:
        yield from _program(tool.mcp.command, folder, f"{tool.where}.mcp") if tool.mcp else ()


def _program(words: tuple[str, ...], folder: Path, where: str) -> Iterator[tuple[str, Any]]:
    yield where, words
    for word in named_scripts(words, folder):
        yield f"{where} ({Path(word).name})", hashlib.sha256((folder / word).read_bytes()).hexdigest()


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
