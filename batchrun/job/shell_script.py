"""The script in `sh -c SCRIPT`, with a row's values marked in it."""

import functools
import os
import re
from collections.abc import Iterator

from .template_marks import MARKED

_SHELLS = {"sh", "bash", "dash", "zsh", "ksh"}
# A marked value, an escaped character, the start of a sub-command, a run of plain text, or any character.
_TOKEN = re.compile(r"\0[0-9a-f]*\0|\\[^\0]|\$\(|[\w/.=-]+|.", re.DOTALL)
_PLAIN = re.compile(r"[\w.+-]+")
_QUOTES = ("'", '"')
_REFERENCES = {"'": "'\"${%s}\"'", '"': "${%s}"}


def script_position(words: tuple[str, ...]) -> int | None:
    shell = next((index for index, word in enumerate(words) if os.path.basename(word) in _SHELLS), len(words))
    flags = (
        index for index in range(shell + 1, len(words) - 1) if re.fullmatch(r"-[a-z]*c[a-z]*", words[index])
    )
    return next((index + 1 for index in flags), None)


def _tokens(script: str) -> Iterator[tuple[str, str]]:
    """Each with the quote that it stands in, if any."""
    opened = [""]
    for text in _TOKEN.findall(script):
        inside = opened[-1]
        yield text, inside if inside in _QUOTES else ""
        if inside == "'":
            if text.endswith("'"):
                opened.pop()
        elif text == inside:
            opened.pop()
        elif text == "$(" or (text == "(" and inside != '"'):
            opened.append(")")
        elif text in _QUOTES and inside != '"':
            opened.append(text)


@functools.lru_cache(64)
def _quotes_around_values(texts: tuple[str, ...]) -> list[str]:
    """`texts` are the pieces of the script between its values, which most rows have in common."""
    return [quote for text, quote in _tokens("\0\0".join(texts)) if text == "\0\0"]


def by_reference(script: str) -> tuple[str, dict[str, str], list[str]]:
    """Hand a script its values as variables, which a shell never parses as code.

    Returns the script, those variables, and all of its values.
    """
    pieces = MARKED.split(script)
    texts, values = tuple(pieces[::2]), [bytes.fromhex(digits).decode() for digits in pieces[1::2]]
    script, variables = texts[0], dict[str, str]()
    for value, quote, after in zip(values, _quotes_around_values(texts), texts[1:], strict=False):
        if _PLAIN.fullmatch(value):
            script += value + after
        else:
            name = f"BATCHRUN_VALUE_{len(variables) + 1}"
            variables[name] = value
            script += _REFERENCES.get(quote, '"${%s}"') % name + after
    return script, variables, values


def commands_in(script: str) -> list[list[str]]:
    """The words of each command, without their quotes."""
    commands = [[""]]
    for text, quote in _tokens(script):
        if (text in ("$(", "`") and quote != "'") or (text in ";|&()\n" and not quote):
            commands.append([""])
        elif text in " \t" and not quote:
            commands[-1].append("")
        elif text not in _QUOTES or (quote and text != quote):
            commands[-1][-1] += text
    return commands
