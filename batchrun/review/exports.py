"""A batch's results, written where a person asks."""

import os
from pathlib import Path
from typing import TextIO

from ..checkpoint import outcomes
from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint
from ..errors import UsageError
from ..files import results
from ..files.atomic import replacing


def check_target(path: Path, option: str, *inputs: os.PathLike[str] | str | None) -> None:
    if path.is_dir():
        raise UsageError(f"{option} {path} is a folder. Name a file.")
    for source in filter(None, inputs):
        if path.resolve() == Path(source).resolve() or (
            path.exists() and Path(source).exists() and path.samefile(source)
        ):
            raise UsageError(
                f"{option} {path} is the input, which batchrun never overwrites. Choose another path."
            )


def export_to(path: Path, db: Checkpoint, batch: StoredBatch, status: str | None = None) -> None:
    format = results.format_of(path)
    with replacing(path) as file:
        if batch.layout.bom and format != "jsonl":  # it came from Excel, which needs one back
            file.write(results.BOM)
        export(file, format, db, batch, status)


def export(file: TextIO, format: str, db: Checkpoint, batch: StoredBatch, status: str | None = None) -> None:
    with db.transaction():  # one snapshot, while a run goes on
        if format == "jsonl":
            results.write_json_lines(file, outcomes.results(db, batch, status))
        else:
            columns = outcomes.result_columns(db, batch)
            results.write_table(
                file, outcomes.results(db, batch, status), columns, "\t" if format == "tsv" else ","
            )
