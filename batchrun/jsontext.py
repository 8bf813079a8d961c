"""JSON as batchrun stores it."""

import contextlib
import dataclasses
import datetime
import decimal
import enum
import hashlib
import json
import os
import re
import uuid
from typing import Any

import msgspec

loads = msgspec.json.Decoder().decode
encode = msgspec.json.Encoder().encode
encode_lines = msgspec.json.Encoder().encode_lines
canonical = msgspec.json.Encoder(order="sorted").encode
Raw = msgspec.Raw
DecodeError = msgspec.DecodeError

# An output as it is stored: JSON, or for a vector that came as 32-bit floats, their bytes.
type Stored = str | bytes

_SURROGATE = re.compile("[\ud800-\udfff]")
# The decoder takes no longer number, and a task may have lifted Python's own limit.
_LONGEST_NUMBER = 4300


def loads_reply(text: bytes) -> Any:
    """A reply is paid for, so half a character becomes U+FFFD, and an impossible number becomes text."""
    try:
        return loads(text)
    except ValueError:
        value = json.loads(text, parse_constant=str, parse_float=_number, parse_int=_number)
        return loads(_SURROGATE.sub("\ufffd", json.dumps(value, ensure_ascii=False)))


def _number(text: str) -> Any:
    try:
        return loads(text)
    except ValueError:
        return text


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if hasattr(value, "model_dump"):  # pydantic
        return value.model_dump(mode="json")
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | uuid.UUID | os.PathLike):
        return str(value)
    if isinstance(value, enum.Enum):
        return value.value
    if hasattr(value, "tolist"):  # numpy
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is not JSON")


# In a row, NaN means an empty cell, and becomes null.
encode_row = msgspec.json.Encoder(enc_hook=_plain).encode
# The standard encoder, because msgspec would turn NaN into null without a word.
_strict = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_plain).encode


def dumps(value: Any) -> str:
    """Raises TypeError, ValueError or RecursionError for a value that would not read back."""
    if type(value) is str:
        return encode(value).decode()
    text = _strict(value)
    if not text.isascii():
        text.encode()  # SQLite cannot hold a lone surrogate
    if len(text) > _LONGEST_NUMBER:
        loads(text)
    return text


def of_stored(output: Stored) -> str:
    if isinstance(output, str):
        return output
    # Imported only when needed, as it brings numpy with it.
    from . import float_text

    return next(float_text.as_json([output]))


def loads_cell(text: str) -> Any:
    """JSON, or a list as Python prints it, which is what pandas writes into a CSV file. Raises ValueError."""
    try:
        return loads(text)
    except ValueError:
        import ast

        with contextlib.suppress(SyntaxError, TypeError, ValueError, MemoryError, RecursionError):
            # It has to print the same again: Python would read numpy's ['a' 'b'] as ['ab'].
            if text.startswith("[") and repr(value := ast.literal_eval(text)) == text:
                return loads(dumps(value))
        raise


def as_text(value: Any) -> str:
    """A value as a cell, a key or a piece of a prompt."""
    if isinstance(value, str):
        return value
    return "" if value is None else encode(value).decode()


def digest(value: Any) -> str:
    return hashlib.sha256(canonical(value)).hexdigest()[:16]
