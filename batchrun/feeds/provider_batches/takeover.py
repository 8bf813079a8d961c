"""Requests that an earlier batch left with a provider's batch API, and that a new batch can use."""

from typing import TYPE_CHECKING

from ...checkpoint import submissions
from ...checkpoint.batches import StoredBatch
from ...checkpoint.database import Checkpoint
from ...tasks.prompt.replies import Question, request_of

if TYPE_CHECKING:
    from ...tasks.prompt.task import PromptTask


def take_over_requests(
    db: Checkpoint, batch: StoredBatch, task: PromptTask, scope: str, version: str
) -> None:
    """A row that has changed while its request is with the provider waits for that one, if it is the same."""
    others = submissions.requests_of_other_batches(db, batch, str(task.model.transport.url))
    if not others:
        return
    moves = []
    for work_id, row_json in submissions.unsubmitted_rows(db, batch):
        if senders := others.get(request_of(scope, Question(task), row_json) or b""):
            moves.append((senders.popleft(), work_id))
    submissions.hand_over(db, moves, version)
