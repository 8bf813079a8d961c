"""Which values a template reads, worked out without running it."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from jinja2 import meta, nodes

from .jinja import JINJA

_GUARDS = ("default", "d", "defined", "undefined")


class Read(NamedTuple):
    """`cart.lines[0]` has the name `cart` and the keys `lines` and 0."""

    name: str
    keys: tuple[Any, ...] = ()
    # The template says what to do if it is missing.
    is_optional: bool = False

    @property
    def column(self) -> str | None:
        """None for the whole row."""
        if self.name != "row":
            return self.name
        return str(self.keys[0]) if self.keys else None

    @property
    def source(self) -> str | None:
        """The column, or the step."""
        return f"steps.{self.keys[0]}" if self.name == "steps" and self.keys else self.column

    @property
    def label(self) -> str:
        return ".".join(map(str, (self.name, *self.keys))).removeprefix("row.")


def names_set_in(tree: nodes.Template) -> set[str]:
    """Those that a file which it includes, or which includes it, may read."""
    names = {node.name for node in tree.find_all(nodes.Name) if node.ctx != "load"}
    names |= {node.name for node in tree.find_all(nodes.Macro)}
    names |= {node.target for node in tree.find_all(nodes.Import)}
    for node in tree.find_all(nodes.FromImport):
        names |= {name if isinstance(name, str) else name[1] for name in node.names}
    return names


def reads_in(tree: nodes.Template, set_elsewhere: Collection[str]) -> list[Read]:
    # A column may be called `range` or `namespace`, as one of Jinja's own functions is.
    free = meta.find_undeclared_variables(tree) | (JINJA.globals.keys() - names_set_in(tree))
    return [read for read in _reads(tree) if read.name in free and read.name not in set_elsewhere]


def sources_with_alternative(tree: nodes.Template) -> set[str | None]:
    """The columns and steps for which the template has words of its own, to use if they are blank."""
    tested: list[nodes.Node] = []
    for node in tree.find_all((nodes.Filter, nodes.Or, nodes.CondExpr, nodes.If, nodes.For)):
        match node:
            case nodes.Filter(node=nodes.Node() as value) if _is_default(node) and _fills_blanks(node):
                tested.append(value)
            case nodes.Or() if _has_words(node.right):
                tested.append(node.left)
            case nodes.CondExpr() if _has_words(node.expr1 if _asks_if_blank(node.test) else node.expr2):
                tested.append(node.test)
            case nodes.If() if _has_words(*(node.body if _asks_if_blank(node.test) else node.else_)):
                tested += [branch.test for branch in (node, *node.elif_)]
            case nodes.For() if _has_words(*node.else_):
                tested.append(node.iter)
    return {read.source for node in tested for read in _reads(node)}


def sources_with_default(tree: nodes.Template) -> set[str | None]:
    """The columns for which the template has words of its own, to use if the row lacks them."""
    values = [node.node for node in tree.find_all(nodes.Filter) if node.node and _is_default(node)]
    return {read.source for value in values for read in _reads(value)}


def _is_default(node: nodes.Filter) -> bool:
    named = [option.value for option in node.kwargs if option.key == "default_value"]
    return node.name in ("default", "d") and _has_words(*node.args[:1], *named)


def _fills_blanks(default: nodes.Filter) -> bool:
    """Without its second argument, Jinja's filter leaves an empty or null value as it is."""
    flags = [*default.args[1:], *(option.value for option in default.kwargs if option.key == "boolean")]
    return any(isinstance(flag, nodes.Const) and flag.value for flag in flags)


def _asks_if_blank(test: nodes.Node) -> bool:
    match test:
        case nodes.Not():
            return not _asks_if_blank(test.node)
        case nodes.Compare(ops=[nodes.Operand(op="eq", expr=nodes.Const(value="" | None))]):
            return True
    return isinstance(test, nodes.Test) and test.name in ("none", "undefined")


def _has_words(*parts: nodes.Node | None) -> bool:
    """Whether these give text of the template's own. A key or a filter's argument is none."""
    for part in parts:
        match part:
            case nodes.TemplateData(data=text) | nodes.Const(value=text):
                found = text is not None and bool(str(text).strip())
            case nodes.Output() | nodes.Concat() | nodes.Or():
                found = _has_words(*part.iter_child_nodes())
            case nodes.Filter(name="default" | "d"):
                found = _has_words(*part.args[:1])
            case nodes.If():
                found = _has_words(*part.else_)
            case nodes.CondExpr():
                found = _has_words(part.expr2)
            case _:
                found = isinstance(part, nodes.Include)
        if found:
            return True
    return False


def _reads(node: nodes.Node) -> Iterator[Read]:
    if read := _plain_read(node):
        yield read
        return
    children = list(node.iter_child_nodes())
    match node:
        case nodes.Filter() | nodes.Test() if node.name in _GUARDS and (read := _plain_read(node.node)):
            # A default for `cart.note` does not stand in for a missing `cart`.
            yield read._replace(is_optional=read.label == read.column)
            children = children[1:]
        case nodes.Call(
            node=nodes.Getattr(attr="get", node=nodes.Name(name="row")), args=[nodes.Const(), *_]
        ):
            yield Read("row", (node.args[0].as_const(),), is_optional=True)
            children = children[1:]
        case nodes.Call(node=nodes.Getattr() as method):
            children[0] = method.node
        case nodes.Call(node=nodes.Name() as function) if function.name in JINJA.globals:
            children = children[1:]
    for child in children:
        yield from _reads(child)


def _plain_read(node: nodes.Node | None) -> Read | None:
    """A name, with any keys that are written out after it."""
    match node:
        case nodes.Name(ctx="load"):
            return Read(node.name)
        case nodes.Getattr(attr=key) | nodes.Getitem(arg=nodes.Const(value=key)):
            holder = _plain_read(node.node)
            return holder and Read(holder.name, (*holder.keys, key))
    return None
