"""`approve`: the expression that says whether an action needs a person's word.

Jinja forgives much: it reads "1,200" as the number 0, and finds "5" unequal to 5. Here that would let an
action through, so text is compared by what it says, and whatever is unclear is an error.
"""

import math
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jinja2

from ..errors import UsageError, nearest
from .jinja import JINJA
from .row import Row
from .step_outputs import element_of
from .templates import RowCode

_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}


def _number(value: Any) -> float:
    try:
        number = float(value)
    except TypeError, ValueError:
        number = math.nan
    if math.isnan(number):
        raise ValueError(f"{value!r:.80} is no number")
    return number


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[[str, Any], bool]:
    def method(text: str, other: Any) -> bool:
        if isinstance(other, bool) and text.strip().lower() in _TRUTHS:
            return compare(bool(text), other)
        if isinstance(other, int | float):
            return compare(_number(text), other)
        is_order = compare not in (operator.eq, operator.ne)
        if is_order and isinstance(other, str) and (_is_number(text) or _is_number(other)):
            return compare(_number(text), _number(other))
        return compare(str(text), str(other) if isinstance(other, str) else other)

    return method


def _is_number(text: str) -> bool:
    try:
        _number(text)
    except ValueError:
        return False
    return True


class _Text(str):
    """It may stand for a number, or for true or false, as a CSV cell does."""

    __slots__ = ()
    __hash__ = str.__hash__
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __bool__(self) -> bool:
        word = self.strip().lower()
        return _number(word) != 0 if _is_number(word) else _TRUTHS.get(word, bool(word))


def _comparable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return Row({name: _comparable(entry) for name, entry in value.items()})
    if isinstance(value, list):
        return list(map(_comparable, value))
    if isinstance(value, float) and math.isnan(value):
        return _Text(value)
    return _Text(value) if isinstance(value, str) else value


def _strict(convert: Callable[[float], float]) -> Callable[..., Any]:
    """A filter that has a default only where the expression gives one."""

    def strict(value: Any, default: Any = None) -> Any:
        return convert(_number(value)) if default is None or _is_number(value) else default

    return strict


_JINJA = JINJA.overlay()
_JINJA.filters = JINJA.filters | {"float": _strict(float), "int": _strict(int)}


class ApproveIf(RowCode):
    def __init__(self, source: str, where: str) -> None:
        if "{{" in source:
            raise UsageError(f'{where} is an expression, and needs no braces. Write it as "amount > 100".')
        super().__init__("{{ " + source + " }}", where, {})
        try:
            self._expression = _JINJA.compile_expression(source, undefined_to_none=False)
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(f"{where} is not a valid expression: {error.message}.") from None
        # A default must not hide a misspelt name.
        self._required = set(self.columns)

    def allow_arguments(self, arguments: Collection[str], of: str) -> None:
        """From here on a plain name is no column, but one of these. Columns are read as `row.NAME`."""
        names = {read.name for read in self.reads}
        for name in sorted(names.difference(arguments, ("row", "steps", "tool"))):
            raise UsageError(
                f"{self.where} uses {name!r}, which is no argument of {of}. "
                f"{nearest(name, [*arguments, 'tool'])} A column is row.NAME."
            )
        self._required -= names - {"steps"} - {read.column for read in self.reads if read.name == "row"}

    def holds(self, row: Row, steps: dict[str, Any] | None, arguments: dict[str, Any] | None) -> bool:
        """`arguments` are a tool's. Raises whatever the expression does."""
        row = _comparable(row)
        variables = self._variables(row) if arguments is None else {"row": row}
        if steps is not None:
            variables["steps"] = _comparable(steps)
        if element := element_of(steps):
            variables["item"] = _comparable(element.value)
        verdict = self._expression(variables | _comparable(arguments or {}))
        if verdict is None:
            raise ValueError("it gives null, which is neither true nor false")
        return bool(verdict)
