"""Jinja, set up so that a value becomes the same text wherever it goes: null is blank, and a list is JSON.

By itself Jinja calls `str`, which gives `None`, `['a']` or `<built-in method items>`.
"""

import functools
import json
import string
import types
from collections.abc import Callable, Iterator, MappingView
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.filters import FILTERS, make_attrgetter
from jinja2.runtime import LoopContext
from jinja2.visitor import NodeTransformer

from ..jsontext import as_text, loads_cell
from .chunks import chunks

_METHODS = (types.BuiltinMethodType, types.MethodType, types.MethodWrapperType)
_TEXT_FILTERS = (
    *("capitalize", "center", "e", "escape", "forceescape", "indent", "lower", "safe", "string"),
    *("striptags", "title", "trim", "truncate", "upper", "urlize", "wordcount", "wordwrap"),
)


def to_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int | float | jinja2.Undefined):
        return str(value)
    if value is None or isinstance(value, dict | list | tuple):
        return as_text(value)
    # Filters such as `map` give an iterator. So is `loop`, but reading it would end the loop.
    if isinstance(value, Iterator | MappingView | range) and not isinstance(value, LoopContext):
        return as_text(list(value))  # type: ignore[arg-type]
    raise TypeError(f"it gives a {type(value).__name__}, which is not text, a number, a list or an object")


def _blank_if_null(value: Any) -> Any:
    return "" if value is None else value


def _number_or_text(value: Any) -> Any:
    """A number stays one, for a format such as `%.2f`."""
    return value if isinstance(value, int | float) else to_text(value)


def _percent(left: Any, right: Any) -> Any:
    if not isinstance(left, str):
        return left % right
    if isinstance(right, dict) and "%(" in left:
        return left % type(right)({name: _number_or_text(value) for name, value in right.items()})
    return left % tuple(map(_number_or_text, right if isinstance(right, tuple) else [right]))


class _Formatter(string.Formatter):
    def convert_field(self, value: Any, conversion: str | None) -> Any:
        return super().convert_field(_number_or_text(value), conversion)


def _method(value: Any, name: str) -> Any:
    """What `value.name(...)` calls."""
    if isinstance(value, str) and name == "format":
        return functools.partial(_Formatter().format, value)
    if hasattr(value := _blank_if_null(value), name):
        return getattr(value, name)
    return jinja2.StrictUndefined(obj=value, name=name)


@jinja2.pass_environment
def _join(environment: jinja2.Environment, value: Any, d: Any = "", attribute: Any = None) -> str:
    """The parameters have Jinja's own names, as a template may use them."""
    entries = map(make_attrgetter(environment, attribute), _blank_if_null(value))
    return to_text(d).join(map(to_text, entries))


def _taking_text(original: Callable[..., Any], count: int = 1) -> Callable[..., Any]:
    """The filter, with its first `count` arguments made text."""
    # Jinja hands some filters its environment before their value.
    first = 1 if hasattr(original, "jinja_pass_arg") else 0
    end = first + count

    @functools.wraps(original)
    def adapted(*arguments: Any, **options: Any) -> Any:
        if count == 1 and isinstance(arguments[first], str):
            return original(*arguments, **options)
        return original(*arguments[:first], *map(to_text, arguments[first:end]), *arguments[end:], **options)

    return adapted


def filtered(node: nodes.Node, name: str, *arguments: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, list(arguments), [], None, None, lineno=node.lineno)


class _Operators(NodeTransformer):
    """Jinja compiles these straight to Python, so they are turned into filters of ours."""

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        node.nodes = [filtered(self.visit(part), "string") for part in node.nodes]
        return node

    def visit_Mod(self, node: nodes.Mod) -> nodes.Node:
        return filtered(self.visit(node.left), "_percent", self.visit(node.right))

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        if isinstance(node.arg, nodes.Slice):
            node.node = filtered(node.node, "_blank_if_null")
        return self.generic_visit(node)

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        if isinstance(node.node, nodes.Getattr):
            node.node = filtered(node.node.node, "_method", nodes.Const(node.node.attr))
        return self.generic_visit(node)


class Compiler(CodeGenerator):
    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        super().visit_Template(_Operators().visit(node).set_environment(self.environment), frame)


class _Environment(jinja2.Environment):
    """A method is found only where it is called, so `cart.items` is a field, or else undefined."""

    code_generator_class = Compiler

    def getattr(self, obj: Any, attribute: str) -> Any:
        if isinstance(obj, dict):
            return self.getitem(obj, attribute)
        value = super().getattr(obj, attribute)
        return self.undefined(obj=obj, name=attribute) if isinstance(value, _METHODS) else value

    def getitem(self, obj: Any, argument: Any) -> Any:
        value = super().getitem(obj, argument)
        return self.undefined(obj=obj, name=argument) if isinstance(value, _METHODS) else value


class _NoNumber(float):
    """A blank among numbers. As in SQL it is neither less nor more than any, and it `is none`."""

    def __bool__(self) -> bool:
        return False


NO_NUMBER = _NoNumber("nan")

JINJA = _Environment(
    undefined=jinja2.StrictUndefined, finalize=to_text, keep_trailing_newline=True, auto_reload=False
)
JINJA.policies["json.dumps_kwargs"] = {"ensure_ascii": False}
JINJA.tests["none"] = lambda value: value is None or value is NO_NUMBER
JINJA.filters |= {name: _taking_text(FILTERS[name]) for name in _TEXT_FILTERS}
JINJA.filters |= {
    "replace": _taking_text(jinja2.filters.do_replace, 3),
    "format": lambda value, *by_place, **by_name: _percent(to_text(value), by_name or by_place),
    "join": _join,
    "chunks": _taking_text(chunks),
    "from_json": lambda value: loads_cell(value.strip() or "null") if isinstance(value, str) else value,
    "pprint": lambda value: json.dumps(value, indent=2, ensure_ascii=False),
    "urlencode": lambda value: jinja2.filters.do_urlencode(_blank_if_null(value)),
    # It changes nothing. The guard on arguments and attachments looks for its name.
    "trusted": lambda value: value,
    "_blank_if_null": _blank_if_null,
    "_method": _method,
    "_percent": _percent,
}
