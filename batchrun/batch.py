"""A batch, as the library hands it out."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from .checkpoint import outcomes
from .checkpoint.batches import StoredBatch, find_batches
from .checkpoint.database import Checkpoint, open_checkpoint
from .checkpoint.folder import FRAME_SHAPE, JobFolder
from .errors import WriteError
from .events import STATUSES
from .exports import StoredResults, export_to
from .job import values
from .job.load import JobSource
from .job.locations import given_location, is_stored_url
from .review.picking import rows_to_export
from .review.summary import Summary
from .review.targets import check_target, stored_files

if TYPE_CHECKING:
    import pandas as pd

PathLike = str | os.PathLike[str]


class Batch:
    """A batch as it stood when this was returned. Its rows are read from the checkpoint on demand."""

    def __init__(
        self, folder: JobFolder, summary: Summary, source: JobSource | None = None, notes: Sequence[str] = ()
    ) -> None:
        self._folder, self._source = folder, source
        # The DataFrame that was the input, where this program gave one.
        self._frame: pd.DataFrame | None = None
        # What the run had to say besides its outcomes, such as the cells that an edited file changed.
        self.notes = list(notes)
        # What the run has found that is worth an alert, a sentence each.
        self.news: list[str] = []
        self.summary = summary
        self.id: str = summary["batch"]
        self.job: str = summary["job"]
        self.state: str = summary["state"]
        self.stop_reason: str | None = summary["stop_reason"]
        self.counts: dict[str, int] = summary["counts"]
        # A URL is no path, and so is only in the summary.
        self.files = {name: Path(path) for name, path in summary["files"].items() if not is_stored_url(path)}

    def __repr__(self) -> str:
        return f"<Batch {self.job}/{self.id} {self.state} {self.counts}>"

    @contextmanager
    def _opened(self) -> Iterator[tuple[Checkpoint, StoredBatch]]:
        with open_checkpoint(self._folder.checkpoint) as db:
            yield db, find_batches(db, name=self.id)[0]

    @property
    def _shape_file(self) -> Path:
        return self._folder.path / self.id / FRAME_SHAPE

    def _remember(self, frame: pd.DataFrame | None) -> None:
        """The same rows are the same batch, whether they come with another index or with none."""
        if frame is None:
            with suppress(OSError):
                self._shape_file.unlink()
            return
        from .sinks.frames import save_shape

        self._frame = frame
        # The run has reported a disk that is full, and this object has the frame itself.
        with suppress(WriteError):
            save_shape(self._shape_file, frame)

    def to_pandas(self) -> pd.DataFrame:
        """The columns of results.csv, with nothing escaped. A DataFrame's index and dtypes come back."""
        from .sinks.frames import results_frame

        with self._opened() as (db, batch), db.transaction():
            if batch.explode:  # Its lines no longer pair with the input's index.
                return results_frame(StoredResults(db, batch).as_written(), None, None)
            frame = self._frame
            if frame is not None and outcomes.has_fixes(db):  # The stored cells have a person's edits.
                frame = frame[[]]
            return results_frame(StoredResults(db, batch), self._shape_file, frame)

    def score(self, gold: str, field: str | None = None) -> dict[str, Any]:
        """How many answers match the column `gold`, as `batchrun score --json` gives it."""
        from .review.score_batch import score_of
        from .review.score_gold import Gold, remember

        column = values.check(values.Text, gold, "gold")
        field = None if field is None else values.check(values.Text, field, "field")
        with self._opened() as (db, batch):
            found = score_of(db, batch, Gold(column, field))
        remember(self._folder, Gold(found.gold, field))
        return found.as_json()

    def export(
        self, path: PathLike, status: str | None = None, *, where: str | None = None, exact: bool = False
    ) -> None:
        """Write the results as .csv, .tsv, .jsonl, .xlsx or .parquet. `where` picks rows for review."""
        with self._opened() as (db, batch):
            check_target(target := given_location(path, "-o"), "-o", stored_files(db, batch))
            batch = dataclasses.replace(batch, is_exact=exact or batch.is_exact)
            status = values.check(Literal[STATUSES], status, "status") if status else None
            export_to(target, db, batch, status, rows_to_export(db, batch, where))
