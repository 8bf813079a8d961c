"""The items that a run is to do, read in pages so that memory stays flat."""

import sqlite3
import time
from array import array
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .. import jsontext
from ..errors import PERSON_TYPES
from .actions import ActionState, rows_with
from .batches import StoredBatch
from .database import Checkpoint
from .sampling import draw_sample

PAGE_ROWS = 512
PAGE_CHARACTERS = 4_000_000
# The fields of a QueuedItem after the first, from `results r` and `contents c`.
_ITEM = """row, work_id, key, r.input, content_id, digest, occurrence, status, work_status, attempts, deaths,
    deferrals, (SELECT fallback FROM work WHERE id = work_id), cost_usd, error_type"""


@dataclass(frozen=True)
class Selection:
    """By default, what is pending. Items must match every choice that is made."""

    failed: bool = False
    errors: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    fallbacks: bool = False
    # Row numbers, as chosen by an expression, a cause or an edited file.
    rows: tuple[int, ...] | None = None
    limit: int | None = None
    by_expression: bool = False
    # The size of a random sample of all the batch's rows, finished or not.
    sample: int | None = None

    @property
    def is_partial(self) -> bool:
        """Whether a run takes only part of what is pending."""
        return bool(self.is_picked or self.limit or self.sample)

    @property
    def is_picked(self) -> bool:
        return bool(self.errors or self.keys or self.fallbacks) or self.rows is not None

    @property
    def wants_fresh_answers(self) -> bool:
        return bool(self.keys or self.fallbacks or self.by_expression)

    @property
    def overruled(self) -> frozenset[str]:
        """The errors that wait for a person's word, and that this selection gives it for."""
        return PERSON_TYPES if self.keys else PERSON_TYPES.intersection(self.errors)

    def _condition(self) -> str:
        may_run = "coalesce(error_type, '') NOT IN (SELECT value FROM json_each(:waiting))"
        if self.is_picked:
            choices = [
                (self.errors, "status = 'failed' AND error_type IN (SELECT value FROM json_each(:errors))"),
                (self.keys, "key IN (SELECT value FROM json_each(:keys))"),
                (self.fallbacks, "fallback IS NOT NULL"),
                (self.rows is not None, "row IN (SELECT value FROM json_each(:rows))"),
            ]
            conditions = (condition for chosen, condition in choices if chosen)
            return " AND ".join([may_run, "given_by IS NULL", *conditions])
        if self.failed:
            return f"status = 'pending' OR (status = 'failed' AND {may_run})"
        return "status = 'pending'"


class QueuedItem(NamedTuple):
    position: int
    row: int
    work_id: int
    key: str
    input: str
    content_id: int
    digest: bytes
    occurrence: int
    # In this batch, and of the work itself: they differ where an earlier outcome is to be replaced.
    status: str
    work_status: str
    attempts: int
    deaths: int
    deferrals: int
    fallback: str | None
    cost_usd: float | None
    # Of a failure that stands in this batch.
    error_type: str | None


