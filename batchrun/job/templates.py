"""Jinja templates and expressions over a row. Values go in as data and are never rendered again."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context

from ..errors import Failure, UsageError, nearest
from .includes import FILE_TAGS, included_files, invalid_jinja
from .jinja import JINJA
from .reads import Read, names_set_in, reads_in, sources_with_alternative, sources_with_default
from .row import Row, find_column
from .step_outputs import element_of


class RowCode:
    """Knows which columns a piece of Jinja reads."""

    def __init__(self, source: str, where: str, files: Mapping[str, str]) -> None:
        self.where = where
        self.reads: list[Read] = []
        self.with_alternative: set[str | None] = set()
        self.with_default: set[str | None] = set()
        self._names: set[str] = set()
        place = where
        try:
            trees = {where: JINJA.parse(source)}
            trees |= {f"{where} ({name})": JINJA.parse(text) for name, text in files.items()}
            for place, tree in trees.items():
                # A file sees the names of those that include or extend it, or that it extends.
                sharers = (
                    other
                    for other in trees.values()
                    if other is not tree and (tree.find(nodes.Extends) or any(other.find_all(FILE_TAGS)))
                )
                is_alone = place == where and not tree.find(nodes.Extends)
                shared = set() if is_alone else {name for other in sharers for name in names_set_in(other)}
                self.reads += reads_in(tree, shared if place == where else {*shared, "loop"})
                self.with_alternative |= sources_with_alternative(tree)
                self.with_default |= sources_with_default(tree)
                self._names |= {node.name for node in tree.find_all(nodes.Name)} - {"row"}
        except jinja2.TemplateSyntaxError as error:
            raise invalid_jinja(error, place) from None
        self.columns = {read.column for read in self.reads if read.column}
        self._required = self.columns - {read.column for read in self.reads if read.is_optional}

    def allow_steps(self, earlier: Collection[str], *, has_item: bool = False) -> None:
        """From here on `steps` is no column, but the outputs of these. Nor is `item`, under `for_each`."""
        self._required.discard("steps")
        if has_item and not any(read.name == "row" and read.column == "item" for read in self.reads):
            self._required.discard("item")
        used = {str(read.keys[0]) for read in self.reads if read.name == "steps" and read.keys}
        for name in sorted(used.difference(earlier)):
            hint = nearest(name, earlier) if earlier else "No step comes before this one."
            raise UsageError(f"{self.where} uses steps.{name}, which is no earlier step. {hint}")

    def check_columns(self, columns: Collection[str], hidden: Collection[str] = ()) -> None:
        for name in sorted(self._required):
            if find_column(name, hidden):
                raise UsageError(f"{self.where} uses {name!r}, which input.ignore hides from the task.")
            if not find_column(name, columns):
                raise UsageError(f"{self.where} uses {name!r}, which is no column. {nearest(name, columns)}")

    def _variables(self, row: Row) -> dict[str, Any]:
        variables = {name: row[name] for name in self._names if name in row}
        variables["row"] = row
        return variables


class Template(RowCode):
    def __init__(self, source: str, where: str, folder: Path, jinja: jinja2.Environment = JINJA) -> None:
        files = included_files(source, folder, where)
        super().__init__(source, where, files)
        self.sources = [source, *files.values()]
        if files:
            jinja = jinja.overlay(loader=jinja2.DictLoader(files))
        self._template = jinja.from_string(source)
        # These are copied for every row, which from Jinja's own ChainMap is most of the work.
        self._globals = dict(self._template.globals)

    def render(self, row: Row, steps: dict[str, Any] | None = None) -> str:
        variables = self._variables(row)
        if steps is not None:
            variables["steps"] = steps
            if element := element_of(steps):
                variables["item"] = element.value
        try:
            # This is what Jinja's `render` does, without its further copies of the variables.
            context = Context(
                self._template.environment, self._globals | variables, None, self._template.blocks
            )
            return "".join(self._template.root_render_func(context))
        except Exception as error:
            raise Failure("BadRow", f"{self.where} cannot be filled in: {error}") from None

    def finds_content(self, row: Row, steps: dict[str, Any] | None) -> bool:
        """Whether any value that it reads is more than blank or null."""
        for name, keys, _ in self.reads:
            if name == "steps" and steps is not None:
                value: Any = steps
            elif name == "item" and (element := element_of(steps)):
                value = element.value
            else:
                value = row if name == "row" else row.get(name)
            for key in keys:
                value = None if isinstance(found := JINJA.getitem(value, key), jinja2.Undefined) else found
            if _has_content(value):
                return True
        return False


def _has_content(value: Any) -> bool:
    if isinstance(value, str):
        return bool(value) and not value.isspace()
    if isinstance(value, dict | list):
        return any(map(_has_content, value.values() if isinstance(value, dict) else value))
    return value is not None


class Condition(RowCode):
    """An expression such as `not text`. A field that a JSON row lacks is false."""

    def __init__(self, source: str, where: str) -> None:
        self.source = source
        super().__init__("{{ " + source + " }}", where, {})
        try:
            self._expression = JINJA.overlay(undefined=jinja2.Undefined).compile_expression(source)
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(f"{where} is not a valid expression: {error.message}.") from None

    def holds(self, row: Row) -> bool:
        return bool(self.value(row))

    def value(self, row: Row) -> Any:
        try:
            return self._expression(self._variables(row))
        except Exception as error:
            hint = "; cells are text, so write `amount|float > 5`" if isinstance(error, TypeError) else ""
            raise Failure("BadRow", f"{self.where} cannot be worked out: {error}{hint}") from None
