"""The table that a job's results go to. A batch keeps this, so that `resolve` need not load the job."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .locations import Location, location_of

STATUS_COLUMNS = ("_status", "_attempts", "_fallback", "_error", "_by")
# A table that batchrun has made gets this one only with a result of `task.samples`.
AGREEMENT = "_agreement"
OUTCOME_COLUMNS = (*STATUS_COLUMNS, AGREEMENT)
# The field that stands for an output which is no object.
WHOLE_OUTPUT = "output"


@dataclass(frozen=True)
class TableTarget:
    # `results.to` as it is written, and the folder that it is taken from.
    to: str
    folder: str
    table: str
    # `input.key`.
    key: str
    # The column for each field of the output that the job names. If it names none, the results will.
    columns: dict[str, str]
    # Whether `results.columns` has chosen them, so that no other field is written.
    is_chosen: bool
    # The JSON Schema of those fields that have one.
    schemas: dict[str, Any]
    # The input names it, and may have its columns.
    is_read: bool
    # The input's rows are from it, so one that it lacks has been deleted and is not to be added.
    is_input: bool

    @property
    def location(self) -> Location:
        return location_of(self.to, Path(self.folder), "results.to")

    def __str__(self) -> str:
        return f"{self.table} in {self.to}"
