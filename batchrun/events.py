"""What a run reports of itself: to the checkpoint, the log, the progress line and the report."""

import enum
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

STATUSES = ("pending", "succeeded", "retried", "failed", "skipped")


class EventKind(enum.StrEnum):
    # What followed a failed call.
    RETRY = "retry"
    THROTTLE = "throttle"
    OUTAGE = "outage"
    REROUTE = "reroute"
    FAILURE = "failure"
    SKIP = "skip"
    # How a row came by its result.
    FALLBACK = "fallback"
    REPLAY = "replay"
    CONFIRM = "confirm"
    KEPT = "kept"
    # What a person did.
    EDIT = "edit"
    RESOLVE = "resolve"
    APPROVAL = "approval"
    # What happened to an endpoint, to the whole job, to a submission to a batch API, or to a cascade.
    BREAKER = "breaker"
    PACE = "pace"
    POOL = "pool"
    PAUSE = "pause"
    PROVIDER = "provider"
    CASCADE = "cascade"


# The types in policy/decide.py, by the names that they are stored under.
DecisionName = Literal["retry", "wait", "reroute", "pause", "fall back", "fail", "skip", "stop", "ask"]


class Event(NamedTuple):
    """Something that happened. Programs go by its `kind` and `decision`; `action` is for people to read."""

    kind: EventKind
    # 'task', or the name of a step, tool or fallback.
    step: str
    action: str
    at: float
    work_id: int | None = None
    key: str | None = None
    attempt: int | None = None
    error_type: str | None = None
    rule: str | None = None
    seconds: float | None = None
    wait: float | None = None
    message: str | None = None
    traceback: str | None = None
    decision: DecisionName | None = None
    # The one that was rejected; or as JSON, the result that a person's word has done away with.
    answer: str | None = None


class WaitKind(enum.Enum):
    OUTAGE = enum.auto()
    RATE_LIMIT = enum.auto()
    PAUSE = enum.auto()
    PROVIDER = enum.auto()
    # The provider has to finish a batch before it is known whether that is ours.
    LOST_SUBMISSION = enum.auto()
    # A cascade is making its guesses, after which most rows end at once.
    GUESSING = enum.auto()
    # Code that should have awaited holds the event loop.
    BLOCKED = enum.auto()
    # Waits that are part of any healthy run: a limit that the job sets, a first call, a retry's backoff.
    ROUTINE = enum.auto()


class Wait(NamedTuple):
    """Why no call is starting."""

    kind: WaitKind
    text: str


class RowInFlight(NamedTuple):
    """A row that has started and not ended."""

    key: str
    # 'task', or the name of a step, tool or fallback.
    step: str
    # Since the row started, in this run.
    seconds: float
    row: int
    # It has no call under way, but waits to retry, or for its turn.
    waiting: bool


class Status(NamedTuple):
    """A run at one moment."""

    # The batch's rows by status, and their `total`.
    counts: Mapping[str, int]
    # The rows that this run has finished.
    finished: int
    waiting: Wait | None
    cost_usd: float | None
    # The rows that this run is to do in all. Approvals can add to them.
    to_do: int
    # The oldest first.
    in_flight: Sequence[RowInFlight]
    # Rows a second, of late.
    rate: float = 0.0
    # None where it cannot be told.
    seconds_left: float | None = None
    is_stopping: bool = False


class Listener:
    """Is told how a run goes. This one does nothing with it."""

    def started(self, job: str, batch: str, total: int, to_do: int) -> None:
        pass

    def event(self, event: Event) -> None:
        """It has been committed. Unlike the other methods, this one runs on the event loop's thread."""

    def status(self, status: Status) -> None:
        """Comes about five times a second, and less often with thousands of rows in flight."""

    def say(self, text: str) -> None:
        pass

    def ended(self) -> None:
        pass


class Listeners(Listener):
    """Tells each of several."""

    def __init__(self, listeners: Sequence[Listener]) -> None:
        self._listeners = listeners

    def started(self, job: str, batch: str, total: int, to_do: int) -> None:
        for listener in self._listeners:
            listener.started(job, batch, total, to_do)

    def event(self, event: Event) -> None:
        for listener in self._listeners:
            listener.event(event)

    def status(self, status: Status) -> None:
        for listener in self._listeners:
            listener.status(status)

    def say(self, text: str) -> None:
        for listener in self._listeners:
            listener.say(text)

    def ended(self) -> None:
        for listener in self._listeners:
            listener.ended()
