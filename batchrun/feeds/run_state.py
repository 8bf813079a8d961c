"""What a feed that holds rows back needs of the run that it serves."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint
from ..checkpoint.journal import Journal
from ..errors import Failure
from ..events import Event, EventKind
from ..job.load import Job
from ..limits.budget import Budget
from ..limits.control import Control, RunStopped, Waiter
from ..policy.secrets import Redactor
from ..policy.stop import Stop
from ..tasks.prompt.replies import StoredReplies


class Tallied(Protocol):
    finished: int
    left_pending: int

    @property
    def counts(self) -> Mapping[str, int]: ...

    def reason_to_stop(self) -> Stop | None: ...

    def count_guesses(self, rows: int) -> None: ...


class RunState(NamedTuple):
    db: Checkpoint
    batch: StoredBatch
    job: Job
    control: Control
    journal: Journal
    budget: Budget
    replies: StoredReplies
    redactor: Redactor
    tally: Tallied

    def note(self, kind: EventKind, action: str, failure: Failure | None = None) -> None:
        event = Event(kind, "task", action, time.time())
        if failure:
            event = event._replace(error_type=failure.type, message=self.redactor.text(failure.message))
        self.journal.event(event)
        self.control.wake()

    async def until_rows_end(self, count: Callable[[], int], waiter: Waiter) -> None:
        """Until that many rows of this run have ended, and are on record. Raises RunStopped."""
        while self.tally.finished + self.tally.left_pending < count() or self.control.stop:
            await waiter.sleep(0.02)
        if stop := self.tally.reason_to_stop():
            self.control.halt(stop)
            raise RunStopped
        await self.control.committed()
