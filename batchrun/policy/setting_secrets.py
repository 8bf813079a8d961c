"""Take the secrets out of a job's addresses, commands and headers, before the job is stored."""

import os
import re
from typing import Any

from ..job.locations import is_url, without_url_secrets
from ..job.stored import NOT_STORED, map_sensitive
from .secrets import SHAPES, is_secret

# Joins a command's words, so that a pattern can see an option with its value. To a pattern it is a space.
_BETWEEN_WORDS = "\x1f"
_REFERENCE = re.compile(r"\$\{?\w+\}?|\$\(|\{[{%]")
_RANDOM = r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{16}"
_REST = r"[^\s'\"]"
# As in SHAPES, the one group is the text before the secret.
_IN_ANY_SETTING = [
    *SHAPES,
    *map(
        re.compile,
        (
            rf"(?i)((?<!\w)--?[\w-]*(?:token|secret|password|api[-_]?key)[\s=]['\"]?)(?!-){_REST}{{4,}}",
            rf"(\s(?:-u|--user)[\s=]['\"]?)(?!\d+:\d)[\w.@-]*:{_REST}+",
            rf"(?i)((?:authorization|cookie|\w-(?:key|token|secret|auth)): ?(?:\w+ )?+){_REST}{{4,}}",
            rf"(://[^\s/]+/)(?={_REST}*?{_RANDOM}){_REST}+",
            rf"(://(?:hooks\.[^\s/]+|{_REST}*?/(?:web)?hooks?)/){_REST}+",
        ),
    ),
]
# Whoever has a hook's address can post to it, however plain the address looks.
_IN_NOTIFY = [
    re.compile(rf"(\w://|\s[\w.-]+\.[a-z]{{2,}}/){_REST}+"),
    re.compile(rf"([\s='\"])(?=[\w:-]*?{_RANDOM})[\w:-]+"),
]


def without_secrets(source: dict[str, Any]) -> dict[str, Any]:
    """`source` has the fields of a JobSource."""
    if source.get("file") and os.path.isfile(source["file"]):
        source = source | {"written": map_sensitive(source["written"], _without_command)}
    parts = ("written", "overrides")
    return source | {part: _with_plain_urls(map_sensitive(source[part], _setting)) for part in parts}


def _without_command(value: Any, where: str) -> Any:
    """No pattern knows every program's way to take a password, and the job file can give a command again.

    Those of `notify` stay, since they have to tell of a job file that is gone.
    """
    is_command = where.rpartition(".")[2] in ("command", "api_key_command", "mcp")
    return NOT_STORED if is_command and not where.startswith("notify") else value


def _with_plain_urls(node: Any, where: str = "") -> Any:
    if isinstance(node, dict):
        return {key: _with_plain_urls(node[key], f"{where}.{key}".lstrip(".")) for key in node}
    is_location = where in ("input.path", "results.to") and isinstance(node, str)
    return without_url_secrets(node) if is_location and is_url(node) else node


def address_without_secrets(url: str) -> str:
    return _hide(url, SHAPES)


def message_without_secrets(text: str) -> str:
    """For an error, which may quote any line of the job file."""
    return _hide(text, [_IN_NOTIFY[0], *_IN_ANY_SETTING]).replace(NOT_STORED, "[redacted]")


def _setting(value: Any, where: str) -> Any:
    patterns = _IN_NOTIFY + _IN_ANY_SETTING if where.startswith("notify") else _IN_ANY_SETTING
    if not isinstance(value, str):
        joined = _BETWEEN_WORDS.join(map(str, value))
        hidden = _hide(joined, patterns)
        return value if hidden == joined else hidden.split(_BETWEEN_WORDS)
    if "headers." in where:
        line = f"{where}: {value}"
        return value if _hide(line, patterns) == line else NOT_STORED
    return _hide(value, patterns)


def _hide(text: str, patterns: list[re.Pattern[str]]) -> str:
    for name, value in os.environ.items():
        if is_secret(name, value):
            text = text.replace(value, NOT_STORED)
    for pattern in patterns:
        text = pattern.sub(_replacement, text)
    return text


def _replacement(found: re.Match[str]) -> str:
    """A variable or a template only says where the secret is, unless a long word stands beside it."""
    secret = found[0].removeprefix(found[1])
    if _REFERENCE.search(secret) and not re.search(r"[^\W_]{12}", _REFERENCE.sub(" ", secret)):
        return found[0]
    return found[1] + NOT_STORED
