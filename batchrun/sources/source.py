"""The interface of a source: a kind of input that rows can be read from."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..job.input_settings import InputSettings
from ..layout import Layout
from .copies import Copier, InputCopy

# The line that it starts on, its values, its exact JSON if it came as JSON, and what is wrong with it.
Record = tuple[int, dict[str, Any], str | None, str | None]
Table = tuple[Layout, Iterator[Record]]


class Source(ABC):
    # It is part of what a batch is found by, so it must never change.
    name: str
    # What a message counts to say where a record is.
    unit = "row"
    # The key where `input.key` names none.
    key_column: str | None = None
    # Its rows are files, with the columns of a folder's.
    lists_files = False

    def copy(self, data: Any, settings: InputSettings, job_folder: Path, copier: Copier) -> InputCopy:
        """The same input must give the same bytes, since their digest finds its batch."""
        return copier.copy_file(data, settings.encoding)

    def real_format(self, copy: InputCopy, settings: InputSettings) -> str | None:
        """The source to read with instead, for a file whose content belies its extension."""
        return None

    @abstractmethod
    def read(self, copy: InputCopy, settings: InputSettings) -> Table:
        """The layout may be filled in as the records are read."""

    def read_input(self, copy: InputCopy, settings: InputSettings) -> Table:
        """The same as a job's input, and not as an edited failure file."""
        return self.read(copy, settings)

    def check_no_rows(self, copy: InputCopy, columns: list[str], earlier_columns: list[str]) -> None:
        """For an input with no rows: raise UsageError if that looks like an export that failed."""
        return


class Input(NamedTuple):
    source: Source
    copy: InputCopy
