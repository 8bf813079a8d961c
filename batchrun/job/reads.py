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
