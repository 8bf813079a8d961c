"""Small pieces of wording, and keeping users' text from acting on a terminal."""

import io
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import TextIO

from .events import STATUSES

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def inert(text: str) -> str:
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)


class InertStream(io.StringIO):
    """For data that is going to a terminal."""

    def __init__(self, terminal: TextIO) -> None:
        super().__init__()
        self._terminal = terminal

    def write(self, text: str) -> int:
        return self._terminal.write(inert(text.replace("\r\n", "\n")))


def one_line(text: str, width: int) -> str:
    line = inert(" ".join(text[: width * 8].split()))
    return line if len(line) <= width else line[: width - 3] + "..."


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def count_list(counts: Mapping[str, int]) -> str:
    return ", ".join(
        f"{counts[status]:,} {status}" for status in (*STATUSES[1:], "pending") if counts[status]
    )


def dollars(amount: float) -> str:
    return f"${amount:,.{2 if amount >= 1 or not amount else 4 if amount >= 0.001 else 6}f}"


def usage_line(tokens: Mapping[str, int], cost: float | None) -> tuple[str, str] | None:
    """A label and its text; None if nothing was spent."""
    if not any(tokens.values()):
        return None if cost is None else ("Cost", dollars(cost))
    cached = f" ({tokens['cached']:,} cached)" if tokens["cached"] else ""
    price = "" if cost is None else f"; {dollars(cost)}"
    return "Tokens", f"{tokens['input']:,} in{cached}, {tokens['output']:,} out{price}"


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds")
