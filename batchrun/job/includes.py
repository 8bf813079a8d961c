"""The files that a template includes. They are read once, so an edit during a run changes nothing."""

from pathlib import Path

import jinja2
from jinja2 import nodes

from ..errors import UsageError
from .jinja import JINJA

FILE_TAGS = (nodes.Include, nodes.Import, nodes.FromImport, nodes.Extends)


def invalid_jinja(error: jinja2.TemplateSyntaxError, where: str) -> UsageError:
    return UsageError(f"{where} is not valid Jinja: {error.message} (line {error.lineno}).")


def included_files(source: str, folder: Path, where: str) -> dict[str, str]:
    """The text of each, at any depth, under the name that the template gives it."""
    files: dict[str, str] = {}
    unread = [(source, where)] if "{%" in source else []
    while unread:
        text, place = unread.pop()
        try:
            links = list(JINJA.parse(text).find_all(FILE_TAGS))
        except jinja2.TemplateSyntaxError as error:
            raise invalid_jinja(error, place) from None
        for link in links:
            name = _file_name(link.template, place)  # type: ignore[attr-defined]
            path = folder / Path(name).expanduser()
            if name in files or (getattr(link, "ignore_missing", False) and not path.exists()):
                continue
            files[name] = _read(path, place)
            unread.append((files[name], f"{where} ({name})"))
    return files


def _file_name(node: nodes.Expr, where: str) -> str:
    if isinstance(node, nodes.Const) and isinstance(node.value, str):
        return node.value
    raise UsageError(
        f"{where} works out a file's name on line {node.lineno}, so a change to that file would go unseen. "
        "Name each file in quotes, and choose between them with {% if %}."
    )


def _read(path: Path, where: str) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise UsageError(
            f"{where}: {path} cannot be read: {error.strerror}. Paths start from the job file's folder."
        ) from None
    except ValueError:
        raise UsageError(f"{where}: {path} is not UTF-8 text. Save it as UTF-8.") from None
