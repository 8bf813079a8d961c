"""What a `check` means by the value that it returns."""

import dis
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

from ..job.code import signature_of


def truth_of(value: Any) -> bool | None:
    """It is worked out where the check ran, since a value such as a regex match cannot be sent on."""
    return None if value is None else bool(value)


def none_means_pass(function: Callable[..., Any]) -> bool:
    """Whether its None means that it has no objection, and is not an answer like `re.fullmatch`'s.

    That holds for a function that returns nothing, or nothing but False.
    """
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return none_means_pass(function.func)
    if not inspect.isroutine(function):
        function = inspect.unwrap(type(function).__call__)
    if not (code := getattr(function, "__code__", None)):
        return False
    if signature_of(function).return_annotation in (None, "None"):
        return True
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        if step.opname != "RETURN_VALUE":
            continue
        is_constant = before.opname in ("LOAD_CONST", "LOAD_COMMON_CONSTANT") and not step.is_jump_target
        if not (is_constant and (before.argval is None or before.argval is False)):
            return False
    return True
