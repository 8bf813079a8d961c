"""A batch, as the library hands it out."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ..checkpoint import outcomes
from ..checkpoint.batches import StoredBatch, find_batches
from ..checkpoint.database import Checkpoint, open_checkpoint
from ..checkpoint.folder import JobFolder
from ..job import values
from ..job.load import JobSource
from .exports import check_target, export_to
from .summary import Summary

if TYPE_CHECKING:
    import pandas as pd

PathLike = str | os.PathLike[str]


class Batch:
    """A batch as it stood when this was returned. Its rows are read from the checkpoint on demand."""

    def __init__(
        self, folder: JobFolder, summary: Summary, source: JobSource | None = None, notes: Sequence[str] = ()
    ) -> None:
        self._folder, self._source = folder, source
        # What the run had to say besides its outcomes, such as the cells that an edited file changed.
        self.notes = list(notes)
        self.summary = summary
        self.id: str = summary["batch"]
        self.job: str = summary["job"]
        self.state: str = summary["state"]
        self.stop_reason: str | None = summary["stop_reason"]
        self.counts: dict[str, int] = summary["counts"]
        self.files = {name: Path(path) for name, path in summary["files"].items()}

    def __repr__(self) -> str:
        return f"<Batch {self.job}/{self.id} {self.state} {self.counts}>"

    @contextmanager
    def _opened(self) -> Iterator[tuple[Checkpoint, StoredBatch]]:
        with open_checkpoint(self._folder.checkpoint) as db:
            yield db, find_batches(db, name=self.id)[0]

    def to_pandas(self) -> "pd.DataFrame":
        """The columns of results.csv, with values as they were and nothing escaped."""
        from ..files.frames import results_frame

        with self._opened() as (db, batch), db.transaction():
            return results_frame(outcomes.results(db, batch), outcomes.result_columns(db, batch))

    def export(self, path: PathLike, status: str | None = None) -> None:
        """Write the results as .csv, .tsv, .jsonl, .xlsx or .parquet."""
        with self._opened() as (db, batch):
            check_target(Path(path), "-o", batch.input_path)
            export_to(Path(path), db, batch, status and values.one_of(*outcomes.STATUSES)(status, "status"))
