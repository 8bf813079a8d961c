"""`task.command`: from what the job says to one row's arguments."""

import os
import re
import shlex
from typing import Any

from ..errors import Failure, UsageError
from .row import Row
from .templates import Template

_TAG = re.compile(r"\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh"}
_OPERATORS = {"|", "||", "&&", ">", ">>", "<", "2>", "2>&1"}
# A value between NULs, an escaped character, a quote, or the start or end of a sub-command.
_SCRIPT_TOKEN = re.compile(r"""\0([0-9a-f]*)\0|\\[^\0]|\$\(|['"()]""", re.DOTALL)


def split(command: str | tuple[str, ...], where: str) -> tuple[str, ...]:
    """Split a string before any value goes in, keeping `{{ a b }}` whole."""
    if isinstance(command, tuple):
        return command
    tags = iter(_TAG.findall(command))
    try:
        words = shlex.split(_TAG.sub("\0", command))
    except ValueError as error:
        raise UsageError(f"{where} cannot be split into arguments: {error}. Write it as a list.") from None
    if not words:
        raise UsageError(f"{where} is blank. Name a program to run.")
    for operator in sorted(_OPERATORS.intersection(words) & set(command.split())):
        raise UsageError(f"{where} has {operator!r}, but no shell runs it. Use sh -c '...' or a script.")
    return tuple(re.sub("\0", lambda _: next(tags), word) for word in words)


class CommandLine:
    def __init__(self, command: str | tuple[str, ...], where: str) -> None:
        self.words = split(command, where)
        self._script = _script_position(self.words)
        self.templates = [
            Template(word, where, _mark if index == self._script else None)
            for index, word in enumerate(self.words)
        ]

    def render(self, row: Row, steps: dict[str, Any] | None) -> tuple[list[str], dict[str, str]]:
        """The arguments, and the environment variables that they refer to."""
        arguments = [template.render(row, steps) for template in self.templates]
        variables: dict[str, str] = {}
        if self._script is not None:
            arguments[self._script] = _by_reference(arguments[self._script], variables)
        if any("\0" in text for text in (*arguments, *variables.values())):
            raise Failure(
                "BadRow", "a value holds a NUL character, which no argument can; read it from stdin"
            )
        return arguments, variables


def _script_position(words: tuple[str, ...]) -> int | None:
    """Where the script is in `sh -c SCRIPT`."""
    shell = next((index for index, word in enumerate(words) if os.path.basename(word) in _SHELLS), len(words))
    flags = (
        index for index in range(shell + 1, len(words) - 1) if re.fullmatch(r"-[a-z]*c[a-z]*", words[index])
    )
    return next((index + 1 for index in flags), None)


def _mark(value: str) -> str:
    return f"\0{value.encode().hex()}\0"


def _by_reference(script: str, variables: dict[str, str]) -> str:
    """Hand a shell script its values as variables, which a shell never parses as code."""
    opened = [""]

    def replace(token: re.Match[str]) -> str:
        text, inside = token[0], opened[-1]
        if token[1] is not None:
            value = bytes.fromhex(token[1]).decode()
            if re.fullmatch(r"[\w.+-]+", value):
                return value
            name = f"BATCHRUN_VALUE_{len(variables) + 1}"
            variables[name] = value
            return {"'": "'\"${%s}\"'", '"': "${%s}"}.get(inside, '"${%s}"') % name
        if inside == "'":
            if text.endswith("'"):
                opened.pop()
        elif text == inside:
            opened.pop()
        elif text == "$(" or (text == "(" and inside != '"'):
            opened.append(")")
        elif text in ("'", '"') and inside != '"':
            opened.append(text)
        return text

    return _SCRIPT_TOKEN.sub(replace, script)
