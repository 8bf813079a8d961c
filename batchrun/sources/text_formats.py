"""What the text formats share. A file's first characters outrank its extension."""

import re

from ..errors import UsageError
from ..job.input_settings import InputSettings
from .copies import InputCopy
from .source import Source

# No line of CSV or JSONL begins as an array of objects does, or an object that goes over several lines.
_DOCUMENT = re.compile(r'\[\s*\{\s*"|\[\s*\]\s*$|\{\s*\n\s*"')
_PANDAS_TABLE = re.compile(
    r'\{"([^"]*":\{"\d+":|\d+":\{|columns":\[.*\],"(index|data)":\[|schema":\{"fields")'
)


class TextSource(Source):
    unit = "line"

    def real_format(self, copy: InputCopy, settings: InputSettings) -> str | None:
        head = copy.head().lstrip()
        if is_json_document(head, settings):
            return "json"
        if re.match(r'\{ ?"', head):
            return "json" if "\n" not in head.rstrip() and _PANDAS_TABLE.match(head) else "jsonl"
        return None

    def check_no_rows(self, copy: InputCopy, columns: list[str], earlier_columns: list[str]) -> None:
        if not copy.head().strip():
            raise UsageError(
                f"{copy.name} is empty. Check that the export finished, and that this is the right file."
            )


def is_json_document(head: str, settings: InputSettings) -> bool:
    """Whatever the file's extension is."""
    return bool(settings.records or settings.orient or _DOCUMENT.match(head))


def describes_table(settings: InputSettings) -> bool:
    return bool(settings.delimiter or settings.columns or settings.header_line or settings.header_rows)
