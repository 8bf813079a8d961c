"""Keep a row's values from becoming a command's options, and from leaving the folder that the job names.

The template is filled in a second time, with each value marked off from the job's own text.
"""

import posixpath
import re
from collections.abc import Iterable
from pathlib import Path

from jinja2 import nodes
from jinja2.compiler import Frame

from ..errors import Failure
from .jinja import JINJA, Compiler, filtered
from .template_marks import MARKED, TRACING_FILTERS, Tracer, unmark
from .templates import Template

# No program has an option that is a space, so "- a point" is text.
_NO_OPTION = re.compile(r"-\s.*|-[\d.,]*\d([eE][+-]?\d+)?", re.DOTALL)
_EXTENSION = re.compile(r"[\w-]*\.\w")


def _marking(node: nodes.Expr) -> nodes.Expr:
    """Text in quotes is the job's own, as in `{{ '-v' if loud }}` and `{{ 'scans/' ~ name }}`."""
    match node:
        case nodes.TemplateData() | nodes.Const():
            return node
        case nodes.Filter(name="trusted"):
            return filtered(node, "_plain")
        case nodes.CondExpr():
            node.expr1, node.expr2 = _marking(node.expr1), node.expr2 and _marking(node.expr2)
            return node
        case nodes.Or():
            return nodes.CondExpr(node.left, _marking(node.left), _marking(node.right), lineno=node.lineno)
        # Tracing leaves a number unmarked, so without these two `{{ n ~ '_' }}` could give an option.
        case nodes.Concat():
            return nodes.Concat(list(map(_marking, node.nodes)), lineno=node.lineno)
        case nodes.Add() if any(isinstance(const.value, str) for const in node.find_all(nodes.Const)):
            return nodes.Concat([_marking(node.left), _marking(node.right)], lineno=node.lineno)
    return filtered(node, "_mark")


class _MarkingCompiler(Compiler):
    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        for output in list(node.find_all(nodes.Output)):
            output.nodes = list(map(_marking, output.nodes))
        super().visit_Template(Tracer().visit(node), frame)


_MARKING = JINJA.overlay()
_MARKING.code_generator_class = _MarkingCompiler
_MARKING.filters = TRACING_FILTERS


def marking_template(source: str, where: str, folder: Path) -> Template:
    return Template(source, where, folder, _MARKING)


def may_offend(text: str) -> bool:
    """A quick look at a value or a filled-in word, which spares most rows the checks below."""
    if text.lstrip()[:1] in ("", "-", "/", "."):
        return True
    return ".." in text or "=/" in text or " /" in text


def check_options(marked_words: Iterable[str], where: str) -> None:
    """The words are those of one command."""
    for word in marked_words:
        if word == "--":
            return
        if (
            word.startswith("\0")
            and (text := unmark(word)).startswith("-")
            and not _NO_OPTION.fullmatch(text)
        ):
            raise Failure(
                "BadRow",
                f"{where}: the value {text!r} would be read as an option. Put `--` before it in the command, "
                "or allow it with {{ NAME|trusted }}",
            )


def check_folder(marked_word: str, where: str) -> None:
    """A value with a folder before it or an extension after it is a file's name, and must stay there."""
    for value in MARKED.finditer(marked_word):
        # The word may be a sentence, or an option with its path.
        before = unmark(re.split(r"\s|^[\w-]+=", marked_word[: value.start()])[-1])
        after = unmark(marked_word[value.end() :])
        folder, slash, start = before.rpartition("/")
        path = (start + unmark(value[0]) + after.partition("/")[0]).strip()
        climbs = posixpath.normpath(path.lstrip("/")).partition("/")[0] == ".."
        if slash:
            leaves = climbs
        elif _EXTENSION.match(after):
            leaves = climbs or path.startswith("/")
        else:
            # The value names its own folder, but a blank one would make that the root.
            leaves = not before and not value[1] and after.startswith("/")
        if leaves:
            place = f"{folder}/" if slash else "the job's folder"
            raise Failure(
                "BadRow",
                f"{where}: the value {unmark(value[0])!r} leads out of {place}. Fix the row, "
                "or allow it with {{ NAME|trusted }}",
            )
