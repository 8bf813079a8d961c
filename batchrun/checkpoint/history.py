"""Questions that people ask of a checkpoint."""

from collections.abc import Iterator
from typing import Any

from sqlite_utils import Database

from .batches import StoredBatch, work_key
from .database import Checkpoint

Record = dict[str, Any]


class History:
    def __init__(self, checkpoint: Checkpoint, batch: StoredBatch) -> None:
        self._db = Database(checkpoint, execute_plugins=False)
        self._batch_id, self._lineage_id = batch.id, batch.lineage_id
        self._job = checkpoint.path.parent.name

    def items(self, key: str) -> list[Record]:
        """More than one only where the input repeats a key."""
        return list(self._db["results"].rows_where("batch_id = ? AND key = ?", [self._batch_id, key], "row"))

    def row(self, number: int) -> list[Record]:
        return list(self._db["results"].rows_where("batch_id = ? AND row = ?", [self._batch_id, number]))

    def touched_items(self) -> list[Record]:
        """Those that a run has worked on."""
        where = (
            "batch_id = ? AND occurrence IS NOT NULL AND (status != 'pending' OR work_id IN "
            "(SELECT work_id FROM events))"
        )
        return list(self._db["results"].rows_where(where, [self._batch_id], "row"))

    def events(self, item: Record) -> list[Record]:
        return list(self._db["events"].rows_where("work_id = ?", [item["work_id"]], "id"))

    def work_key(self, item: Record) -> str:
        lineage = self._db.table("lineages").get(self._lineage_id)
        digest = self._db.table("contents").get(item["content_id"])["digest"]
        return work_key((self._job, lineage["name"]), digest, item["occurrence"])

    def steps(self, item: Record) -> list[Record]:
        return list(
            self._db["steps"].rows_where(
                "work_id = ? OR work_key = ?", [item["work_id"], self.work_key(item)], "+id"
            )
        )

    def failures(self) -> Iterator[Record]:
        where = "batch_id = ? AND status = 'failed'"
        select = "key, row, error_type, error, provisional AS retryable, attempts"
        return self._db["results"].rows_where(where, [self._batch_id], "row", select)
