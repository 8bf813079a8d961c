"""Leave credentials out of a fingerprint, since a rotated key changes no answer.

The patterns are narrow, because a setting that is taken for a key could change unnoticed.
"""

import os
import re
from pathlib import Path

_NAME = r"(?:(?:api|access|auth|secret|private)[_-]?(?:key|token)|client[_-]?secret|authorization)"
_FIELD = re.compile(rf"{_NAME}$", re.IGNORECASE)
# These words are also ordinary keys of a lookup table, so they count only in the name of a variable.
_VARIABLE = re.compile(rf"(?:{_NAME}|(?:^|_)(?:token|secret|password))$", re.IGNORECASE)
_VALUE = r"(?:(?:Bearer|Basic|Token) )?[\w.~+/=-]+"
_ASSIGNMENT = re.compile(rf"""({_NAME}["']?[ \t]*[:=][ \t]*["']?){_VALUE}""", re.IGNORECASE)
_SHAPE = re.compile(r"sk-[\w-]{16,}|Bearer [\w.~+/=-]{16,}|://[^\s/:@]{0,99}:[^\s/@]{1,200}@")
_FILE = re.compile(rf"\.env.*|.*\.(?:pem|key)|(?:.*{_NAME}|\.?(?:key|token|secrets?|credentials))(?:\.\w+)?")


def is_credential(name: object, value: object, *, is_variable: bool) -> bool:
    if not isinstance(name, str) or not isinstance(value, str):
        return False
    return bool((_VARIABLE if is_variable else _FIELD).search(name) and re.fullmatch(_VALUE, value))


def is_credential_file(path: Path) -> bool:
    return bool(_FILE.fullmatch(path.name.lower()))


def keys_in_environment() -> list[str]:
    """A short value is left alone, since it may also be a word in some other text."""
    return [
        value
        for name, value in os.environ.items()
        if len(value) >= 8 and is_credential(name, value, is_variable=True)
    ]


def without_keys(text: str) -> str:
    """Drop what has the shape of a key, or of a password in a URL."""
    return _SHAPE.sub("", text)


def without_key_settings(text: str) -> str:
    """Also drop the value from settings such as `api_key: abc`, in the text of a file."""
    return without_keys(_ASSIGNMENT.sub(r"\1", text))
