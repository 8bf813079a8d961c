"""Write failures.csv."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, TextIO

from ..layout import Layout
from ..policy.suggestions import suggestion
from .delimited import TableText
from .results import Result, pages, renamed_apart

FAILURE_COLUMNS = ("_step", "_error_type", "_error", "_retryable", "_attempts", "_failed_at", "_suggestion")


def failure_names(layout: Layout) -> list[str]:
    """The input's columns, as failures.csv calls them."""
    return renamed_apart(layout.columns, ("_key", "_row", *FAILURE_COLUMNS), "input")


def write_failures(file: TextIO, failed: Iterable[Result], layout: Layout) -> None:
    file.write("\ufeff")  # Excel takes a file with no byte-order mark to be in the local code page.
    table = TableText(",")
    file.write(table.lines([name] for name in ("_key", "_row", *failure_names(layout), *FAILURE_COLUMNS)))
    for page in pages(failed):
        file.write(table.lines(zip(*(_values(result, layout) for result in page), strict=True)))


def _values(result: Result, layout: Layout) -> list[Any]:
    failed_at = datetime.fromtimestamp(result.finished_at or 0, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    values = [result.key, result.row, *map(result.input_values().get, layout.columns), result.step]
    values += (result.error_type, result.error, bool(result.retryable), result.attempts, failed_at)
    return [*values, suggestion(result.error_type or "")]
