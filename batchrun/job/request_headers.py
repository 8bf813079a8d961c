"""`headers`, as written. Their variables are read only when a run starts."""

import os
import re
from typing import Annotated, Any

from ..errors import UsageError
from . import values as v

VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}")
CREDENTIAL = re.compile(r"authorization|(api|subscription)[-_]?key|(auth|token|secret|password|cookie)$")
_SET_BY_CLIENT = ("content-length", "content-type", "transfer-encoding")


def _headers(value: Any, where: str) -> dict[str, str]:
    """No message shows a value, since it may be a key."""
    if not isinstance(value, dict):
        raise UsageError(f'{where} must be a mapping, as in {{X-Team: "${{TEAM}}"}}.')
    return {name: _header(name, text, where) for name, text in v.mapping(value, where).items()}


def _header(name: str, value: Any, where: str) -> str:
    if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        raise UsageError(f"{where} has a name that no header can have. Use letters, digits and '-'.")
    where = f"{where}.{name}"
    if name.lower() in _SET_BY_CLIENT:
        raise UsageError(f"{where} is set by batchrun. Remove it.")
    if isinstance(value, int | float):
        value = str(value).lower()
    if not (isinstance(value, str) and value.isascii() and value.isprintable()):
        raise UsageError(f"{where} must be one line of ASCII text, in quotes.")
    if "${" in VARIABLE.sub("", value):
        raise UsageError(f"{where} has a '${{' that names no variable. Write it as ${{NAME}}.")
    if CREDENTIAL.search(name.lower()) and not VARIABLE.search(value):
        raise UsageError(
            f"{where} holds a credential, which would be stored with the job. "
            "Put it in an environment variable, and write ${NAME} in its place."
        )
    return value


Headers = Annotated[dict[str, str], _headers]


def read_variable(variable: str, needed_by: str) -> str:
    value = os.environ.get(variable, "").strip()
    if not value:
        raise UsageError(f"{variable} is not set, and {needed_by} needs it. Export it under that name.")
    if not (value.isascii() and value.isprintable()):
        raise UsageError(f"{variable} holds characters that no API key or header has. Copy it again.")
    return value


def filled_in(written: str, needed_by: str) -> str:
    return VARIABLE.sub(lambda found: read_variable(found[1], needed_by), written)
