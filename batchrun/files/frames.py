"""DataFrames in and out."""

from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd

from ..errors import UsageError
from .results import Columns, Result


def frame_rows(frame: Any) -> Iterator[dict[Any, Any]]:
    if any(frame.index.names):  # a named index is data, most often the key
        frame = frame.reset_index(level=[n for n in frame.index.names if n and n not in frame.columns])
    if not frame.columns.is_unique:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise UsageError(f"The DataFrame has two columns called {repeated!r}. Rename one.")
    for values in frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None):
        yield dict(zip(frame.columns, values, strict=True))


def results_frame(results: Iterable[Result], columns: Columns) -> pd.DataFrame:
    frame = pd.DataFrame([columns.values(result) for result in results], columns=columns.names, dtype=object)
    # Left to itself, pandas turns whole numbers with a gap among them into floats, and long ids lose digits.
    for name in frame:
        if pd.api.types.infer_dtype(frame[name]) in ("integer", "boolean") and frame[name].isna().any():
            frame[name] = pd.array(frame[name].tolist())
    return frame.infer_objects()
