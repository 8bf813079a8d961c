"""Finding the JSON in what a model or a command has written."""

import re
from collections.abc import Iterator

from ..errors import Failure

# A fence that closes at the end of a line cannot be inside a JSON string.
_FENCED = re.compile(
    r"```(?:[A-Za-z][\w-]*(?=[\s{\[]))?(.*?)```(?=[ \t\r]*$|[^\"\n]*$)", re.DOTALL | re.MULTILINE
)
# One that is never closed runs to the end, or each quote in it would start the search again.
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?', re.DOTALL)
_TOKEN = re.compile(rf"{_STRING.pattern}|[\[\]{{}}]", re.DOTALL)
# A list counts only where it is set apart or holds text or objects, since "[1]" may be a footnote.
_START = re.compile(r"""\{(?=\s*["'}]|\s*\w+\s*:)|\[(?=\s*["{\[])|(?:^|[:`])[ \t]*\[""", re.MULTILINE)
# LaTeX commands that JSON would read as a line break or a tab, followed by something that is no word.
_COMMANDS = (
    r"n(?:abla|eq|otin|ewline|leq|geq|onumber|oindent)|r(?:ho|ight(?:arrow|leftharpoons)?|angle|ceil|floor|vert)"
    r"|t(?:imes|heta|ilde|frac|riangle|herefore|ext(?:bf|it|rm|tt|sf|style|(?=\{)))"
)
# The second group is a backslash that cannot have been meant as an escape.
_BACKSLASH = re.compile(
    rf"(\\\\|\\u[0-9a-fA-F]{{4}})|(\\)(?=[bf][a-z]|(?:{_COMMANDS})(?![A-Za-z])|[ac-eg-mo-qsu-zA-Z()\[\]{{}}])"
)
_MAY_BE_TEXT = re.compile(r"\\[nrt][a-z]")
_SHORT_COMMAND = r"\\(?:nu|ne|neg|nmid|rm|to|top|tau|tan|tanh|text)(?![A-Za-z.])"
# A short command where one would stand or between dollar signs, or a Windows path.
_LIKELY_TEXT = re.compile(
    rf'(?<=[ $({{=^_"]){_SHORT_COMMAND}|\$[^$]{{0,200}}{_SHORT_COMMAND}[^$]{{0,200}}\$'
    r"|\b[CD]:\\(?:[rt][a-z]+|n[a-z][\w\\]*\.\w|n[a-z]+\\[trbf][a-z])"
)


def fenced(text: str) -> list[str]:
    return [block.strip() for block in _FENCED.findall(text)]


def embedded(text: str) -> Iterator[str]:
    """Each outermost object or list in prose. What lies inside a broken one is no answer of its own."""
    end = 0
    while opening := _START.search(text, end):
        start, end, depth = opening.end() - 1, len(text), 0
        for token in _TOKEN.finditer(text, start):
            if token[0] in ("{", "["):
                depth += 1
            elif token[0] in ("}", "]"):
                depth -= 1
            if not depth:
                end = token.end()
                break
        yield text[start:end]


def with_backslashes_kept(text: str) -> str:
    """Models write "\\frac" with one backslash, which JSON reads as a form feed and "rac".

    Raises Failure where a backslash could be meant either way.
    """
    return _STRING.sub(_mended, text) if "\\" in text else text


def _mended(string: re.Match[str]) -> str:
    mended = _BACKSLASH.sub(lambda found: found[1] or "\\\\", string[0])
    doubtful = _LIKELY_TEXT if mended == string[0] else _MAY_BE_TEXT
    if doubt := doubtful.search(mended.replace("\\\\", "/")):
        raise Failure(
            "Invalid",
            f"the output has a single backslash at {doubt[0]}, which JSON reads as a line break or a tab. "
            "Write a backslash as \\\\, a line break as \\u000a and a tab as \\u0009",
        )
    return mended
