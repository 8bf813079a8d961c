"""Tell a row's values from the job's own text, in whatever a template builds out of the two.

Text in quotes is traced. Each filter, method or operator that takes traced text runs a second time, on
marked values, which shows where in its result those values are.
"""

import functools
import operator
import re
from collections.abc import Callable
from types import GeneratorType
from typing import Any

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from .jinja import JINJA, filtered, to_text

# No argument or path can hold a NUL, and hexadecimal digits mean nothing to a shell.
MARKED = re.compile(r"\0([0-9a-f]*)\0", re.IGNORECASE)


def mark(value: Any) -> str:
    return f"\0{to_text(value).encode().hex()}\0"


def unmark(text: str) -> str:
    return MARKED.sub(lambda found: bytes.fromhex(found[1]).decode(), text)


class _Traced(str):
    """Text that the job wrote some or all of."""

    # The same text, with the rest marked.
    marked: str


def _traced(text: str, marked: str) -> _Traced:
    traced = _Traced(text)
    traced.marked = marked
    return traced


def _own(value: Any) -> Any:
    return _traced(value, unmark(value)) if isinstance(value, str) else value


def _holds_traced(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_traced, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _Traced)


def _with_marks(value: Any) -> Any:
    """A number stays one, for a format such as `%03d`."""
    match value:
        case _Traced():
            return value.marked
        case str() | None:
            # What a macro gives has been marked once already.
            return mark(unmark(to_text(value)))
        case dict():
            return {key: _with_marks(entry) for key, entry in value.items()}
        case list():
            return list(map(_with_marks, value))
        case tuple():
            return tuple(map(_with_marks, value))
    return value


def _aligned(text: str, marked: str) -> str:
    """`text`, with all of it marked that `marked` does not show to be the job's own."""
    pieces = marked.split("\0")
    own = pieces[::2]
    if pieces[1::2] and _spells(marked, text):
        return marked
    # A filter such as `lower` or `truncate` changed the values, so the job's text is looked for instead.
    if not text.startswith(own[0]):
        return mark(text)
    found, rest = own[0], text.removeprefix(own[0])
    end = own.pop() if len(own) > 1 and len(pieces) % 2 and rest.endswith(own[-1]) else ""
    rest = rest.removesuffix(end)
    for piece in own[1:]:
        if piece and piece in rest:
            value, _, rest = rest.partition(piece)
            found += mark(value) + piece
    return found + (mark(rest) if rest or pieces[1:] else "") + end


def _spells(marked: str, text: str) -> bool:
    try:
        return unmark(marked) == text
    except ValueError:  # A filter changed a mark's digits.
        return False


def _tracing(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def traced(*given: Any, **options: Any) -> Any:
        # What `map` gives can be read only once.
        arguments = [list(entry) if isinstance(entry, GeneratorType) else entry for entry in given]
        text = function(*arguments, **options)
        if not isinstance(text, str) or isinstance(text, _Traced) or not _holds_traced([arguments, options]):
            return text
        try:
            marked = function(*_with_marks(arguments), **_with_marks(options))
            return _traced(text, _aligned(unmark(text), marked))
        except Exception:  # It needs the real values, so all that it gives counts as one.
            return text

    return traced


def _method(value: Any, name: str) -> Any:
    find = JINJA.filters["_method"]
    if not isinstance(value, str):
        return find(value, name)
    return functools.partial(
        _tracing(lambda text, /, *rest, **named: find(text, name)(*rest, **named)), value
    )


def _plain(value: Any) -> str:
    """The job's own text, whose quotes must not be taken for a shell's."""
    return re.sub(r"[^\w/.=\0-]", "_", to_text(value))


class Tracer(NodeTransformer):
    """Jinja compiles these straight to Python, so they are turned into filters that can be traced."""

    def visit_Const(self, node: nodes.Const) -> nodes.Node:
        return filtered(node, "_own") if isinstance(node.value, str) else node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return filtered(nodes.List(list(map(self.visit, node.nodes)), lineno=node.lineno), "join")

    def visit_Add(self, node: nodes.Add) -> nodes.Node:
        return filtered(self.visit(node.left), "_add", self.visit(node.right))

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        if not isinstance(cut := node.arg, nodes.Slice):
            return self.generic_visit(node)
        bounds = (self.visit(bound or nodes.Const(None)) for bound in (cut.start, cut.stop, cut.step))
        return filtered(filtered(self.visit(node.node), "_blank_if_null"), "_slice", *bounds)


def _slice(value: Any, *bounds: Any) -> Any:
    return _tracing(operator.itemgetter(slice(*bounds)))(value)


TRACING_FILTERS: dict[str, Any] = {name: _tracing(function) for name, function in JINJA.filters.items()} | {
    "trusted": _own,
    "_add": _tracing(operator.add),
    "_mark": lambda value: _plain(_with_marks(to_text(value))),
    "_method": _method,
    "_own": _own,
    "_plain": _plain,
    "_slice": _slice,
}
