"""`task.command`: from what the job says to one row's arguments."""

import re
import shlex
from pathlib import Path
from typing import Any

from .. import jsontext
from ..errors import Failure, UsageError
from . import values as v
from .jinja import JINJA
from .row import Row
from .shell_script import by_reference, commands_in, script_position
from .template_marks import mark
from .templates import Template
from .value_guard import check_folder, check_options, marking_template, may_offend

JINJA_TAG = re.compile(r"\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)
_OPERATORS = {"|", "||", "&&", ">", ">>", "<", "2>", "2>&1"}
_SCRIPT_JINJA = JINJA.overlay(finalize=mark)


def as_written(value: Any, where: str) -> Any:
    if not isinstance(value, list | tuple) or not value:
        return v.check(v.Text, value, where)
    for index, argument in enumerate(value):
        if not isinstance(argument, str | int | float):
            raise v.bad(f"{where}.{index}", argument, 'text: write "{{ name }}" in quotes')
    return tuple(jsontext.as_text(argument) for argument in value)


def split(command: str | tuple[str, ...], where: str) -> tuple[str, ...]:
    """Split a string before any value goes in, keeping `{{ a b }}` whole."""
    if isinstance(command, tuple):
        return command
    tags = iter(JINJA_TAG.findall(command))
    try:
        words = shlex.split(JINJA_TAG.sub("\0", command))
    except ValueError as error:
        raise UsageError(f"{where} cannot be split into arguments: {error}. Write it as a list.") from None
    if not words:
        raise UsageError(f"{where} is blank. Name a program to run.")
    for operator in sorted(_OPERATORS.intersection(words) & set(command.split())):
        raise UsageError(f"{where} has {operator!r}, but no shell runs it. Use sh -c '...' or a script.")
    return tuple(re.sub("\0", lambda _: next(tags), word) for word in words)


class CommandLine:
    def __init__(self, command: str | tuple[str, ...], where: str, folder: Path) -> None:
        self.words, self._where = split(command, where), where
        self._script = script_position(self.words)
        # Each word that Jinja would change, by position: its template, and the same with values marked.
        self._varying = {
            index: (
                Template(word, where, folder, _SCRIPT_JINJA if index == self._script else JINJA),
                marking_template(word, where, folder),
            )
            for index, word in enumerate(self.words)
            if re.search(r"\{[{%#]|\r", word)
        }
        self.templates = [template for template, _ in self._varying.values()]

    def render(self, row: Row, steps: dict[str, Any] | None) -> tuple[list[str], dict[str, str]]:
        """The arguments, and the environment variables that they refer to."""
        arguments = list(self.words)
        variables: dict[str, str] = {}
        needs_guard = False
        for index, (template, _) in self._varying.items():
            arguments[index] = template.render(row, steps)
            texts = [arguments[index]]
            if index == self._script:
                arguments[index], variables, texts = by_reference(arguments[index])
            if "\0" in arguments[index] or "\0" in "".join(texts):
                raise Failure(
                    "BadRow", "a value holds a NUL character, which no argument can; read it from stdin"
                )
            needs_guard = needs_guard or any(map(may_offend, texts))
        if needs_guard:
            self._guard(row, steps)
        return arguments, variables

    def _guard(self, row: Row, steps: dict[str, Any] | None) -> None:
        marked = list(self.words)
        for index, (_, marking) in self._varying.items():
            marked[index] = marking.render(row, steps)
        commands = [marked]
        if self._script is not None:
            commands += commands_in(marked.pop(self._script))
        for words in commands:
            check_options(words, self._where)
            for word in words:
                check_folder(word, self._where)
