"""The actions that wait for approval, and the approvals and denials that they get."""

import time
from collections.abc import Collection
from typing import NamedTuple

from .. import jsontext
from ..events import EventKind
from .actions import ActionState
from .batches import StoredBatch
from .database import Checkpoint
from .inbox import Approval

# A condition on an action `a` and its work `w`. A person may change their mind until the row has gone on.
_IS_OPEN = """w.id NOT IN (SELECT work_id FROM answered) AND CASE a.state
    WHEN 'asked' THEN w.error_type = 'NeedsApproval'
    ELSE a.state IN ('approved', 'denied') AND w.status = 'pending' END"""


class Question(NamedTuple):
    key: str
    step: str
    # What would be done; None once it has been answered.
    message: str | None
    state: str
    action_id: int
    asked_at: float


def open_questions(db: Checkpoint, batch: StoredBatch) -> list[Question]:
    """The latest of each row, in the input's order."""
    query = f"""SELECT key, label, w.error, a.state, a.id, max(a.at)
        FROM actions a CROSS JOIN work w ON w.id = a.work_id
        CROSS JOIN items i INDEXED BY items_by_work ON i.work_id = w.id AND batch_id = ?
        WHERE {_IS_OPEN} GROUP BY i.row ORDER BY i.row"""
    return list(map(Question._make, db.execute(query, (batch.id,))))


def count_waiting(db: Checkpoint, batch: StoredBatch) -> int:
    query = "SELECT count(*) FROM results WHERE batch_id = ? AND error_type = 'NeedsApproval'"
    return int(db.execute(query, (batch.id,)).fetchone()[0])


def record(db: Checkpoint, approval: Approval, running: Collection[int]) -> list[int]:
    """Returns the work that was waiting, and is now pending. Work that is `running` is left as it is."""
    state = ActionState.APPROVED if approval.is_approved else ActionState.DENIED
    said = f"{state} by a person" + (f": {approval.reason}" if approval.reason else "")
    reopened = []
    for action_id, asked_at in approval.questions:
        found = db.execute(
            f"""SELECT w.id, w.status, w.run_id, label FROM actions a CROSS JOIN work w ON w.id = work_id
            WHERE a.id = ? AND a.at = ? AND a.state != ? AND {_IS_OPEN}""",
            (action_id, asked_at, state),
        ).fetchone()
        if not found or found[0] in running:
            continue
        work_id, status, run_id, label = found
        db.execute(
            "UPDATE actions SET state = ?, reason = ? WHERE id = ?", (state, approval.reason, action_id)
        )
        # It goes with the run that asked. A run of its own would pass for one that has reported failures.
        db.execute(
            """INSERT INTO events (run_id, work_id, key, at, kind, step, action)
            VALUES (?1, ?2, (SELECT key FROM items WHERE work_id = ?2), ?3, ?4, ?5, ?6)""",
            (run_id, work_id, time.time(), EventKind.APPROVAL, label, said),
        )
        if status == "failed":
            reopened.append(work_id)
    _reopen(db, reopened)
    return reopened


def _reopen(db: Checkpoint, work_ids: list[int]) -> None:
    """Such rows go on as they would after a kill, with all their steps."""
    chosen, values = "(SELECT value FROM json_each(?))", (jsontext.dumps(work_ids),)
    db.execute(
        f"""UPDATE work SET status = 'pending', error_type = NULL, error = NULL, step = NULL,
            failing_since = NULL WHERE id IN {chosen}""",
        values,
    )
    db.execute(
        f"""UPDATE batches SET state = 'partial'
        WHERE state = 'complete' AND id IN (SELECT batch_id FROM items WHERE work_id IN {chosen})""",
        values,
    )


def missed(db: Checkpoint, questions: Collection[Question], wanted: ActionState) -> list[Question]:
    """Those that an approval or a denial has come too late for."""
    query = "SELECT id, at FROM actions WHERE state = ? AND id IN (SELECT value FROM json_each(?))"
    ids = jsontext.dumps([each.action_id for each in questions])

    def now_in(state: ActionState) -> set[tuple[int, float]]:
        return set(db.execute(query, (state, ids)))

    if wanted is ActionState.DENIED:
        denied = now_in(wanted)
        return [each for each in questions if (each.action_id, each.asked_at) not in denied]
    # A run may have used an approval already, and then its action is in a later state.
    unapproved = now_in(ActionState.ASKED) | now_in(ActionState.DENIED)
    return [each for each in questions if (each.action_id, each.asked_at) in unapproved]
