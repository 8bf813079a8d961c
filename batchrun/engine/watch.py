"""Put a run's status together from outside its event loop, which a task may be blocking."""

from ..events import Status, Wait, WaitKind
from ..policy.time_left import TimeLeft
from ..text import plural
from .scheduler import Scheduler

# An event loop that has not answered for this many seconds is blocked.
BLOCKED_AFTER = 2.0
# Nobody can tell when these waits will end.
_OPEN_ENDED = {
    WaitKind.OUTAGE,
    WaitKind.PAUSE,
    WaitKind.PROVIDER,
    WaitKind.LOST_SUBMISSION,
    WaitKind.GUESSING,
    WaitKind.BLOCKED,
}


class Watch:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._now = scheduler, scheduler.run.control.now
        self._answered_at = self._now()
        self._time_left = TimeLeft(self._answered_at)

    def answer(self) -> None:
        """The event loop calls this when it is asked to."""
        self._answered_at = self._now()

    @property
    def seconds_blocked(self) -> float:
        return self._now() - self._answered_at

    def status(self, *, has_signal: bool) -> Status:
        run, status = self._scheduler.run, self._scheduler.status()
        rate, seconds_left, slow_rows = self._time_left.estimate(
            self._now(),
            status.finished,
            status.to_do - status.finished,
            self._scheduler.row_seconds / max(status.finished, 1),
            [row.seconds for row in status.in_flight],
        )
        waiting, is_stopping = status.waiting, has_signal or bool(run.control.stop)
        # Fitting a cascade's local model holds Python's lock for seconds, but no row is running then.
        is_guessing = waiting and waiting.kind is WaitKind.GUESSING
        if self.seconds_blocked > BLOCKED_AFTER and not is_guessing:
            code = run.plan.executors.blocking.place or "code"
            waiting = Wait(WaitKind.BLOCKED, f"{code} blocks the event loop")
        elif is_stopping:
            waiting = Wait(WaitKind.ROUTINE, "calls in flight, before it stops")
        elif slow_rows and not waiting:
            waiting = Wait(WaitKind.ROUTINE, plural(slow_rows, "slow row"))
        # With no other row to go by, an outage of the last few looks like any wait to retry.
        all_wait = sum(1 for row in status.in_flight if row.waiting) == status.to_do - status.finished > 0
        if is_stopping or all_wait or (waiting and waiting.kind in _OPEN_ENDED):
            seconds_left = None
        return status._replace(waiting=waiting, rate=rate, seconds_left=seconds_left, is_stopping=is_stopping)
