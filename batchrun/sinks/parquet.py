"""Write Parquet, a group of rows at a time. Values keep their types."""

import itertools
from collections import defaultdict
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .. import jsontext
from .results import Result, Results, pages
from .sink import Sink

_GROUP_ROWS = 20_000
_GROUP_CHARACTERS = 16_000_000
# Beyond these, an object's keys are data rather than fields, and some readers refuse the nesting.
_MOST_FIELDS, _MOST_LEVELS = 200, 8
# It stands for any vector while a column's type is worked out.
_ANY_VECTOR = [0.5]
# An array is a vector of 32-bit floats.
_LISTS = {"list", "ndarray"}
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
        # A dictionary is of no use for the numbers of a vector, and trying one takes long.
        flat = [field.name for field in schema if not pa.types.is_nested(field.type)]
        with pq.ParquetWriter(file, schema, use_dictionary=flat) as writer:
            for group in pages(results.unprinted(), _GROUP_ROWS, _GROUP_CHARACTERS):
                columns = results.columns.by_column(group)
                writer.write_table(pa.table(list(map(_array, columns, types, strict=True)), schema=schema))


class _Shape:
    """The kinds of value that a column has had, or a field or the elements within one."""

    def __init__(self) -> None:
        self._kinds: set[str] = set()
        self._elements: _Shape | None = None
        self._fields: dict[str, _Shape] = defaultdict(_Shape)

    def add(self, values: list[Any], level: int = 0) -> None:
        self._kinds.update(kind.__name__ for kind in set(map(type, values)) if kind is not type(None))
        if "int" in self._kinds:
            largest = max((abs(value) for value in values if type(value) is int), default=0)
            self._kinds.add("int" if largest <= 2**53 else "long" if largest < 2**63 else "huge")
        if level > _MOST_LEVELS:
            self._kinds.add("too deep")
        elif self._kinds and self._kinds <= _LISTS:
            lists = (_ANY_VECTOR if type(each) is np.ndarray else each for each in values if each is not None)
            self._elements = self._elements or _Shape()
            self._elements.add(list(itertools.chain.from_iterable(lists)), level + 1)
        elif self._kinds == {"dict"}:
            objects = list(filter(None, values))
            names = dict.fromkeys(itertools.chain(self._fields, *objects))
            if len(names) > _MOST_FIELDS:
                self._kinds.add("too wide")
                return
            for name in names:
                self._fields[name].add([each.get(name) for each in objects], level + 1)

    def arrow_type(self) -> Any:
        """None if no one type holds them all."""
        if self._kinds <= _LISTS and self._elements:
            element = self._elements.arrow_type()
            # One vector in decimals, such as a person's answer, does not change the type of all the others.
            if "ndarray" in self._kinds and element == pa.float64():
                return pa.list_(pa.float32())
            return None if element is None else pa.list_(element)
        # Parquet has no struct without fields.
        if self._kinds == {"dict"} and self._fields:
            fields = {name: shape.arrow_type() for name, shape in self._fields.items()}
            return None if any(each is None for each in fields.values()) else pa.struct(fields)
        return next((type_ for held, type_ in _TYPES if self._kinds <= held), None)


def _column_types(results: Results) -> list[Any]:
    shapes = [_Shape() for _ in results.columns.names]
    for page in pages(map(_with_short_vector, results.unprinted())):
        for shape, cells in zip(shapes, results.columns.by_column(page), strict=True):
            shape.add(cells)
    return [pa.json_() if (type_ := shape.arrow_type()) is None else type_ for shape in shapes]


def _with_short_vector(result: Result) -> Result:
    """One fraction shows the type of a list of them, and telling such a list is quicker than reading it."""
    text = result.output or ""
    is_flat_list = text.rfind("[") == 0 and '"' not in text
    if is_flat_list and text.count(".") == text.count(",") + 1:
        return result._replace(output=jsontext.as_text(_ANY_VECTOR))
    return result


def _array(cells: list[Any], type_: Any) -> Any:
    if isinstance(type_, pa.JsonType):
        cells = [None if cell is None else jsontext.encode_row(cell).decode() for cell in cells]
    return pa.array(cells, type_)
