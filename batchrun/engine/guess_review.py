"""Whether the guesses that a batch has from earlier audits still meet its job's target."""

from ..checkpoint import audits, batches
from ..checkpoint.audits import Standing
from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint
from ..feeds.cascade.audit import allowed_wrong

# With more new rows than this, and than this share of the guesses, a new audit of all should cost less.
_MANY_ROWS, _LARGE_SHARE = 100, 0.25


def reopen_unproven_guesses(db: Checkpoint, batch: StoredBatch) -> tuple[StoredBatch, list[str]]:
    standing = audits.standing(db, batch)
    if not (standing.guessed and (why := _why_not_to_keep(db, batch, standing))):
        return batch, []
    with db.transaction():
        audits.reopen_guesses(db, batch)
        batch = batches.update_batch(db, batch, reused=max(batch.reused - standing.guessed, 0))
    return batch, [reopening_note(standing, why)]


def reopening_note(standing: Standing, why: str) -> str:
    return f"Guessed rows are done again ({standing.guessed:,}), as {why}."


def why_unproven(standing: Standing, target: float | None, rows: int) -> str | None:
    """An audit's bound does not shrink when some of its rows leave the input, but the allowance does."""
    if not target:
        return "the job has no task.cascade"
    # Every row counts here, or else a late failure would cost another audit in each run.
    if standing.most_wrong > allowed_wrong(target, rows):
        return f"their audit does not prove {target * 100:g}% agreement for this batch"
    return None


def _why_not_to_keep(db: Checkpoint, batch: StoredBatch, standing: Standing) -> str | None:
    target = batch.cascade_target
    if why := why_unproven(standing, target, batch.layout.rows):
        return why
    assert target
    left = allowed_wrong(target, batch.layout.rows) - standing.most_wrong
    new_rows = 0 if audits.has_own_audit(db, batch) else audits.count_rows(db, batch).pending
    are_many = new_rows > max(_MANY_ROWS, _LARGE_SHARE * standing.guessed)
    if are_many and left < allowed_wrong(target, new_rows) / 2:
        return "their audit would leave no room to guess the new rows"
    return None
