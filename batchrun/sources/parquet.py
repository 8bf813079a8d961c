"""Read Parquet, a group of rows at a time. Values keep their types."""

import math
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from .. import jsontext
from ..errors import UsageError
from ..job.input_settings import InputSettings
from ..layout import Layout
from .copies import InputCopy
from .grid import distinct
from .limits import check_unpacked
from .source import Record, Source, Table

_READ_ROWS = 256


class ParquetSource(Source):
    name = "parquet"

    def read(self, copy: InputCopy, settings: InputSettings) -> Table:
        layout = Layout("jsonl")
        return layout, _records(copy, layout)


def _records(copy: InputCopy, layout: Layout) -> Iterator[Record]:
    number = unpacked = 0
    try:
        file = pq.ParquetFile(copy.file, buffer_size=1 << 20, pre_buffer=False)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_unpacked(copy.name, copy.size, sum(group.total_byte_size for group in groups))
        # pandas stores an unnamed index, and it would make every row below a deleted one look changed.
        names = file.schema_arrow.names
        kept = [index for index, name in enumerate(names) if not name.startswith("__index_level_")]
        layout.columns = distinct([names[index] for index in kept])
        empty_size = len(jsontext.encode(dict.fromkeys(layout.columns)))
        for batch in file.iter_batches(_READ_ROWS, use_threads=False):
            for cells in zip(*(_cells(batch.column(index)) for index in kept), strict=True):
                text = jsontext.encode_row(dict(zip(layout.columns, cells, strict=True)))
                # A repeated value is stored once, so the stated size is not all.
                number, unpacked = number + 1, unpacked + len(text) - empty_size
                check_unpacked(copy.name, copy.size, unpacked)
                yield number, jsontext.loads(text), text.decode(), None
    except (pa.ArrowException, OSError, ValueError, TypeError, OverflowError, RecursionError) as error:
        place = f" after row {number}" if number else ""
        raise UsageError(
            f"{copy.name} cannot be read as Parquet{place}: {str(error).strip().rstrip('.')}. "
            "Export it again, or name its format with input.format."
        ) from None


def _cells(column: Any) -> list[Any]:
    cells: list[Any] = column.to_pylist(maps_as_pydicts="strict")
    if isinstance(column.type, pa.JsonType):
        return [jsontext.loads(cell) if cell else cell for cell in cells]
    return list(map(_for_json, cells)) if re.search("double|float|duration", str(column.type)) else cells


def _for_json(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_for_json, value))
    if isinstance(value, dict):
        return {name: _for_json(entry) for name, entry in value.items()}
    if hasattr(value, "isoformat"):  # pandas' own durations and times, for nanoseconds
        return value.isoformat()
    # JSON has no such number, and it would become null.
    return str(value) if value in (math.inf, -math.inf) else value
