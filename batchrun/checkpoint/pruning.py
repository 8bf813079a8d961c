"""Delete old batches, and whatever no later run could use."""

from collections.abc import Sequence

from .. import jsontext
from .batches import StoredBatch
from .database import Checkpoint

_CHOSEN = "(SELECT value FROM json_each(:batches))"
_UNSEEN = "(SELECT id FROM temp.unseen)"
# A reply goes with the work that last used it, unless a row that is still to run may want it.
# One that `compare` has paid for is kept for as long as a batch of its age would be.
_USELESS_CALL = """work_id IS NULL
    AND key NOT IN (SELECT key FROM results WHERE status IN ('pending', 'failed'))
    AND run_id NOT IN (SELECT id FROM runs WHERE command = 'compare' AND started_at >= :cutoff)"""
_DELETIONS = (
    "DELETE FROM events WHERE work_id IS NULL AND run_id IN (SELECT id FROM runs WHERE batch_id IN "
    f"{_CHOSEN})",
    # Runs stay: outcomes refer to them, and their ids must not be given out again.
    f"UPDATE runs SET batch_id = NULL WHERE batch_id IN {_CHOSEN}",
    f"""UPDATE work SET pruned_key = key FROM items
        WHERE batch_id IN {_CHOSEN} AND work_id = work.id AND pruned_key IS NOT key""",
    f"DELETE FROM items WHERE batch_id IN {_CHOSEN}",
    f"""DELETE FROM guesses WHERE audit_id IN (
        SELECT id FROM audits WHERE batch_id IN {_CHOSEN} AND NOT is_over)""",
    f"UPDATE audits SET batch_id = NULL WHERE batch_id IN {_CHOSEN}",
    f"DELETE FROM batches WHERE id IN {_CHOSEN}",
    "CREATE TEMP TABLE unseen AS SELECT id FROM work WHERE id NOT IN (SELECT work_id FROM items)",
    # No other batch can use the replies of a --batch NAME.
    """DELETE FROM calls WHERE work_id IN (SELECT work.id FROM work JOIN lineages l ON l.id = lineage_id
        WHERE l.name NOT IN (SELECT lineages.name FROM batches JOIN lineages ON lineages.id = lineage_id))""",
    # A row may come back in a later input, and then finds its outcome or its steps.
    f"""DELETE FROM work WHERE id IN {_UNSEEN}
        AND id NOT IN (SELECT work_id FROM submitted)
        AND (occurrence IS NULL OR lineage_id NOT IN (SELECT lineage_id FROM batches)
            OR ((status = 'pending' OR provisional)
                AND NOT EXISTS (SELECT 1 FROM steps WHERE work_id = work.id)))""",
    # The ids of deleted work may be given out again.
    f"UPDATE actions SET work_id = NULL WHERE work_id IN {_UNSEEN} AND work_id NOT IN (SELECT id FROM work)",
    "DELETE FROM answered WHERE work_id NOT IN (SELECT id FROM work)",
    "DELETE FROM guesses WHERE work_id NOT IN (SELECT id FROM work)",
    "DELETE FROM snapshots WHERE work_id NOT IN (SELECT id FROM work)",
    "UPDATE calls SET work_id = NULL WHERE work_id NOT IN (SELECT id FROM work)",
    f"DELETE FROM calls WHERE {_USELESS_CALL}",
    """DELETE FROM identities WHERE id NOT IN (SELECT identity_id FROM actions)
        AND content_id NOT IN (SELECT content_id FROM work)""",
    f"""DELETE FROM steps WHERE work_id IN {_UNSEEN} AND NOT EXISTS (
        SELECT 1 FROM work WHERE id = work_id
        AND (output IS NULL OR fallback IS NOT NULL OR steps.kind = 'step'))""",
    f"DELETE FROM events WHERE work_id IN {_UNSEEN}",
    """DELETE FROM contents WHERE id NOT IN (SELECT content_id FROM work
        UNION ALL SELECT content_id FROM answers
        UNION ALL SELECT content_id FROM fixes UNION ALL SELECT content_id FROM identities)""",
    "DELETE FROM lineages WHERE id NOT IN (SELECT lineage_id FROM batches UNION SELECT lineage_id FROM work)",
    "DROP TABLE temp.unseen",
)


def doubts_in(db: Checkpoint, batch: StoredBatch) -> set[int]:
    """The work that may or may not have acted, or that a provider has yet to answer."""
    query = """SELECT work_id FROM results WHERE batch_id = ? AND (work_id IN (SELECT work_id FROM submitted)
        OR (status IN ('pending', 'failed')
            AND work_id IN (SELECT work_id FROM actions WHERE state = 'intended')))"""
    return {work_id for (work_id,) in db.execute(query, (batch.id,))}


def has_useless_calls(db: Checkpoint, cutoff: float) -> bool:
    return db.has(f"SELECT 1 FROM calls WHERE {_USELESS_CALL}", {"cutoff": cutoff})


def delete_batches(db: Checkpoint, batches: Sequence[StoredBatch], cutoff: float) -> None:
    values = {"batches": jsontext.dumps([batch.id for batch in batches]), "cutoff": cutoff}
    with db.transaction():
        for statement in _DELETIONS:
            db.execute(statement, values)
    db.execute("VACUUM")
    db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
