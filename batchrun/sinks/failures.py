"""Write failures.csv."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any, TextIO

from ..layout import Layout
from ..policy.suggestions import suggestion
from .delimited import TableText
from .results import Result, pages, renamed_apart

FAILURE_COLUMNS = ("_step", "_error_type", "_error", "_retryable", "_attempts", "_failed_at", "_suggestion")
# Only where a task's answer was turned down.
REJECTED_COLUMN = "_answer"


def failure_names(layout: Layout) -> list[str]:
    """The input's columns, as failures.csv calls them."""
    own = ("_key", "_row", "_stamp", *FAILURE_COLUMNS, REJECTED_COLUMN)
    return renamed_apart(layout.columns, own, "input")


def write_failures(
    file: TextIO,
    failed: Iterable[Result],
    layout: Layout,
    rejected_answer: Callable[[Result], str | None] | None = None,
) -> None:
    def cells(result: Result) -> list[Any]:
        values = [
            result.key,
            result.row,
            *map(result.input_values().get, layout.columns),
            *failure_cells(result),
        ]
        return [*values, rejected_answer(result)] if rejected_answer else values

    names = ["_key", "_row", *failure_names(layout), *FAILURE_COLUMNS]
    if rejected_answer:
        names.append(REJECTED_COLUMN)
    file.write("\ufeff")  # Excel takes a file with no byte-order mark to be in the local code page.
    table = TableText(",")
    file.write(table.lines([name] for name in names))
    for page in pages(failed):
        file.write(table.lines(zip(*map(cells, page), strict=True)))


def failure_cells(result: Result) -> list[Any]:
    """In the order of `FAILURE_COLUMNS`."""
    failed_at = datetime.fromtimestamp(result.finished_at or 0, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    values = [result.step, result.error_type, result.error, bool(result.retryable), result.attempts]
    return [*values, failed_at, suggestion(result.error_type or "")]
