"""Read plain text: each line that is not blank is a row."""

import csv
import re

from ..errors import UsageError
from ..job.input_settings import InputSettings
from ..layout import Layout
from .copies import InputCopy
from .source import Table
from .text_formats import TextSource, describes_table


class LinesSource(TextSource):
    name = "lines"

    def real_format(self, copy: InputCopy, settings: InputSettings) -> str | None:
        if describes_table(settings):
            return "csv"
        if not (format := super().real_format(copy, settings)):
            _refuse_table(copy.name, copy.head().lstrip())
        return format

    def read(self, copy: InputCopy, settings: InputSettings) -> Table:
        return Layout("csv", ["text"], copy.has_bom), (
            (number, {"text": line.rstrip("\r\n")}, None, None)
            for number, line in enumerate(copy.lines(), 1)
            if line.strip()
        )


def _refuse_table(name: str, head: str) -> None:
    """Spreadsheets save tables as .txt too, and read as lines their header would be an item."""
    lines = [line for line in re.split(r"[\r\n]+", head)[:21] if line.strip()]
    for delimiter in "\t,;":
        if len(lines) > 1 and delimiter in lines[0] and delimiter + " " not in lines[0]:
            widths = [len(cells) for cells in csv.reader(lines, delimiter=delimiter)]
            if len(set(widths[: max(2, len(widths) - 1)])) == 1:  # the last may be cut off
                raise UsageError(
                    f"{name} looks like a table, with the header {lines[0][:60]!r}. If it is one, add "
                    "--set input.format=csv. If each line is one text, add --set input.format=lines."
                )
