"""An item in a run: who it is, what it has spent, and what is written about it."""

import hashlib
import time
from dataclasses import dataclass
from typing import Any

from .. import jsontext
from ..checkpoint.journal import Event, Spent
from ..checkpoint.queue import QueuedItem
from ..errors import Failure
from ..job.row import Row
from .floor import Floor

# An item in flight at this many deaths runs in a child process, whose death is then its own.
DEATHS_BEFORE_ISOLATION = 2


@dataclass(slots=True)
class Good:
    output: str
    fallback: str | None = None
    # A value or a cached output, which later batches do not reuse.
    stands_in: bool = False


@dataclass(slots=True)
class Lost:
    failure: Failure
    # fail, fallback or skip
    then: str


def work_key(scope: tuple[str, str], digest: bytes, occurrence: int) -> str:
    """`scope` is the job's name and the name from --batch."""
    return hashlib.sha256("\0".join([*scope, str(occurrence), digest.hex()]).encode()).hexdigest()[:32]


class Item:
    input_tokens = output_tokens = 0
    # Its place among the items that the failure rate judges, or 0.
    number = 0
    # The run stopped over it, or over an outage that it may have been the cause of.
    suspected = False
    # Its failure says nothing about the health of this run.
    excused = False
    is_waiting = False

    def __init__(self, queued: QueuedItem, floor: Floor) -> None:
        self.queued, self.floor = queued, floor
        self.key, self.input, self.attempts = queued.key, queued.input, queued.attempts
        self.isolated = queued.deaths >= DEATHS_BEFORE_ISOLATION
        # One that has failed before is no evidence of an outage.
        self.is_witness = queued.work_status != "failed" and not queued.deferrals

    @property
    def work_key(self) -> str:
        return work_key(self.floor.scope, self.queued.digest, self.queued.occurrence)

    def row(self) -> Row:
        return Row(jsontext.loads(self.input))

    def spent(self) -> Spent:
        """Each token is handed out once."""
        spent = self.attempts, self.input_tokens, self.output_tokens
        self.input_tokens = self.output_tokens = 0
        return spent

    def note(
        self, kind: str, step: str | None, action: str, failure: Failure | None = None, **details: Any
    ) -> None:
        if failure:
            details |= {
                "error_type": failure.type,
                "message": failure.message,
                "traceback": failure.traceback,
            }
        self.floor.journal.event(
            Event(kind, step or "task", action, time.time(), self.queued.work_id, self.key, **details)
        )
