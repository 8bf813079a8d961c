"""Read plain text: each line that is not blank is a row."""

from .records import Layout, Table
from .source import Source


def read_lines(source: Source) -> Table:
    return Layout("csv", ["text"], source.has_bom), (
        (number, {"text": line.rstrip("\r\n")}, None, None)
        for number, line in enumerate(source.lines(), 1)
        if line.strip()
    )
