"""`approve`, `deny` and `resolve`: a person's word on rows, during a run or after it."""

import contextlib
import time
from collections.abc import Collection
from pathlib import Path

from .checkpoint import approvals, outcomes, resolutions
from .checkpoint.actions import ActionState
from .checkpoint.approvals import Question
from .checkpoint.batches import StoredBatch, find_batches, latest_batch, lineage_of
from .checkpoint.database import Checkpoint, open_checkpoint
from .checkpoint.folder import JobFolder
from .checkpoint.inbox import Inbox, Resolution, Ruling, Verdict
from .engine import mail
from .errors import JobLocked, UsageError
from .publish import publish
from .text import one_line, plural

# How long a run is given to take a verdict in, in seconds. It may be reading its input.
HANDOVER_TIME = 5.0
_ROWS_LISTED = 10
_BUSY = "The job is busy. The verdict is kept, and counts once a run has taken it in."


def decide(
    folder: JobFolder, batch: StoredBatch, keys: Collection[str], *, is_approved: bool, reason: str | None
) -> list[str]:
    """With no keys, it is for every row that waits. Returns what to say of it."""
    with open_checkpoint(folder.checkpoint) as db:
        chosen = _chosen(db, batch, keys)
    if not chosen:
        return [f"No row of batch {batch.name} needs approval."]
    verdict = Verdict(is_approved, reason, [(each.action_id, each.asked_at) for each in chosen])
    is_recorded = _deliver(folder, batch, Inbox(folder.path).put(verdict))
    word = ActionState.APPROVED if is_approved else ActionState.DENIED
    with open_checkpoint(folder.checkpoint) as db:
        missed = approvals.without_verdict(db, chosen, word) if is_recorded else []
    if missed:
        raise UsageError(
            f"{one_line(', '.join(each.key for each in missed), 200)} could not be {word}, as the run had "
            f"gone on with {'it' if len(missed) == 1 else 'them'}; `batchrun show KEY` tells how. "
            f"{plural(len(chosen) - len(missed), 'other row')} got the verdict."
        )
    notes = [f"{plural(len(chosen), 'row')} {word}."]
    notes += [one_line(f"{each.key}: {each.message}", 300) for each in chosen[:_ROWS_LISTED] if each.message]
    if not is_recorded:
        notes.append(_BUSY)
    return notes


def hand_in(folder: JobFolder, batch: StoredBatch, rulings: list[Ruling]) -> list[str]:
    """Have the rulings of `resolve` recorded, all in one transaction. Returns what more there is to say."""
    if not rulings:
        return []
    if not _deliver(folder, batch, Inbox(folder.path).put(Resolution(batch.name, rulings))):
        return [_BUSY]
    with open_checkpoint(folder.checkpoint) as db:
        now = {each.row: each for each in resolutions.targets(db, batch, "row", [r.row for r in rulings])}
    if missed := [
        now[each.row].key for each in rulings if not resolutions.has_taken_effect(each, now[each.row])
    ]:
        raise UsageError(
            f"{one_line(', '.join(missed), 200)} could not be resolved, as a run had gone on with "
            f"{'it' if len(missed) == 1 else 'them'}; `batchrun show KEY` tells how. "
            f"{plural(len(rulings) - len(missed), 'other row')} got the verdict."
        )
    return []


def _chosen(db: Checkpoint, batch: StoredBatch, keys: Collection[str]) -> list[Question]:
    questions = approvals.open_questions(db, batch)
    if not keys:
        return [each for each in questions if each.state == ActionState.ASKED]
    by_key = {each.key: each for each in questions}
    for key in keys:
        if key not in by_key:
            raise UsageError(f"Key {key!r} {_why_not(db, batch, key)}. Nothing was decided.")
    return [by_key[key] for key in dict.fromkeys(keys)]


def _why_not(db: Checkpoint, batch: StoredBatch, key: str) -> str:
    item = next((item for item in outcomes.results(db, batch) if item.key == key), None)
    if not item:
        return f"is not in batch {batch.name}; `batchrun failures` lists the rows that need approval"
    if item.error_type == "NeedsApproval":
        return f"has been asked about in another batch since; decide there, or resume {batch.name} first"
    if item.status == "skipped":
        return "is skipped, and needs no approval; to be asked again, use `batchrun retry --key`"
    state = f"has failed as {item.error_type}" if item.error_type else f"is {item.status}"
    return f"{state}, and needs no approval; `batchrun failures` lists the rows that do"


def _deliver(folder: JobFolder, batch: StoredBatch, message: Path) -> bool:
    """Wait for a run to take the message in, or do so here if there is none. False if time runs out."""
    deadline = time.monotonic() + HANDOVER_TIME
    while message.exists():
        with (
            contextlib.suppress(JobLocked),
            folder.locked(),
            open_checkpoint(folder.checkpoint, write=True) as db,
        ):
            mail.take_in(db)
            (batch,) = find_batches(db, id=batch.id)
            # The latest batch may have the same rows, and its files are the ones that people read.
            latest = latest_batch(db, lineage_of(db, batch).name)
            for each in [batch, latest] if latest and latest != batch else [batch]:
                publish(folder, db, each, outcomes.totals(db, each))
            break
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True
