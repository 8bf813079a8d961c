"""Take in what other commands have left in the job's inbox. The caller holds the job's lock."""

from collections.abc import Collection
from dataclasses import dataclass, field

from ..checkpoint import approvals, batches, outcomes, resolutions
from ..checkpoint.database import Checkpoint
from ..checkpoint.inbox import Approval, Inbox, Resolution
from ..checkpoint.queue import Queue
from .answers import carry_answers
from .item import Item
from .run import Run
from .tally import Tally


@dataclass
class Effects:
    """What the messages have done to work."""

    # It had failed, and is pending again.
    reopened: list[int] = field(default_factory=list)
    # A person has given it an outcome.
    settled: list[int] = field(default_factory=list)
    has_resolutions: bool = False


def take_in(db: Checkpoint, running: Collection[int] | None = None) -> Effects:
    """During a run, `running` is the work that it has in hand."""
    inbox, effects = Inbox(db.path.parent), Effects()
    for path in inbox.files():
        with db.transaction():
            match inbox.read(path):
                case Approval() as approval:
                    effects.reopened += approvals.record(db, approval, running or ())
                case Resolution() as resolution:
                    effects.settled += _resolve(db, resolution, running)
                    effects.has_resolutions = True
        db.sync()
        inbox.remove(path)
    return effects


def _resolve(db: Checkpoint, resolution: Resolution, running: Collection[int] | None) -> list[int]:
    settled = []
    for batch in batches.find_batches(db, name=resolution.batch):
        settled += resolutions.record(db, batch, resolution, running)
        batches.update_batch(db, batch, table_writes=None)
        # The person may have been looking at an earlier batch than the one that counts now.
        latest = batches.latest_batch(db, batches.lineage_of(db, batch).name)
        if latest and latest.id != batch.id:
            settled += carry_answers(db, latest, keeps=True)[0]
    return settled


class InboxReader:
    """The inbox of a run that is under way."""

    def __init__(self, db: Checkpoint, run: Run, queue: Queue, tally: Tally, *, adds_rows: bool) -> None:
        """`adds_rows` is false for a run that was asked for certain rows, or for so many."""
        self._db, self._run, self._queue, self._tally = db, run, queue, tally
        self._inbox, self._adds_rows = Inbox(db.path.parent), adds_rows

    @property
    def has_messages(self) -> bool:
        return bool(self._inbox.files())

    def take_in(self, running: Collection[Item]) -> None:
        """The journal must have been committed."""
        in_hand = {item.queued.work_id for item in running}
        # A row has in hand also what it was asked in an earlier batch.
        in_hand |= {action.work_id or 0 for item in running if item.has_actions for action in item.actions}
        effects = take_in(self._db, in_hand)
        settled = set(effects.settled)
        reopened = [work_id for work_id in effects.reopened if work_id not in settled]
        rows = self._queue.rows_left_out(reopened)
        self._tally.counts["failed"] -= len(rows)
        self._tally.counts["pending"] += len(rows)
        if self._adds_rows:
            self._run.action_rules.store.link_to(self._queue.batch_id, reopened)
            self._run.feed.add(rows)
        if effects.has_resolutions:
            self._leave_to_people(settled, running)

    def _leave_to_people(self, settled: set[int], running: Collection[Item]) -> None:
        self._run.feed.drop(settled)
        for item in running:
            if item.queued.work_id in settled:
                # It goes on to its end, as a row that has a result and is being redone.
                item.queued = item.queued._replace(status="succeeded")
        (batch,) = batches.find_batches(self._db, id=self._queue.batch_id)
        self._tally.counts.update(outcomes.totals(self._db, batch).counts)
