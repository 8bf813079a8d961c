"""Print 32-bit floats as JSON, as in `[ 1.25000000e-01,-3.38730426e-03]`.

A batch of vectors has hundreds of millions of them, and an encoder that goes number by number takes six
times as long. Every number gets the same 16 characters, so numpy can look them up, four at a time.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np


def _table(texts: Iterable[str]) -> np.ndarray:
    """Each text of four characters as one element."""
    return np.frombuffer("".join(texts).encode(), np.uint32)


# These go by a float's first nine bits, which are its sign and its binary exponent. The power of ten suits
# the largest number with that exponent, so the first digit may be 0. The other eight then still tell the
# float from its neighbours.
_POWERS = np.tile(np.floor((np.arange(256) - 126) * np.log10(2)).astype(int), 2)
_SCALES = 10.0 ** (8 - _POWERS) * np.repeat([1, -1], 256)
# A half rounds to the nearest, and a tenth digit marks a negative number.
_ADDENDS = np.repeat([0.5, 1e9 + 0.5], 256)
_EXPONENTS = _table(f"e{power:+03}" for power in _POWERS)

_STARTS = _table(f",{sign}{digit}." for sign in " -" for digit in range(10))
_FOUR_DIGITS = _table(f"{number:04}" for number in range(10_000))


def as_json(vectors: Sequence[bytes]) -> Iterator[str]:
    """Each is finite floats in little-endian order, and reads back as the same. Many at once are quicker."""
    text, start = _printed(np.frombuffer(b"".join(vectors), "<f4")).data.cast("B"), 0
    for vector in vectors:
        end = start + 4 * len(vector)
        # The first number needs no comma.
        yield f"[{str(text[start + 1 : end], 'ascii')}]"
        start = end


def _printed(numbers: np.ndarray) -> np.ndarray:
    """A line for each number, with a comma in front."""
    first_bits = (numbers.view("<u4") >> 23).astype(np.intp)
    digits = (numbers * _look_up(_SCALES, first_bits) + _look_up(_ADDENDS, first_bits)).astype(np.uint32)
    but_last_four = digits // 10_000
    start = but_last_four // 10_000
    text = np.empty((len(numbers), 4), np.uint32)
    text[:, 0] = _look_up(_STARTS, start)
    text[:, 1] = _look_up(_FOUR_DIGITS, but_last_four - start * 10_000)
    text[:, 2] = _look_up(_FOUR_DIGITS, digits - but_last_four * 10_000)
    text[:, 3] = _look_up(_EXPONENTS, first_bits)
    return text


def _look_up(table: np.ndarray, places: np.ndarray) -> np.ndarray:
    # Every place is within its table, and this mode is quicker than the one that checks.
    return np.asarray(table.take(places, mode="clip"))
