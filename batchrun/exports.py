"""A batch's results, written where a person asks."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from .checkpoint import outcomes
from .checkpoint.batches import StoredBatch
from .checkpoint.database import Checkpoint
from .sinks import results
from .sinks.atomic import replacing
from .sources.formats import TEXT_OUTPUTS, check_sheet_size, output_format
from .text import plural


def export_to(path: Path, db: Checkpoint, batch: StoredBatch, status: str | None = None) -> int:
    """Returns how many cells were escaped."""
    format = output_format(path)
    with replacing(path) as file:
        if format in TEXT_OUTPUTS:
            write_lines = functools.partial(results.write_for_excel, file, always_marked=batch.layout.bom)
            return _write_text(file, write_lines, format, db, batch, status)
        with db.transaction():
            columns = outcomes.result_columns(db, batch)

            def rows() -> Iterator[list[Any]]:
                return map(columns.values, outcomes.results(db, batch, status))

            if format == "xlsx":
                from .sinks.xlsx import write_xlsx

                count = outcomes.totals(db, batch).counts[status] if status else batch.layout.rows
                check_sheet_size(path, count, len(columns.names))
                write_xlsx(file.buffer, columns.names, rows(), count)
            else:
                from .sources.parquet import write_parquet

                write_parquet(file.buffer, columns.names, rows)
    return 0


def export(file: TextIO, format: str, db: Checkpoint, batch: StoredBatch, status: str | None = None) -> int:
    """To a stream, which gets no byte-order mark. Returns how many cells were escaped."""
    return _write_text(file, file.writelines, format, db, batch, status)


def _write_text(
    file: TextIO,
    write_lines: Callable[[Iterator[str]], None],
    format: str,
    db: Checkpoint,
    batch: StoredBatch,
    status: str | None,
) -> int:
    with db.transaction():  # one snapshot, while a run goes on
        if format == "jsonl":
            results.write_json_lines(file, outcomes.results(db, batch, status))
            return 0
        table = results.TableText("\t" if format == "tsv" else ",", exact=batch.is_exact)
        write_lines(table.lines(outcomes.results(db, batch, status), outcomes.result_columns(db, batch)))
        return table.escaped


def escape_notes(count: int) -> list[str]:
    if not count:
        return []
    return [
        f"{plural(count, 'cell')} got a leading ' so that no spreadsheet runs a formula; --exact adds none"
    ]
