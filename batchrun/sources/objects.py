"""Rows that a program hands over, as dicts or as a DataFrame."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .. import jsontext
from ..errors import UsageError
from ..job.input_settings import InputSettings
from ..layout import Layout
from .copies import Copier, InputCopy
from .json_rows import json_records
from .source import Source, Table


class ObjectsSource(Source):
    # They are copied as JSONL, and so are the same batch as a file with those lines.
    name, unit = "jsonl", "line"

    def copy(self, data: Any, settings: InputSettings, job_folder: Path, copier: Copier) -> InputCopy:
        rows = _frame_rows(data) if hasattr(data, "itertuples") else data
        return copier.copy_chunks(text + b"\n" for text in _encoded(rows))

    def read(self, copy: InputCopy, settings: InputSettings) -> Table:
        return _table(map(str.strip, copy.lines()))


def table_of(rows: Iterable[Mapping[str, Any]]) -> Table:
    """What `Source.read` returns, for a source whose rows come as dicts."""
    return _table(map(bytes.decode, _encoded(rows)))


def _table(texts: Iterable[str]) -> Table:
    layout = Layout("jsonl")
    return layout, json_records(enumerate(texts, 1), layout, compact=False)


def _encoded(rows: Iterable[Any]) -> Iterator[bytes]:
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise UsageError(
                f"Row {number} is a {type(row).__name__}, and rows must be dicts, as in [{{'text': ...}}]."
            )
        try:
            yield jsontext.encode_row({str(name): value for name, value in row.items()})
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(f"Row {number} cannot be stored: {error}. Convert that value to text.") from None


def _frame_rows(frame: Any) -> Iterator[dict[Any, Any]]:
    # A named index is data, most often the key.
    if levels := [name for name in frame.index.names if name and name not in frame.columns]:
        frame = frame.reset_index(level=levels)
    if not frame.columns.is_unique:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise UsageError(f"The DataFrame has two columns called {repeated!r}. Rename one.")
    for values in frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None):
        yield dict(zip(frame.columns, values, strict=True))
