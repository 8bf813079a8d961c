"""Rows that a person has edited."""

from .batches import StoredBatch
from .database import Checkpoint


def fix_row(db: Checkpoint, batch: StoredBatch, row: int, fixed: str) -> int:
    """From now on the row is run and shown like this, in every batch. Returns its work."""
    query = "SELECT work_id, content_id, occurrence FROM results WHERE batch_id = ? AND row = ?"
    work_id, content_id, occurrence = db.execute(query, (batch.id, row)).fetchone()
    if occurrence is None:  # it was turned away as it was read, and so has no work yet
        query = "SELECT count(*) FROM results WHERE batch_id = ? AND content_id = ? AND row <= ?"
        (occurrence,) = db.execute(query, (batch.id, content_id, row)).fetchone()
        (work_id,) = db.execute(
            """INSERT INTO work (lineage_id, content_id, occurrence) VALUES (?, ?, ?)
            ON CONFLICT DO UPDATE SET occurrence = occurrence RETURNING id""",
            (batch.lineage_id, content_id, occurrence),
        ).fetchone()
        db.execute("UPDATE items SET work_id = ? WHERE batch_id = ? AND row = ?", (work_id, batch.id, row))
    db.execute("INSERT OR REPLACE INTO fixes VALUES (?, ?, ?)", (content_id, occurrence, fixed))
    # Steps taken for the row as it was do not hold.
    db.execute("DELETE FROM steps WHERE work_id = ?", (work_id,))
    db.execute("DELETE FROM submitted WHERE work_id = ?", (work_id,))
    return int(work_id)


def show_fixes(db: Checkpoint, batch: StoredBatch) -> None:
    """In every batch that shares the work, so that no result stands beside a row it was not made from."""
    db.execute(
        """UPDATE items SET input = fixes.input FROM fixes JOIN work USING (content_id, occurrence)
        WHERE work.id = items.work_id AND lineage_id = ?""",
        (batch.lineage_id,),
    )
