"""For `compare`, whose outcomes go to a scratch checkpoint while its model calls go to the job's own."""

import time
from collections.abc import Iterable

from ..events import Listener
from ..jsontext import Stored
from ..models.prices import Pricing, Usage
from ..models.receipts import Receipt
from .calls import Asker, CallStore, StoredCall
from .database import Checkpoint
from .journal import Journal, Spending, spending_where
from .kept_calls import KeptCalls

_UNFINISHED = "command = 'compare' AND ended_at IS NULL"


class SharedCalls(KeptCalls):
    """One variant's run, as the job's checkpoint has it: a run that belongs to no batch."""

    def __init__(self, job_db: Checkpoint) -> None:
        self.job_db = job_db
        # One budget covers all variants, and the tries of a comparison that was killed or stopped.
        self._spent_before = spending_where(job_db, _UNFINISHED)
        with job_db.transaction():
            insert = "INSERT INTO runs (command, started_at) VALUES ('compare', ?)"
            self._run_id = job_db.execute(insert, (time.time(),)).lastrowid or 0
        # The work that has replayed a reply whose cost, or whose time, was never recorded.
        self.without_cost: set[int] = set()
        self.without_seconds: set[int] = set()

    def journal(self, db: Checkpoint, run_id: int, version: str, listener: Listener) -> Journal:
        return _SplitJournal(db, run_id, version, listener, Journal(self.job_db, self._run_id, version))

    def store(self, db: Checkpoint, replays_from: int) -> CallStore:
        return CallStore(self.job_db, 0, rows_in=db)

    def spent_before(self, db: Checkpoint, batch_id: int) -> Spending:
        return self._spent_before

    def cost_of_replay(
        self, stored: StoredCall, pricing: Pricing, work_id: int
    ) -> tuple[Usage | None, float]:
        """A comparison tells what a row takes afresh."""
        receipt = Receipt.from_json(stored.receipt)
        if not (usage := receipt.live_usage(pricing)):
            self.without_cost.add(work_id)
        if receipt.seconds is None:
            self.without_seconds.add(work_id)
        return usage, receipt.seconds or 0.0

    def sync(self, db: Checkpoint) -> None:
        self.job_db.sync()

    def spent(self) -> Spending:
        return spending_where(self.job_db, f"id = {self._run_id:d}")


def end_comparison(job_db: Checkpoint) -> None:
    """The next one has a budget of its own."""
    with job_db.transaction():
        job_db.execute(f"UPDATE runs SET ended_at = ? WHERE {_UNFINISHED}", (time.time(),))
    job_db.sync()


class _SplitJournal(Journal):
    def __init__(
        self, scratch: Checkpoint, run_id: int, version: str, listener: Listener, of_job: Journal
    ) -> None:
        super().__init__(scratch, run_id, version, listener)
        self._of_job = of_job

    def put_call(
        self, request: bytes, asker: Asker, text: Stored | None, turn: str | None, receipt: str
    ) -> None:
        # The scratch checkpoint's ids mean nothing in the job's.
        self._of_job.put_call(request, asker._replace(work_id=None), text, turn, receipt)

    def put_vector(self, request: bytes, asker: Asker, output: Stored, receipt: str) -> None:
        self.put_call(request, asker, output, None, receipt)

    def reuse_call(self, call_id: int, asker: Asker) -> None:
        """The reply stays with the row of a real run that has it."""

    def drop_call(self, request: bytes | None, key: str, step: str) -> None:
        self._of_job.drop_call(request, key, step)

    def commit(self, in_flight: Iterable[int] = ()) -> None:
        self._of_job.spending = self.spending
        self._of_job.commit()
        super().commit(in_flight)
