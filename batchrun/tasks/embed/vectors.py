"""A vector as a server writes it, which is base64 of 32-bit floats or a list of numbers, and as an output."""

from typing import Any

import msgspec
import numpy as np

from ... import jsontext
from ...errors import Failure

# Printed as a 64-bit float, a 32-bit one gets twice the digits that it needs. These powers of ten keep its 24
# binary digits and one to spare. They go by its binary exponent, and a negative one counts from the end.
_SCALES = 10.0 ** np.ceil((25 - np.array([*range(130), *range(-150, 0)])) * np.log10(2))


def numbers_in(written: Any) -> np.ndarray:
    """Raises Failure for anything but a row of finite numbers that are not all zero."""
    try:
        if isinstance(written, str):
            numbers = np.frombuffer(msgspec.convert(written, bytes), "<f4")
        else:
            numbers = np.array(msgspec.convert(written, list[float]))
    except ValueError:
        raise Failure("Invalid", f"the vector is not a list of numbers: {str(written)[:80]}") from None
    if not np.isfinite(numbers).all():
        raise Failure("Invalid", "the vector holds NaN or infinity")
    if not numbers.any():
        raise Failure("Empty", "the vector is empty, or all zeros")
    return numbers


def as_json(numbers: np.ndarray) -> str:
    if numbers.itemsize == 4:
        scale = _SCALES.take(np.frexp(numbers)[1])
        numbers = np.rint(numbers * scale) / scale
    return jsontext.encode(numbers.tolist()).decode()


def size_of(output: str) -> int:
    """How many numbers a vector has, by its JSON."""
    return output.count(",") + 1
