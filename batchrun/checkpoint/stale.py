"""Failures and skips that no longer hold, so that their rows are to run again."""

from typing import NamedTuple

from ..errors import PERSON_TYPES
from .actions import ActionState, rows_with
from .batches import StoredBatch
from .database import Checkpoint


class Today(NamedTuple):
    """What an outcome is held against."""

    version: str
    on_change: str
    approval_rules: str


# A condition on work `w` and its row `s`. What a person was asked may have been answered in another batch,
# or by a new `on_change` or `approve`. Any other failure or skip is its task's, unless a person or the input
# gave it; but one that a run has stopped over may be an outage's.
STALE = f"""w.status IN ('failed', 'skipped') AND w.step != 'input' AND CASE w.error_type
    WHEN 'InDoubt' THEN s.row NOT IN ({rows_with(ActionState.INTENDED)})
    WHEN 'Repeat' THEN :on_change != 'ask' OR s.row NOT IN ({rows_with(ActionState.HELD)})
    WHEN 'NeedsApproval' THEN w.version != :version OR NOT EXISTS (
        SELECT 1 FROM actions WHERE work_id = w.id AND state = 'asked' AND approval_rules = :approval_rules)
    ELSE (w.version != :version OR w.deferrals > 0)
        AND w.run_id NOT IN (SELECT id FROM runs WHERE command = 'resolve') END"""
_STALE_ITEMS = f"""SELECT s.row, w.run_id, w.error_type FROM items s CROSS JOIN work w ON w.id = work_id
    WHERE batch_id = :batch AND outdated_run IS NOT w.run_id AND {STALE}"""


def has_stale(db: Checkpoint, batch: StoredBatch, today: Today) -> bool:
    can_have = db.has(
        """SELECT 1 FROM tasks WHERE version != ? UNION ALL SELECT 1 FROM links
        UNION ALL SELECT 1 FROM events WHERE kind = 'outage'""",
        (today.version,),
    )
    return can_have and db.has(_STALE_ITEMS, {"batch": batch.id, **today._asdict()})


def reopen_stale(db: Checkpoint, batch: StoredBatch, today: Today, *, only_questions: bool) -> None:
    """They are pending in this batch from now on. `only_questions` is for the rows that needed a person."""
    if has_stale(db, batch, today):
        db.execute(
            f"""UPDATE items SET outdated_run = stale.run_id FROM ({_STALE_ITEMS}) AS stale
            WHERE items.batch_id = :batch AND items.row = stale.row
            AND (error_type IN {tuple(sorted(PERSON_TYPES))} OR NOT :only_questions)""",
            {"batch": batch.id, "only_questions": only_questions, **today._asdict()},
        )
