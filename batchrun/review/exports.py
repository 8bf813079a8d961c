"""A batch's results, written where a person asks."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from ..checkpoint import outcomes
from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint
from ..errors import UsageError
from ..files import results
from ..files.atomic import replacing
from ..files.folder import find_file_set
from ..files.formats import TEXT_OUTPUTS, check_sheet_size, output_format
from ..files.source import storable_path


def check_target(path: Path, option: str, *inputs: os.PathLike[str] | str | None) -> None:
    if path.is_dir():
        raise UsageError(f"{option} {path} is a folder. Name a file.")
    if path.resolve().name.startswith("checkpoint.db"):
        raise UsageError(f"{option} {path} is a job's checkpoint. Choose another path.")
    for source in filter(None, inputs):
        if storable_path(path) == storable_path(Path(source)) or (
            path.exists() and Path(source).exists() and path.samefile(source)
        ):
            raise UsageError(
                f"{option} {path} is the input, which batchrun never overwrites. Choose another path."
            )
        if (files := find_file_set(Path(source))) and files.would_hold(path):
            raise UsageError(
                f"{option} {path} is among the input's files, so the next run would take it for an item. "
                f"Choose a path outside {files.root}."
            )


def export_to(path: Path, db: Checkpoint, batch: StoredBatch, status: str | None = None) -> None:
    format = output_format(path)
    with replacing(path) as file:
        if format in TEXT_OUTPUTS:
            if batch.layout.bom and format != "jsonl":  # it came from Excel, which needs one back
                file.write(results.BOM)
            export(file, format, db, batch, status)
            return
        with db.transaction():
            columns = outcomes.result_columns(db, batch)

            def rows() -> Iterator[list[Any]]:
                return map(columns.values, outcomes.results(db, batch, status))

            if format == "xlsx":
                from ..files.xlsx_out import write_xlsx

                count = outcomes.totals(db, batch).counts[status] if status else batch.layout.rows
                check_sheet_size(path, count, len(columns.names))
                write_xlsx(file.buffer, columns.names, rows(), count)
            else:
                from ..files.parquet import write_parquet

                write_parquet(file.buffer, columns.names, rows)


def export(file: TextIO, format: str, db: Checkpoint, batch: StoredBatch, status: str | None = None) -> None:
    with db.transaction():  # one snapshot, while a run goes on
        if format == "jsonl":
            results.write_json_lines(file, outcomes.results(db, batch, status))
        else:
            columns = outcomes.result_columns(db, batch)
            results.write_table(
                file, outcomes.results(db, batch, status), columns, "\t" if format == "tsv" else ","
            )
