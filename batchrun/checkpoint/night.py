"""What one run has added to its batch, to tell a bad night from a quiet one."""

from typing import NamedTuple

from ..errors import PERSON_TYPES
from .batches import StoredBatch
from .database import Checkpoint


class Night(NamedTuple):
    results: int
    fallbacks: int
    failed: int
    skipped: int
    # These two are of the whole batch: an example, and the rows that wait for a person, by error type.
    skip_reason: str | None
    waiting: dict[str, int]


def night_of(db: Checkpoint, batch: StoredBatch, run_id: int) -> Night:
    # A row that is turned away as it is read gets new work in every batch, so only its first counts.
    results, fallbacks, failed, skipped, reason = db.execute(
        """SELECT count(*) FILTER (WHERE is_new AND status IN ('succeeded', 'retried')),
            count(fallback) FILTER (WHERE is_new),
            count(*) FILTER (WHERE is_new AND status = 'failed'),
            count(*) FILTER (WHERE is_new AND status = 'skipped'),
            max(error) FILTER (WHERE status = 'skipped')
        FROM (SELECT status, fallback, error, run_id = :run AND (occurrence IS NOT NULL OR NOT EXISTS (
                SELECT 1 FROM work earlier WHERE lineage_id = :lineage AND earlier.content_id = r.content_id
                    AND earlier.id < r.work_id)) AS is_new
            FROM results r WHERE batch_id = :batch)""",
        {"run": run_id, "lineage": batch.lineage_id, "batch": batch.id},
    ).fetchone()
    waiting = db.execute(
        f"""SELECT error_type, count(*) FROM results
        WHERE batch_id = ? AND status = 'failed' AND error_type IN {tuple(PERSON_TYPES)} GROUP BY 1""",
        (batch.id,),
    )
    return Night(results, fallbacks, failed, skipped, reason, dict(waiting))
