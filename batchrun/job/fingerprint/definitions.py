"""A function's code, in a form that does not depend on where it stands or on the Python version."""

import ast
import dis
import functools
import inspect
import linecache
import types
import warnings
from typing import Any

from .bytecode import all_code, instructions
from .python_source import parse_quietly

# Whether Python emits these depends on what else is in the file or the cell.
_INCIDENTAL = {"NOP", "PUSH_NULL", "EXTENDED_ARG"}
_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def source_of(function: types.FunctionType) -> str | None:
    """Its text without comments or layout, if that is surely what the function was compiled from."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    place = (code.co_name, code.co_firstlineno)
    nodes, compiled = _functions_in(text)
    # Two lambdas may share a line, and a file may have been edited since it was imported.
    if len(nodes.get(place, ())) != 1 or place not in compiled or steps_of(compiled[place]) != steps_of(code):
        return None
    return ast.unparse(nodes[place][0])


@functools.lru_cache(64)
def _functions_in(text: str) -> tuple[dict[Any, list[_Function]], dict[Any, types.CodeType]]:
    tree = parse_quietly(text)
    nodes: dict[Any, list[_Function]] = {}
    for node in ast.walk(tree):
        if isinstance(node, _Function):
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            nodes.setdefault((getattr(node, "name", "<lambda>"), first), []).append(node)
    try:
        with warnings.catch_warnings(action="ignore"):
            module = compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except SyntaxError, RecursionError:
        return {}, {}
    return nodes, {(code.co_name, code.co_firstlineno): code for code in all_code(module)}


def steps_of(code: types.CodeType) -> list[Any]:
    """Its instructions, without file names, line numbers or addresses."""
    numbers, kept = {}, list[dis.Instruction]()
    for step in instructions(code):
        numbers[step.offset] = len(kept)
        if step.opname not in _INCIDENTAL:
            kept.append(step)
    steps: list[Any] = [code.co_varnames, code.co_argcount, code.co_kwonlyargcount]
    steps.append(code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_COROUTINE))
    for index, step in enumerate(kept):
        following = kept[index + 1].argval if index + 1 < len(kept) else None
        if following == "__firstlineno__" or step.argval == "__firstlineno__":
            continue  # The body of a class records its line.
        if step.opcode in dis.hasjrel:
            argument: Any = numbers.get(step.argval)
        elif step.opcode in dis.hasconst:
            argument = _constant(code.co_consts[step.arg or 0])
        else:
            argument = ascii(step.argval)
        steps.append((step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument))
    # Which instructions a `try` covers is not in the instructions themselves.
    handlers = getattr(dis.Bytecode(code), "exception_entries", ())
    return [*steps, *((numbers.get(h.start), numbers.get(h.end), numbers.get(h.target)) for h in handlers)]


def _constant(value: Any) -> Any:
    if isinstance(value, types.CodeType):
        return steps_of(value)
    if isinstance(value, frozenset):
        return sorted(map(ascii, value))
    return ascii(value)
