"""Prompts that are valid Jinja, but would be sent as they stand where something else was meant."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from ..errors import UsageError
from .jinja import JINJA
from .row import find_column
from .templates import Template

_FILE_NAME = re.compile(r"\S+\.(txt|md|markdown|prompt|j2|jinja2?|tmpl|tpl|ya?ml)", re.IGNORECASE)
# As Python's formats, shells and other template languages write them. One group of each holds the name.
_PLACEHOLDER = re.compile(
    r"""\$?\{\s*(?:row\.|row\[['"]?)?([^{}\n]+?)(?:['"]?\])?(?:![rsa])?(?::[<>^.,\d]\S*?)?\s*\}"""
    r"|%\(([^()\n]+)\)[sdfr]"
    r"|\$([^\W\d]\w*)"
)


def refuse_file_name(text: str, key: str, folder: Path) -> None:
    """`key` is `prompt` or `system`."""
    name = text.strip().removeprefix("@").removeprefix("file:").strip()
    if "{" not in name and (_FILE_NAME.fullmatch(name) or os.path.isfile(folder / name)):
        raise UsageError(
            f"{key} is {text!r}, so the model would get that name and not the file. "
            f"Write `{key}: {{file: {name}}}`, or --{key} '{{file: {name}}}'."
        )


def refuse_placeholders(templates: Sequence[Template], columns: Collection[str]) -> None:
    """Refuse `{text}`, unless these templates do read that column and so may be quoting its name."""
    read = {column for template in templates for column in template.columns}
    for template in templates:
        for found in (found for text in _plain_text(template) for found in _PLACEHOLDER.finditer(text)):
            name = next(filter(None, found.groups()))
            if (column := find_column(name, columns)) and not find_column(column, read):
                meant = column if column.isidentifier() else f"row[{column!r}]"
            elif re.fullmatch(r"steps\.\w+", name) and "steps" not in read:
                meant = name
            else:
                continue
            raise UsageError(
                f"{template.where} has {found[0]}, which would be the same text for every row. Write "
                f"{{{{ {meant} }}}} for the value, or {{% raw %}}{found[0]}{{% endraw %}} to keep the text."
            )


def _plain_text(template: Template) -> Iterator[str]:
    for source in template.sources:
        before = ""
        for _, kind, text in JINJA.lex(source):
            if kind == "data" and before != "raw_begin":
                yield text
            before = kind
