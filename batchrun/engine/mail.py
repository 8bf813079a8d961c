"""Take in what other commands have left in the job's inbox. The caller holds the job's lock."""

from collections.abc import Collection

from ..checkpoint import approvals
from ..checkpoint.database import Checkpoint
from ..checkpoint.inbox import Inbox, Verdict
from ..checkpoint.queue import Queue
from .item import Item
from .run import Run
from .tally import Tally


def take_in(db: Checkpoint, running: Collection[int] = ()) -> list[int]:
    """`running` is the work that a run has in hand. Returns the failed work that is pending again."""
    inbox, reopened = Inbox(db.path.parent), []
    for path in inbox.files():
        with db.transaction():
            match inbox.read(path):
                case Verdict() as verdict:
                    reopened += approvals.record_verdict(db, verdict, running)
        db.sync()
        inbox.remove(path)
    return reopened


class Mail:
    """The inbox of a run that is under way."""

    def __init__(self, db: Checkpoint, run: Run, queue: Queue, tally: Tally, *, adds_rows: bool) -> None:
        """`adds_rows` is false for a run that was asked for certain rows, or for so many."""
        self._db, self._run, self._queue, self._tally = db, run, queue, tally
        self._inbox, self._adds_rows = Inbox(db.path.parent), adds_rows

    @property
    def has_come(self) -> bool:
        return bool(self._inbox.files())

    def take_in(self, running: Collection[Item]) -> None:
        """The journal must have been committed."""
        in_hand = {item.queued.work_id for item in running}
        # A row has in hand also what it was asked in an earlier batch.
        in_hand |= {action.work_id or 0 for item in running if item.has_actions for action in item.actions}
        reopened = take_in(self._db, in_hand)
        rows = self._queue.rows_left_out(reopened)
        self._tally.counts["failed"] -= len(rows)
        self._tally.counts["pending"] += len(rows)
        if self._adds_rows:
            self._run.action_rules.store.link_to(self._queue.batch_id, reopened)
            self._run.feed.add(rows)
