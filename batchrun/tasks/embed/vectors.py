"""A vector as a server writes it, which is base64 of 32-bit floats or a list of numbers, and as an output."""

import binascii
from typing import Any

import msgspec
import numpy as np

from ... import jsontext
from ...errors import Failure

# So many digits give back any 32-bit float exactly. Its 64-bit form would print with nearly twice as many.
_DIGITS = 9


def numbers_in(written: Any) -> np.ndarray:
    """Raises Failure for anything but a row of finite numbers that are not all zero."""
    try:
        if isinstance(written, str):
            numbers = np.frombuffer(binascii.a2b_base64(written, strict_mode=True), "<f4")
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
        numbers = numbers.astype(float)
        scale = _SCALES[np.frexp(numbers)[1]]
        numbers = np.rint(numbers * scale) / scale
    return jsontext.encode(numbers.tolist()).decode()


def _scale(exponent: int) -> float:
    """The power of ten that leaves `_DIGITS` digits before the point, for numbers just under 2**exponent."""
    return float(10.0 ** np.ceil(_DIGITS - 1 - (exponent - 1) * np.log10(2)))


# By exponent. A negative one counts from the end.
_SCALES = np.array([_scale(exponent) for exponent in (*range(130), *range(-150, 0))])


def as_stored(written: Any) -> str:
    return written if isinstance(written, str) else jsontext.encode(written).decode()


def from_stored(text: str) -> Any:
    return jsontext.loads(text) if text.startswith("[") else text
