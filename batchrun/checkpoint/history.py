"""Questions that people ask of a checkpoint."""

from collections.abc import Iterator, Sequence
from typing import Any

from sqlite_utils import Database

from .. import jsontext
from . import answers
from .batches import StoredBatch
from .database import Checkpoint
from .snapshots import Snapshot, of_outcome
from .versions import TaskFacts, task_facts

Record = dict[str, Any]


class History:
    def __init__(self, checkpoint: Checkpoint, batch: StoredBatch) -> None:
        self._db = Database(checkpoint, execute_plugins=False)
        self._batch, self._batch_id = batch, batch.id
        self._checkpoint = checkpoint
        self._tasks = task_facts(checkpoint)
        self._has_actions = checkpoint.has("SELECT 1 FROM actions")

    def items(self, key: str) -> list[Record]:
        """More than one only where the input repeats a key."""
        return list(self._db["results"].rows_where("batch_id = ? AND key = ?", [self._batch_id, key], "row"))

    def row(self, number: int) -> list[Record]:
        return list(self._db["results"].rows_where("batch_id = ? AND row = ?", [self._batch_id, number]))

    def rows(self, numbers: Sequence[int]) -> list[Record]:
        where = "batch_id = ? AND row IN (SELECT value FROM json_each(?))"
        return list(self._db["results"].rows_where(where, [self._batch_id, jsontext.dumps(numbers)], "row"))

    def touched_items(self) -> list[Record]:
        """Those that a run has worked on."""
        where = (
            "batch_id = ? AND occurrence IS NOT NULL AND (status != 'pending' OR work_id IN "
            "(SELECT work_id FROM events))"
        )
        return list(self._db["results"].rows_where(where, [self._batch_id], "row"))

    def events(self, item: Record) -> list[Record]:
        return list(self._db["events"].rows_where("work_id = ?", [item["work_id"]], "id"))

    def steps(self, item: Record) -> list[Record]:
        return list(self._db["steps"].rows_where("work_id = ?", [item["work_id"]], "+id"))

    def actions(self, item: Record) -> list[Record]:
        """Also those that the row took before it was edited, or under an earlier task."""
        if not self._has_actions:
            return []
        if self._batch.layout.key_column is None:
            same_row = "content_id = :content_id AND occurrence = :occurrence"
        else:
            same_row = "key = :key"
        where = f"""identity_id IN (
            SELECT identity_id FROM actions WHERE work_id = :work_id
            UNION SELECT id FROM identities
            WHERE scope = (SELECT name FROM lineages WHERE id = :lineage) AND {same_row})"""
        return list(self._db["actions"].rows_where(where, item | {"lineage": self._batch.lineage_id}, "+id"))

    def snapshot(self, item: Record) -> Snapshot | None:
        """Of its workspace, as it ended."""
        return of_outcome(self._checkpoint, self._batch, item["row"])

    def replaced_output(self, item: Record) -> str | None:
        return answers.replaced_output(self._checkpoint, item["work_id"])

    def task(self, item: Record) -> TaskFacts | None:
        """The one that gave the item's outcome."""
        return self._tasks.get(item["version"]) if item["status"] != "pending" else None

    def failures(self) -> Iterator[Record]:
        where = "batch_id = ? AND status = 'failed'"
        select = "key, row, error_type, error, provisional AS retryable, attempts"
        return self._db["results"].rows_where(where, [self._batch_id], "row", select)
