"""A feed says which rows run next. This one gives them in the input's order; others build on it."""

from collections.abc import Collection, Sequence

from ..checkpoint.queue import Queue, QueuedItem
from ..checkpoint.submissions import BatchReply
from ..events import Wait
from ..limits.control import Control
from ..policy.stop import Stop, StopReason


class Feed:
    # Whether `reply_for` may find one.
    brings_replies = False
    # Whether it takes the queue's rows, and puts each back when it is its time.
    holds_rows_back = False

    def __init__(self, queue: Queue, control: Control) -> None:
        self._queue, self._control = queue, control
        # How many rows this run is to do.
        self.size = queue.size

    @property
    def ready(self) -> int:
        """How many rows could start now."""
        return self._queue.remaining

    def peek(self) -> QueuedItem:
        return self._queue.peek()

    def take(self) -> QueuedItem:
        return self._queue.take()

    def add(self, rows: Sequence[int]) -> None:
        """Rows that a person has just let go on. They have waited already, so they come first."""
        self._queue.add_in_front(rows)
        self.size += len(rows)
        self._control.wake()

    def drop(self, work_ids: Collection[int]) -> None:
        """Work that a person has just settled. If it runs all the same, their answer still stands."""
        self.size -= self._queue.drop(work_ids)
        self._control.wake()

    @property
    def has_probe(self) -> bool:
        return self._queue.remaining > 0

    def take_probe(self) -> QueuedItem:
        """A row to try an endpoint that is down. It is a far one, as a stretch of bad rows is no outage."""
        return self._queue.take_far()

    async def run(self) -> None:
        """Make rows ready as the run goes on. The run is not over until this has returned."""

    @property
    def waiting_for(self) -> Wait | None:
        return None

    def reply_for(self, queued: QueuedItem) -> BatchReply | None:
        """A reply that stands for the row's first call."""
        return None

    def reply_used(self, queued: QueuedItem, reply: BatchReply) -> None:
        pass

    def stop_for_failures(self, stop: Stop) -> None:
        self._control.halt(stop)

    def finish(self, stop: Stop | None) -> list[str]:
        """The run has ended. Returns what a person should know of rows that are left."""
        if stop and stop.reason is StopReason.OUTAGE:
            self._queue.defer_the_rest()
        return []
