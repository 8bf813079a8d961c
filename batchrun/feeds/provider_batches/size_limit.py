"""How many rows one submission may have, as learnt from a provider whose queue was full."""

import math
import time

from ...checkpoint import submissions
from ...checkpoint.batches import StoredBatch
from ...checkpoint.database import Checkpoint
from ...checkpoint.submissions import Submission
from ...models.batch_apis import QueueFull

# An account's limit rises, and other jobs may have been filling its queue, so it is then learnt afresh.
QUEUE_LIMIT_KEPT = 7 * 86_400.0
# The share of a stated limit that is filled, since the next rows may be longer than those so far.
QUEUE_SHARE = 0.9


class SubmissionLimit:
    def __init__(self, db: Checkpoint, batch: StoredBatch, address: str, model: str) -> None:
        self._db, self._batch, self._address, self._model = db, batch, address, model
        # It is None until the provider's queue has been full.
        self.rows = submissions.queue_limit(db, address, model, time.time() - QUEUE_LIMIT_KEPT)

    def lower(self, refused: Submission, failure: QueueFull) -> bool:
        """From now on, and in later runs. Returns False if there can be no fewer."""
        if refused.size == 1:
            # So the size was never the trouble, and must not hold back later runs.
            submissions.forget_queue_limit(self._db, self._address, self._model)
            return False
        size = math.ceil(refused.size / 2)
        if failure.most_tokens and (tokens := submissions.usual_input_tokens(self._db, self._batch)):
            fitting = max(int(QUEUE_SHARE * failure.most_tokens / tokens), 1)
            size = fitting if fitting < refused.size else size
        self.rows = min(size, self.rows or size)
        submissions.set_queue_limit(self._db, self._address, self._model, self.rows, time.time())
        return True
