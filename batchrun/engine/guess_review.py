"""Whether the guesses that a batch has from earlier audits still meet its job's target."""

from ..checkpoint import audits, batches
from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint
from ..feeds.cascade.audit import allowed_wrong
from ..text import plural


def reopen_unproven_guesses(db: Checkpoint, batch: StoredBatch) -> tuple[StoredBatch, list[str]]:
    """An audit bounds the wrong guesses of the batch that it was drawn for. A smaller one allows fewer."""
    guessed, most_wrong = audits.standing(db, batch)
    target = batch.cascade_target
    if not guessed or (target and most_wrong <= allowed_wrong(target, batch.layout.rows)):
        return batch, []
    with db.transaction():
        audits.reopen_guesses(db, batch)
        batch = batches.update_batch(db, batch, reused=max(batch.reused - guessed, 0))
    if target:
        why = f"their audit does not prove {target * 100:g}% agreement for this batch"
    else:
        why = "the job has no task.cascade"
    return batch, [f"{plural(guessed, 'row')} with a cascade's guess are done again, as {why}."]
