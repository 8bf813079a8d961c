"""Where a run's model calls and its spending are kept. That is beside its outcomes, except for `compare`."""

from ..events import Listener
from ..models.prices import Pricing, Usage
from .calls import CallStore, StoredCall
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

    def cost_of_replay(
        self, stored: StoredCall, pricing: Pricing, work_id: int
    ) -> tuple[Usage | None, float]:
        """What a row is charged for it, and the seconds that it counts as."""
        return None, 0.0

    def sync(self, db: Checkpoint) -> None:
        db.sync()
