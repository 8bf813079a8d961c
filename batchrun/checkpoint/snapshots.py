"""What rows have done in their workspaces."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from ..job.task_settings import WorkspaceKind
from .batches import GOOD, StoredBatch
from .database import Checkpoint

# After a row's last finished step, or at its end.
Stage = Literal["step", "outcome"]


class Snapshot(NamedTuple):
    """See the table `snapshots`."""

    kind: WorkspaceKind
    base: str | None
    content: bytes


class Kept(NamedTuple):
    """A row that has a patch or a folder among its batch's files."""

    row: int
    key: str
    finished_at: float
    is_committed: bool


PUT_SNAPSHOT = """INSERT OR REPLACE INTO snapshots (work_id, stage, run_id, kind, base, content)
    VALUES (?, ?, ?, ?, ?, ?)"""
FORGET_SNAPSHOT = "DELETE FROM snapshots WHERE work_id = ? AND stage = ?"
# A snapshot belongs to the outcome that was recorded with it, and not to a later one from `resolve`.
_WITH_RESULTS = """results r CROSS JOIN snapshots s ON s.work_id = r.work_id AND (
    (stage = 'outcome' AND s.run_id = r.run_id)
    OR (stage = 'answer' AND given_by NOT NULL AND work_status = 'pending'))"""
_OF_RESULTS = f"{_WITH_RESULTS} WHERE batch_id = :batch AND status != 'pending'"
_IS_GOOD = f"(work_status IN {GOOD} OR stage = 'answer')"
_KEPT = f"{_OF_RESULTS} AND {_IS_GOOD} AND kind = :kind AND length(content) > 0"


def after_last_step(db: Checkpoint, work_id: int) -> Snapshot | None:
    query = "SELECT kind, base, content FROM snapshots WHERE work_id = ? AND stage = 'step'"
    found = db.execute(query, (work_id,)).fetchone()
    return Snapshot(*found) if found else None


def of_outcome(db: Checkpoint, batch: StoredBatch, row: int) -> Snapshot | None:
    query = f"SELECT kind, base, content FROM {_OF_RESULTS} AND row = :row"
    found = db.execute(query, {"batch": batch.id, "row": row}).fetchone()
    return Snapshot(*found) if found else None


def kept(db: Checkpoint, batch: StoredBatch, row: int | None = None) -> Iterator[Kept]:
    """Of all rows, or of this one."""
    query = f"""SELECT row, key, coalesce(finished_at, (SELECT at FROM answered WHERE work_id = r.work_id)),
        kind = 'git' AND base IS NULL FROM {_KEPT}"""
    if row is not None:
        query += " AND row = :row"
    return map(Kept._make, db.execute(query, {"batch": batch.id, "kind": batch.workspace, "row": row}))


def keys_with_snapshots(db: Checkpoint, batch: StoredBatch) -> Iterator[str]:
    """Of the rows that may have had a patch or a folder at some time."""
    query = "SELECT key FROM items WHERE batch_id = ? AND work_id IN (SELECT work_id FROM snapshots)"
    return (key for (key,) in db.execute(query, (batch.id,)))


def from_other_commits(
    db: Checkpoint, batch: StoredBatch, commit: str
) -> Iterator[tuple[int, str, str, bytes]]:
    """The work, the row's JSON, the commit and the patch of each such good result."""
    query = f"""SELECT r.work_id, input, base, content FROM {_OF_RESULTS}
        AND status IN {GOOD} AND base != :commit"""
    return db.execute(query, {"batch": batch.id, "commit": commit})


def of_lineage(db: Checkpoint, lineage_id: int) -> Iterator[tuple[str, bytes]]:
    """The row's JSON and the patch of each good result in these batches, the oldest first."""
    query = f"""SELECT json_patch(input, coalesce(ignored, '{{}}')), content
        FROM {_WITH_RESULTS}
        WHERE batch_id IN (SELECT id FROM batches WHERE lineage_id = ?) AND status IN {GOOD} AND kind = 'git'
        GROUP BY r.work_id ORDER BY s.run_id"""
    return db.execute(query, (lineage_id,))


def carry(db: Checkpoint, answer_id: int, work_id: int) -> None:
    """For work that is about to get this answer. It will not run, so it takes what the row last made."""
    if db.has("SELECT 1 FROM answered WHERE work_id = ?", (work_id,)):
        return
    db.execute(FORGET_SNAPSHOT, (work_id, "answer"))
    db.execute(
        f"""INSERT INTO snapshots (work_id, stage, run_id, kind, base, content)
        SELECT ?2, 'answer', s.run_id, kind, base, content
        FROM answered a CROSS JOIN work w ON w.id = a.work_id CROSS JOIN snapshots s ON s.work_id = w.id
        WHERE answer_id = ?1
            AND (stage = 'answer' OR (stage = 'outcome' AND s.run_id = w.run_id AND w.status IN {GOOD}))
        ORDER BY s.run_id DESC, w.id DESC LIMIT 1""",
        (answer_id, work_id),
    )


def set_base(db: Checkpoint, work_id: int, commit: str | None) -> None:
    db.execute("UPDATE snapshots SET base = ? WHERE work_id = ? AND stage != 'step'", (commit, work_id))


def reopen(db: Checkpoint, batch: StoredBatch, work_id: int) -> None:
    """Its result no longer counts in this batch, and it starts again from the first attempt."""
    db.execute("UPDATE work SET attempts = 0 WHERE id = ?", (work_id,))
    db.execute(
        """UPDATE items SET outdated_run = (SELECT run_id FROM work WHERE id = work_id)
        WHERE batch_id = ? AND work_id = ?""",
        (batch.id, work_id),
    )
