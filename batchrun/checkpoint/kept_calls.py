"""Where a run's model calls and its spending are kept. That is beside its outcomes, except for `compare`."""

from ..events import Listener
from .calls import CallStore
from .database import Checkpoint
from .journal import Journal, Spending, spending_of


class KeptCalls:
    """Each method's `db` is the checkpoint that has the run's outcomes."""

    def journal(self, db: Checkpoint, run_id: int, version: str, listener: Listener) -> Journal:
        return Journal(db, run_id, version, listener)

    def store(self, db: Checkpoint, replays_from: int) -> CallStore:
        return CallStore(db, replays_from)

    def spent_before(self, db: Checkpoint, batch_id: int) -> Spending:
        """What already counts against the budget."""
        return spending_of(db, batch_id)

    def sync(self, db: Checkpoint) -> None:
        db.sync()
