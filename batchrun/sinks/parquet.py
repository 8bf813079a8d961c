"""Write Parquet, a group of rows at a time. Values keep their types."""

from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from .. import jsontext
from .results import Results, pages
from .sink import Sink

_GROUP_ROWS = 20_000
_GROUP_CHARACTERS = 16_000_000
# The least type that holds every one of these kinds of value; any other mixture is stored as JSON.
_TYPES = (
    ({"str"}, pa.string()),
    ({"bool"}, pa.bool_()),
    ({"int", "long"}, pa.int64()),
    ({"int", "float"}, pa.float64()),
)


class ParquetSink(Sink):
    def write(self, file: BinaryIO, results: Results) -> None:
        """It reads the results twice: a column's type has to be known before its first value is written."""
        types = _column_types(results)
        schema = pa.schema(zip(results.columns.names, types, strict=True))
        with pq.ParquetWriter(file, schema) as writer:
            for group in pages(results, _GROUP_ROWS, _GROUP_CHARACTERS):
                columns = results.columns.by_column(group)
                writer.write_table(pa.table(list(map(_array, columns, types, strict=True)), schema=schema))


def _column_types(results: Results) -> list[Any]:
    kinds: list[set[str]] = [set() for _ in results.columns.names]
    for page in pages(results):
        for seen, cells in zip(kinds, results.columns.by_column(page), strict=True):
            seen.update(kind.__name__ for kind in set(map(type, cells)) if kind is not type(None))
            if "int" in seen:
                largest = max((abs(cell) for cell in cells if type(cell) is int), default=0)
                seen.add("int" if largest <= 2**53 else "long" if largest < 2**63 else "huge")
    return [next((type_ for held, type_ in _TYPES if seen <= held), pa.json_()) for seen in kinds]


def _array(cells: list[Any], type_: Any) -> Any:
    if isinstance(type_, pa.JsonType):
        cells = [None if cell is None else jsontext.encode(cell).decode() for cell in cells]
    return pa.array(cells, type_)
