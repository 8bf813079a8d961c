"""Which of a batch's rows go to its results table."""

from collections.abc import Iterator

from .. import jsontext
from ..events import EventKind
from .batches import StoredBatch
from .database import Checkpoint


def rows_in_hand(db: Checkpoint) -> Iterator[tuple[str, str]]:
    """The key and the JSON of each row that can run, whether it is stored yet or not."""
    yield from db.execute("SELECT key, input FROM input_rows WHERE occurrence IS NOT NULL")


def rows_left_out(db: Checkpoint, batch: StoredBatch) -> set[int]:
    """Those for whose key another row speaks: one that was not turned away, or one in a later batch."""
    query = """SELECT row FROM (
        SELECT row, row_number() OVER (PARTITION BY key ORDER BY occurrence IS NULL, row) AS nth
        FROM results WHERE batch_id = ?1
        AND key IN (SELECT key FROM results WHERE batch_id = ?1 AND occurrence IS NULL)
    ) WHERE nth > 1
    UNION ALL SELECT row FROM items WHERE batch_id = ?1 AND key IN (
        SELECT key FROM items WHERE work_id NOT IN (SELECT work_id FROM items WHERE batch_id = ?1)
        AND batch_id IN (SELECT id FROM batches WHERE used_at > ?2 AND results_table IS NOT NULL))"""
    return {row for (row,) in db.execute(query, (batch.id, batch.used_at))}


def withdrawn_outputs(db: Checkpoint, batch: StoredBatch, rows: list[int]) -> dict[int, str]:
    """By row, the last result that a person's word has done away with, such as their own answer."""
    query = """SELECT row, answer FROM items CROSS JOIN events USING (work_id)
        WHERE batch_id = ? AND row IN (SELECT value FROM json_each(?)) AND kind = ? AND answer NOT NULL
        ORDER BY events.id"""
    return dict(db.execute(query, (batch.id, jsontext.dumps(rows), EventKind.RESOLVE)))


def ended_since(db: Checkpoint, batch: StoredBatch, since: float, most: int) -> tuple[list[int], float]:
    """The rows that have got an outcome or an answer, and the time to ask from next.

    An index would slow every row, so this reads all work. It gives about the `most` that are oldest.
    """
    query = """SELECT row, at FROM (
        SELECT id, finished_at AS at FROM work WHERE finished_at > ?2
        UNION ALL SELECT work_id, at FROM answered WHERE at > ?2
    ) AS ended CROSS JOIN items INDEXED BY items_by_work ON work_id = ended.id
    WHERE batch_id = ?1 ORDER BY at LIMIT ?3"""
    found = db.execute(query, (batch.id, since, most)).fetchall()
    return [row for row, _ in found], found[-1][1] if found else since
