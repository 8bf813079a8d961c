"""What this feed needs of the run that it serves."""

import time
from collections.abc import Mapping
from typing import NamedTuple, Protocol

from ...checkpoint.batches import StoredBatch
from ...checkpoint.database import Checkpoint
from ...checkpoint.journal import Journal
from ...errors import Failure
from ...events import Event, EventKind
from ...job.load import Job
from ...limits.budget import Budget
from ...limits.control import Control
from ...policy.secrets import Redactor
from ...policy.stop import Stop
from ...tasks.prompt.replies import StoredReplies


class Tallied(Protocol):
    finished: int
    left_pending: int

    @property
    def counts(self) -> Mapping[str, int]: ...

    def reason_to_stop(self) -> Stop | None: ...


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

    def note(self, action: str, failure: Failure | None = None) -> None:
        event = Event(EventKind.PROVIDER, "task", action, time.time())
        if failure:
            event = event._replace(error_type=failure.type, message=self.redactor.text(failure.message))
        self.journal.event(event)
        self.control.wake()
