"""Parquet in and out, a group of rows at a time. Values keep their types."""

import math
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from .. import jsontext
from ..errors import UsageError
from .grid import distinct
from .limits import check_unpacked
from .records import Layout, Record, Table
from .source import Source

_READ_ROWS = 256
_GROUP_ROWS = 20_000
_GROUP_CHARACTERS = 16_000_000
# The least type that holds every one of these kinds of value; any other mixture is stored as JSON.
_TYPES = (
    ({"str"}, pa.string()),
    ({"bool"}, pa.bool_()),
    ({"int", "long"}, pa.int64()),
    ({"int", "float"}, pa.float64()),
)


def read_parquet(source: Source) -> Table:
    layout = Layout("jsonl")
    return layout, _records(source, layout)


def _records(source: Source, layout: Layout) -> Iterator[Record]:
    number = unpacked = 0
    try:
        file = pq.ParquetFile(source.copy, buffer_size=1 << 20, pre_buffer=False)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_unpacked(source.name, source.size, sum(group.total_byte_size for group in groups))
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
                check_unpacked(source.name, source.size, unpacked)
                yield number, jsontext.loads(text), text.decode(), None
    except (pa.ArrowException, OSError, ValueError, TypeError, OverflowError, RecursionError) as error:
        place = f" after row {number}" if number else ""
        raise UsageError(
            f"{source.name} cannot be read as Parquet{place}: {str(error).strip().rstrip('.')}. "
            "Export it again, or name its format with input.format."
        ) from None


def _cells(column: Any) -> list[Any]:
    cells: list[Any] = column.to_pylist(maps_as_pydicts="strict")
    if isinstance(column.type, pa.JsonType):
        return [cell and jsontext.loads(cell) for cell in cells]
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


def write_parquet(file: IO[bytes], names: list[str], rows: Callable[[], Iterator[list[Any]]]) -> None:
    """It reads the rows twice: a column's type has to be known before its first value is written."""
    kinds: list[set[str]] = [set() for _ in names]
    for group in _groups(rows()):
        for seen, cells in zip(kinds, group, strict=True):
            seen.update(kind.__name__ for kind in set(map(type, cells)) if kind is not type(None))
            if "int" in seen:
                largest = max((abs(cell) for cell in cells if type(cell) is int), default=0)
                seen.add("int" if largest <= 2**53 else "long" if largest < 2**63 else "huge")
    types = [next((type_ for held, type_ in _TYPES if seen <= held), pa.json_()) for seen in kinds]
    schema = pa.schema(zip(names, types, strict=True))
    with pq.ParquetWriter(file, schema) as writer:
        for group in _groups(rows()):
            writer.write_table(pa.table(list(map(_array, group, types)), schema=schema))


def _groups(rows: Iterator[list[Any]]) -> Iterator[list[tuple[Any, ...]]]:
    """Runs of rows, each turned into its columns."""
    group, size = [], 0
    for row in rows:
        group.append(row)
        size += len(jsontext.encode(row))
        if len(group) == _GROUP_ROWS or size > _GROUP_CHARACTERS:
            yield list(zip(*group, strict=True))
            group, size = [], 0
    if group:
        yield list(zip(*group, strict=True))


def _array(cells: tuple[Any, ...], type_: Any) -> Any:
    if isinstance(type_, pa.JsonType):
        cells = tuple(None if cell is None else jsontext.encode(cell).decode() for cell in cells)
    return pa.array(cells, type_)
