"""A vector as a server writes it, which is base64 of 32-bit floats or a list of numbers, and as an output."""

from typing import Any

import msgspec
import numpy as np

from ... import jsontext
from ...errors import Failure


def output_for(written: Any) -> jsontext.Stored:
    """Raises Failure for anything but finite numbers that are not all zero."""
    output: jsontext.Stored
    try:
        if isinstance(written, str | bytes):
            output = msgspec.convert(written, bytes)
            numbers = np.frombuffer(output, "<f4")
        else:
            listed = msgspec.convert(written, list[float])
            output, numbers = jsontext.as_text(listed), np.array(listed)
    except ValueError:
        raise Failure("Invalid", f"the vector is not a list of numbers: {str(written)[:80]}") from None
    if np.count_nonzero(np.isfinite(numbers)) < len(numbers):
        raise Failure("Invalid", "the vector holds NaN or infinity")
    if not np.count_nonzero(numbers):
        raise Failure("Empty", "the vector is empty, or all zeros")
    return output


def size_of(output: jsontext.Stored) -> int:
    """How many numbers a vector has."""
    return output.count(",") + 1 if isinstance(output, str) else len(output) // 4
