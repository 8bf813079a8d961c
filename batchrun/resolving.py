"""`resolve`, during a run or after it."""

from .checkpoint import resolutions
from .checkpoint.batches import StoredBatch
from .checkpoint.database import open_checkpoint
from .checkpoint.folder import JobFolder
from .checkpoint.inbox import Resolution, Ruling
from .handover import BUSY_NOTE, hand_over, too_late


def hand_in(folder: JobFolder, batch: StoredBatch, rulings: list[Ruling]) -> list[str]:
    """Have them recorded, all in one transaction. Returns what more there is to say."""
    if not rulings:
        return []
    if not hand_over(folder, batch, Resolution(batch.name, rulings)):
        return [BUSY_NOTE]
    with open_checkpoint(folder.checkpoint) as db:
        now = {each.row: each for each in resolutions.targets(db, batch, "row", [r.row for r in rulings])}
    missed = [now[each.row].key for each in rulings if not resolutions.has_taken_effect(each, now[each.row])]
    if missed:
        raise too_late(missed, len(rulings), "resolved")
    return []
