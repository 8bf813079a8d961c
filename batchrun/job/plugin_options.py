"""Credentials among a plug-in's options. As in `task.headers`, the job names a variable in their place."""

import os
import re
from collections.abc import Callable
from typing import Any

from ..errors import UsageError
from .request_headers import VARIABLE

# The patterns are narrow, because a change to such a variable is no change to the task.
_NAME = re.compile(
    r"((api|access|auth|secret|private)[_-]?(key|token)|\btoken|secret|password|authorization)$",
    re.IGNORECASE,
)
_WORD = re.compile(r"((Bearer|Basic|Token) )?\S+")
_PASSWORD_IN_URL = re.compile(r"://[^\s/:@]*:([^\s/@]+)@")


def credential_variables(options: Any, where: str) -> list[str]:
    """Raises UsageError for a credential that is written out. No message shows it."""
    names: list[str] = []

    def note(secret: str, place: str) -> str:
        if not (found := VARIABLE.findall(secret)):
            raise UsageError(
                f"{place} holds a credential, which would be stored with the job. "
                "Put it in an environment variable, and write ${NAME} in its place."
            )
        names.extend(found)
        return secret

    _replaced(options, where, note)
    return names


def with_credentials(options: Any, where: str) -> Any:
    def fill(secret: str, place: str) -> str:
        for name in (name for name in VARIABLE.findall(secret) if not os.environ.get(name)):
            raise UsageError(f"{name} is not set, and {place} needs it. Export it.")
        return VARIABLE.sub(lambda found: os.environ[found[1]], secret)

    return _replaced(options, where, fill)


def _replaced(value: Any, where: str, replace: Callable[[str, str], str]) -> Any:
    """A copy, in which `replace` has had each credential and its place."""
    if isinstance(value, dict):
        return {key: _replaced(entry, f"{where}.{key}", replace) for key, entry in value.items()}
    if isinstance(value, list):
        return [_replaced(entry, f"{where}.{index}", replace) for index, entry in enumerate(value)]
    # A template takes its value from the row.
    if not isinstance(value, str) or "{{" in value:
        return value
    if _NAME.search(where) and _WORD.fullmatch(value):
        return replace(value, where)
    if found := _PASSWORD_IN_URL.search(value):
        return value[: found.start(1)] + replace(found[1], where) + value[found.end(1) :]
    return value
