"""What is known of a batch's input besides its rows. A source fills it in, and sinks read it."""

from dataclasses import dataclass, field
from typing import Literal

# The key column of a batch from format 1, which had a key but did not record its name.
UNRECORDED_KEY = ""
# In a folder's rows it changes when the job or the folder moves, and so is no part of a row's content.
PATH_COLUMN = "path"


@dataclass
class Layout:
    # Of the batch's own results file: CSV where the cells are text, and JSONL where values have types.
    format: Literal["csv", "jsonl"]
    # For JSON these grow as it is read.
    columns: list[str] = field(default_factory=list)
    bom: bool = False
    hidden: tuple[str, ...] = ()
    rows: int = 0
    # The first row, and its column, with a cell that is too long for a spreadsheet.
    long_cell: tuple[int, str] | None = None
    # In lower case. None for an input with no key, or UNRECORDED_KEY.
    key_column: str | None = None
    # What the reader has left out or decided, for the user to check.
    notes: list[str] = field(default_factory=list)
    # Its rows are as today's readers give them. Those of format 1 misread some files.
    is_checked: bool = False
    # The plug-in that has read it, if one has.
    plugin: str | None = None

    @property
    def has_text_cells(self) -> bool:
        return self.format == "csv"

    @property
    def visible_columns(self) -> set[str]:
        """Those that the task sees, in lower case."""
        return {name.casefold() for name in self.columns} - {name.casefold() for name in self.hidden}
