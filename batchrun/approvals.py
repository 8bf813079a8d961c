"""`approve` and `deny`, for actions that wait for a person, during a run or after it."""

from collections.abc import Collection

from .checkpoint import approvals
from .checkpoint.actions import ActionState
from .checkpoint.approvals import Question
from .checkpoint.batches import StoredBatch
from .checkpoint.database import Checkpoint, open_checkpoint
from .checkpoint.folder import JobFolder
from .checkpoint.inbox import Approval
from .checkpoint.search import results_with
from .errors import UsageError
from .handover import BUSY_NOTE, hand_over, too_late
from .text import one_line, plural

_ROWS_LISTED = 10


def approve_or_deny(
    folder: JobFolder, batch: StoredBatch, keys: Collection[str], *, is_approved: bool, reason: str | None
) -> list[str]:
    """With no keys, it is for every row that waits. Returns what to say of it."""
    with open_checkpoint(folder.checkpoint) as db:
        chosen = _chosen(db, batch, keys)
    if not chosen:
        return [f"No row of batch {batch.name} needs approval."]
    approval = Approval(is_approved, reason, [(each.action_id, each.asked_at) for each in chosen])
    is_recorded = hand_over(folder, batch, approval)
    state = ActionState.APPROVED if is_approved else ActionState.DENIED
    with open_checkpoint(folder.checkpoint) as db:
        missed = approvals.missed(db, chosen, state) if is_recorded else []
    if missed:
        raise too_late([each.key for each in missed], len(chosen), state)
    notes = [f"{plural(len(chosen), 'row')} {state}."]
    notes += [one_line(f"{each.key}: {each.message}", 300) for each in chosen[:_ROWS_LISTED] if each.message]
    if not is_recorded:
        notes.append(BUSY_NOTE)
    return notes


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
    item = results_with(db, batch, [key]).get(key)
    if not item:
        return f"is not in batch {batch.name}; `batchrun failures` lists the rows that need approval"
    if item.error_type == "NeedsApproval":
        return f"has been asked about in another batch since; decide there, or resume {batch.name} first"
    if item.status == "skipped":
        return "is skipped, and needs no approval; to be asked again, use `batchrun retry --key`"
    state = "is pending" if item.status == "pending" else "has a result"
    if item.error_type:
        state = f"has failed as {item.error_type}"
    return f"{state}, and needs no approval; `batchrun failures` lists the rows that do"
