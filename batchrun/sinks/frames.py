"""Results as a DataFrame, with the index and the dtypes of the one that was the input."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from .. import jsontext
from .atomic import replacing
from .results import Results


def save_shape(path: Path, frame: pd.DataFrame) -> None:
    """Keep the index and the dtypes, which the rows lack, for a program that loads the batch later."""
    index = frame.index
    levels = []
    if index.names != [None] or not index.equals(pd.RangeIndex(len(index))):
        for level in map(index.get_level_values, range(index.nlevels)):
            labels = level.astype(object).where(level.notna(), None).tolist()
            levels.append([level.name, _described(level.dtype), labels])
    dtypes = {str(name): _described(dtype) for name, dtype in frame.dtypes.items()}
    with replacing(path) as file:
        file.write(msgspec.json.encode([levels, dtypes], enc_hook=_label).decode())


def _label(value: Any) -> Any:
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def _described(dtype: Any) -> Any:
    return (
        [dtype.categories.tolist(), dtype.ordered] if isinstance(dtype, pd.CategoricalDtype) else str(dtype)
    )


def _restored(values: Any, dtype: Any) -> pd.Series[Any]:
    """Values that JSON could not hold as that dtype stay as they were stored."""
    series = pd.Series(values, dtype=object)
    with contextlib.suppress(TypeError, ValueError):
        if isinstance(dtype, list):
            categories = dict.fromkeys([*dtype[0], *series.dropna()])
            return series.astype(pd.CategoricalDtype(list(categories), dtype[1]))
        if dtype.startswith("datetime64"):
            return pd.to_datetime(series, format="ISO8601", utc="," in dtype).astype(dtype)
        return series.astype(dtype)
    return series


def results_frame(results: Results, shape: Path | None, original: pd.DataFrame | None) -> pd.DataFrame:
    """`original` is the input, if this program has it. Its columns stand in for the stored ones."""
    columns = results.columns
    frame = pd.DataFrame(list(_rows(results)), columns=columns.names, dtype=object)
    levels, dtypes = jsontext.loads(shape.read_bytes() if shape and shape.exists() else b"[[], {}]")
    given: dict[Any, Any] = (
        {} if original is None else {str(name): column for name, column in original.items()}
    )
    names = dict(zip(columns.names, columns.layout.columns, strict=False))
    if not names:  # With no rows, nothing else has recorded the input's columns.
        names = {name: name for name in dtypes if name not in frame}
        frame = frame.reindex(columns=[*names, *frame.columns])
    for name in frame:
        if (column := names.get(str(name))) in given:
            frame[name] = given[column].set_axis(frame.index)
        elif column in dtypes:
            frame[name] = _restored(frame[name], dtypes[column])
        else:
            frame[name] = _inferred(frame[name])
    if original is not None:
        frame.index = original.index
    elif levels:
        arrays = [pd.Index(_restored(labels, dtype), name=name) for name, dtype, labels in levels]
        frame.index = arrays[0] if len(arrays) == 1 else pd.MultiIndex.from_arrays(arrays)
    # The rows had a named index as columns, and now it is the index again.
    in_index = {str(name) for name in frame.index.names if name} - dtypes.keys()
    return frame.drop(columns=[name for name, column in names.items() if column in in_index])


def _rows(results: Results) -> Iterator[Sequence[Any]]:
    """Each vector becomes an array at once, as a list of numbers takes four times the memory."""
    if not results.has_vectors:
        return results.rows()
    are_answers = [name in results.columns.answer_names for name in results.columns.names]
    rows = results.columns.beside(results.unprinted())
    return (list(map(_array_if_vector, row, are_answers, strict=True)) for _, row in rows)


def _array_if_vector(value: Any, is_answer: bool) -> Any:
    is_vector = is_answer and type(value) is list and set(map(type, value)) == {float}
    return np.array(value) if is_vector else value


def _inferred(column: pd.Series[Any]) -> Any:
    # Left to itself, pandas turns whole numbers with a gap among them into floats, and long ids lose digits.
    if pd.api.types.infer_dtype(column) in ("integer", "boolean") and column.isna().any():
        return pd.array(column.tolist())
    return column.infer_objects()
