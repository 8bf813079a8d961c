"""Get a command's message to the job's one writer: a run if there is one, and otherwise this process."""

import contextlib
import time
from collections.abc import Sequence

from .checkpoint import outcomes
from .checkpoint.batches import StoredBatch, find_batches, latest_batch, lineage_of
from .checkpoint.database import open_checkpoint
from .checkpoint.folder import JobFolder
from .checkpoint.inbox import Inbox, Message
from .engine import inbox_reader
from .errors import JobLocked, UsageError
from .publish import publish
from .text import one_line, plural

# How long a run is given to take a message in, in seconds. It may be reading its input.
HANDOVER_TIME = 5.0
BUSY_NOTE = "The job is busy. This is kept in its inbox, and counts once a run has taken it in."


def hand_over(folder: JobFolder, batch: StoredBatch, message: Message) -> bool:
    """False if time runs out, and then the message waits in the inbox."""
    inbox = Inbox(folder.path)
    path, deadline = inbox.put(message), time.monotonic() + HANDOVER_TIME
    while path.exists():
        with contextlib.suppress(JobLocked):
            # A large batch's files take so long that later commands give up, and leave their messages.
            while inbox.files():
                _take_in(folder, batch)
        if path.exists() and time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def _take_in(folder: JobFolder, batch: StoredBatch) -> None:
    with folder.locked(is_brief=True), open_checkpoint(folder.checkpoint, write=True) as db:
        inbox_reader.take_in(db)
        (batch,) = find_batches(db, id=batch.id)
        # The latest batch may have the same rows, and its files are the ones that people read.
        latest = latest_batch(db, lineage_of(db, batch).name)
        for each in [batch, latest] if latest and latest != batch else [batch]:
            publish(folder, db, each, outcomes.totals(db, each))


def too_late(missed_keys: Sequence[str], chosen: int, verb: str) -> UsageError:
    return UsageError(
        f"{one_line(', '.join(missed_keys), 200)} could not be {verb}, as the run had gone on with "
        f"{'it' if len(missed_keys) == 1 else 'them'}; `batchrun show KEY` tells how. "
        f"{plural(chosen - len(missed_keys), 'other row')} {verb}."
    )