class Queue:
    def __init__(
        self, db: Checkpoint, batch: StoredBatch, selection: Selection, read_columns: Collection[str]
    ) -> None:
        """`read_columns` are those that the task reads, for drawing a sample."""
        sampled = draw_sample(db, batch.layout, selection.sample, read_columns) if selection.sample else None
        self._db, self.batch_id = db, batch.id
        self._page: deque[QueuedItem] = deque()
        self._read_to = 0
        with db.transaction():
            db.execute("DROP TABLE IF EXISTS temp.queue")
            db.execute(
                "CREATE TEMP TABLE queue (position INTEGER PRIMARY KEY AUTOINCREMENT, queued_row INTEGER)"
            )
            self.size = self.remaining = db.execute(
                f"""INSERT INTO queue (queued_row) SELECT row FROM results
                WHERE batch_id = :batch AND occurrence IS NOT NULL AND ({selection._condition()})
                AND (:sampled IS NULL OR row IN (SELECT value FROM json_each(:sampled)))
                ORDER BY deferrals, row LIMIT :limit""",
                {
                    "batch": batch.id,
                    "errors": jsontext.dumps(selection.errors),
                    "keys": jsontext.dumps(selection.keys),
                    "rows": jsontext.dumps(selection.rows),
                    "waiting": jsontext.dumps(sorted(PERSON_TYPES - selection.overruled)),
                    "sampled": None if sampled is None else jsontext.dumps(sampled),
                    "limit": selection.limit or -1,
                },
            ).rowcount

    def skip_stale(self, read_before: float, run_id: int, reason: str) -> None:
        """Leave out the rows that no batch has read since then. A good result stands, and so does a doubt."""
        stale = f"""SELECT position, work_id FROM queue JOIN results ON batch_id = :batch AND row = queued_row
            WHERE work_id NOT IN (
                SELECT work_id FROM batches CROSS JOIN items ON batch_id = batches.id
                WHERE created_at >= :cutoff)
            AND work_id NOT IN (SELECT work_id FROM submitted)
            AND row NOT IN ({rows_with(ActionState.INTENDED)})"""
        values = {
            "batch": self.batch_id,
            "cutoff": read_before,
            "run": run_id,
            "reason": reason,
            "now": time.time(),
        }
        with self._db.transaction():
            self._db.execute(
                f"""UPDATE work SET status = 'skipped', error_type = 'Skip', error = :reason, step = 'input',
                    provisional = 1, run_id = :run, finished_at = :now, failing_since = NULL
                WHERE output IS NULL AND id IN (SELECT work_id FROM ({stale}))""",
                values,
            )
            dropped = self._db.execute(
                f"DELETE FROM queue WHERE position IN (SELECT position FROM ({stale}))", values
            )
        self.size = self.remaining = self.size - dropped.rowcount

    def hand_over(self) -> Sequence[int]:
        """Empty the queue, for someone who will put rows back when it is their time."""
        with self._db.transaction():
            rows = array(
                "q", (row for (row,) in self._db.execute("SELECT queued_row FROM queue ORDER BY position"))
            )
            self._db.execute("DELETE FROM queue")
        self.remaining = 0
        return rows

    def add(self, rows: Collection[int]) -> None:
        with self._db.transaction():
            self._db.executemany("INSERT INTO queue (queued_row) VALUES (?)", zip(rows))
        self.remaining += len(rows)

    def drop(self, work_ids: Collection[int]) -> int:
        """Take out the rows that have this work and are still to come. Returns how many there were."""
        settled = set(work_ids)
        page = deque(queued for queued in self._page if queued.work_id not in settled)
        with self._db.transaction():
            unread = self._db.execute(
                """DELETE FROM queue WHERE position > ? AND queued_row IN (
                    SELECT row FROM items INDEXED BY items_by_work
                    WHERE batch_id = ? AND work_id IN (SELECT value FROM json_each(?)))""",
                (self._read_to, self.batch_id, jsontext.dumps(list(settled))),
            )
        dropped, self._page = unread.rowcount + len(self._page) - len(page), page
        self.remaining -= dropped
        return dropped

    def rows_left_out(self, work_ids: Collection[int]) -> list[int]:
        """The rows of the batch that have this work, and that are not still to come from the queue."""
        found = self._db.execute(
            """SELECT row FROM items WHERE batch_id = ? AND work_id IN (SELECT value FROM json_each(?))
            AND row NOT IN (SELECT queued_row FROM queue WHERE position > ?) ORDER BY row""",
            (self.batch_id, jsontext.dumps(list(work_ids)), self._read_to),
        )
        in_page = {queued.row for queued in self._page}
        return [row for (row,) in found if row not in in_page]

    def add_in_front(self, rows: Sequence[int]) -> None:
        """As many as a page holds go right behind the row that is next. The others go last."""
        if not self.remaining:
            self.add(rows)
            return
        position = self.peek().position
        (last,) = self._db.execute("SELECT coalesce(max(position), 0) FROM queue").fetchone()
        self.add(rows)
        moved = self._read(f"AND position > {last:d} ORDER BY position", PAGE_ROWS)
        with self._db.transaction():
            self._db.executemany("DELETE FROM queue WHERE position = ?", [(each.position,) for each in moved])
        for queued in reversed(moved):
            self._page.insert(1, queued._replace(position=position))

    def peek(self) -> QueuedItem:
        """The one that `take` would give."""
        if not self._page:
            self._page = self._read("ORDER BY position", PAGE_ROWS)
            self._read_to = self._page[-1].position
        return self._page[0]

    def take(self) -> QueuedItem:
        if not self._page:
            self.peek()
        self.remaining -= 1
        return self._page.popleft()

    def take_far(self) -> QueuedItem:
        """One from the far end: a stretch of bad rows must not pass for an outage."""
        if far := self._read("AND deferrals = 0 ORDER BY position DESC", 1):
            with self._db.transaction():
                self._db.execute("DELETE FROM queue WHERE position = ?", (far[0].position,))
        elif self._page and not self._page[-1].deferrals:
            far = self._page
        else:
            return self.take()
        self.remaining -= 1
        return far.pop()

    def defer_the_rest(self) -> None:
        """Count a stop against the rows left in the queue that an earlier run stopped over.

        Otherwise they would take turns, a few in each run, and hold the job up for many runs.
        """
        taken_to = self._page[0].position - 1 if self._page else self._read_to
        with self._db.transaction():
            self._db.execute(
                """UPDATE work SET deferrals = deferrals + 1
                WHERE deferrals > 0 AND status = 'pending' AND id IN (
                    SELECT work_id FROM queue CROSS JOIN items ON batch_id = ? AND row = queued_row
                    WHERE position > ?)""",
                (self.batch_id, taken_to),
            )

    def _read(self, order: str, most: int) -> deque[QueuedItem]:
        cursor = self._db.execute(
            f"""SELECT position, {_ITEM} FROM queue CROSS JOIN results r ON batch_id = ? AND row = queued_row
            CROSS JOIN contents c ON c.id = content_id WHERE position > ? {order} LIMIT ?""",
            (self.batch_id, self._read_to, most),
        )
        return deque(_page(cursor))


def pages_of(db: Checkpoint, batch: StoredBatch, rows: Sequence[int]) -> Iterator[list[QueuedItem]]:
    """These rows, in their order, apart from any queue."""
    start = 0
    while some := list(rows[start : start + 4 * PAGE_ROWS]):
        cursor = db.execute(
            f"""SELECT 0, {_ITEM} FROM (SELECT value AS wanted FROM json_each(?))
            CROSS JOIN results r ON batch_id = ? AND row = wanted
            CROSS JOIN contents c ON c.id = content_id""",
            (jsontext.dumps(some), batch.id),
        )
        yield (page := _page(cursor))
        start += len(page)


def _page(cursor: sqlite3.Cursor) -> list[QueuedItem]:
    page, size = [], 0
    for item in map(QueuedItem._make, cursor):
        page.append(item)
        if (size := size + len(item.input)) > PAGE_CHARACTERS:
            break
    cursor.close()
    return page
