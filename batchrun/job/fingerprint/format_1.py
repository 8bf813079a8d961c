"""How format 1 knew a function that was handed over in Python. This must never change."""

import dis
import functools
import inspect
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..code import label, signature_of, source_text


def describe_function(function: Callable[..., Any], folder: Path) -> Any:
    """A function handed over in Python: its source and the constants that it reads."""
    if isinstance(function, functools.partial):
        arguments: dict[Any, Any] = {**dict(enumerate(function.args)), **function.keywords}
        return [describe_function(function.func, folder), _constants(arguments)]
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
    read |= {name: parameter.default for name, parameter in signature_of(plain).parameters.items()}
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
