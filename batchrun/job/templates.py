"""Jinja templates and expressions over a row. Values go in as data and are never rendered again."""

from collections.abc import Callable, Collection
from typing import Any

import jinja2
from jinja2 import meta, nodes

from ..errors import Failure, UsageError, nearest
from ..jsontext import as_text
from .row import Row, find_column


class _Environment(jinja2.Environment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # `row.items` and `row.values` are columns before they are methods.
        return self.getitem(obj, attribute) if isinstance(obj, dict) else super().getattr(obj, attribute)


def _finalize(value: Any) -> Any:
    return as_text(value) if value is None or isinstance(value, dict | list) else value


_JINJA = _Environment(undefined=jinja2.StrictUndefined, finalize=_finalize, keep_trailing_newline=True)
_JINJA.policies["json.dumps_kwargs"] = {"ensure_ascii": False}


class _RowCode:
    """Knows which columns a piece of Jinja reads."""

    def __init__(self, source: str, where: str) -> None:
        self.where = where
        try:
            tree = _JINJA.parse(source)
            free = meta.find_undeclared_variables(tree)
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(f"{where} is not valid Jinja: {error.message} (line {error.lineno}).") from None
        lookups = tree.find_all((nodes.Name, nodes.Getitem, nodes.Getattr))
        read = {name for node in lookups if (name := _column_of(node, free))}
        guards = [node for node in tree.find_all((nodes.Filter, nodes.Test)) if node.name in _GUARDS]
        self.required = read - {_column_of(guard.node, free) for guard in guards}
        self._steps = {
            name for node in tree.find_all((nodes.Getitem, nodes.Getattr)) if (name := _key_of(node, "steps"))
        }
        self._names = {node.name for node in tree.find_all(nodes.Name)} - {"row"}

    def allow_steps(self, earlier: Collection[str]) -> None:
        """From here on `steps` is no column, but the outputs of these."""
        self.required.discard("steps")
        for name in sorted(self._steps.difference(earlier)):
            hint = nearest(name, earlier) if earlier else "No step comes before this one."
            raise UsageError(f"{self.where} uses steps.{name}, which is no earlier step. {hint}")

    def check_columns(self, columns: Collection[str], hidden: Collection[str] = ()) -> None:
        for name in sorted(self.required):
            if find_column(name, hidden):
                raise UsageError(f"{self.where} uses {name!r}, which input.ignore hides from the task.")
            if not find_column(name, columns):
                raise UsageError(f"{self.where} uses {name!r}, which is no column. {nearest(name, columns)}")

    def _variables(self, row: Row) -> dict[str, Any]:
        variables = {name: row[name] for name in self._names if name in row}
        variables["row"] = row
        return variables


_GUARDS = ("default", "d", "defined", "undefined")


def _column_of(node: nodes.Node | None, free: set[str]) -> str | None:
    if isinstance(node, nodes.Name):
        return node.name if node.name in free and node.name != "row" else None
    return _key_of(node, "row")


def _key_of(node: nodes.Node | None, holder: str) -> str | None:
    if not isinstance(node, nodes.Getitem | nodes.Getattr) or node.node != nodes.Name(holder, "load"):
        return None
    if isinstance(node, nodes.Getattr):
        return None if hasattr(dict, node.attr) else node.attr
    return str(node.arg.value) if isinstance(node.arg, nodes.Const) else None


class Template(_RowCode):
    def __init__(self, source: str, where: str, escape: Callable[[str], str] | None = None) -> None:
        super().__init__(source, where)
        jinja = _JINJA.overlay(finalize=lambda value: escape(str(_finalize(value)))) if escape else _JINJA
        self._template = jinja.from_string(source)
        # Jinja copies these for every row, which from its own ChainMap is most of the work.
        self._template.globals = dict(self._template.globals)

    def render(self, row: Row, steps: dict[str, Any] | None = None) -> str:
        variables = self._variables(row)
        if steps is not None:
            variables["steps"] = steps
        try:
            return self._template.render(variables)
        except Exception as error:
            raise Failure("BadRow", f"{self.where} cannot be filled in: {error}") from None


class Condition(_RowCode):
    """An expression such as `not text`. A field that a JSON row lacks is false."""

    def __init__(self, source: str, where: str) -> None:
        self.source = source
        super().__init__("{{ " + source + " }}", where)
        try:
            self._expression = _JINJA.overlay(undefined=jinja2.Undefined).compile_expression(source)
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(f"{where} is not a valid expression: {error.message}.") from None

    def holds(self, row: Row) -> bool:
        try:
            return bool(self._expression(self._variables(row)))
        except Exception as error:
            hint = "; cells are text, so write `amount|float > 5`" if isinstance(error, TypeError) else ""
            raise Failure("BadRow", f"{self.where} cannot be worked out: {error}{hint}") from None
