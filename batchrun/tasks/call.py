"""One call of a task: what it is given, and what it reports besides its output."""

from collections.abc import Collection, Coroutine, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from .. import jsontext
from ..errors import Failure
from ..executors.execution import Execution
from ..job.row import Row
from ..policy.rate_headers import Allowance

if TYPE_CHECKING:
    from ..job.templates import Template
    from ..models.prices import Usage


class Subject(Protocol):
    """What a call is for: an item, or one of its steps."""

    key: str
    input: str
    name: str
    # Its code runs in a child process.
    isolated: bool
    # A tool's arguments, or a model turn's history.
    arguments: Any
    # The outputs of the named steps before it; None outside `steps`.
    steps: dict[str, Any] | None

    @property
    def store(self) -> "StepStore": ...

    @property
    def idempotency_key(self) -> str: ...

    @property
    def broken_streams(self) -> set[object]:
        """The tasks that this item no longer streams from."""


class Call(Execution):
    # Class-level defaults keep the usual call cheap to make.
    # The model's last answer and why it was turned down.
    rejected: tuple[str, str] | None = None
    answer: str | None = None
    # A status and a body from a batch API, which stand for this call.
    mailed: tuple[int, str] | None = None
    # A stored reply that stands for this call.
    replayed: "StoredReply | None" = None
    # What a model was sent, and its reply, for the store.
    request: dict[str, Any] | None = None
    reply: "StoredReply | None" = None
    usage: "Usage | None" = None
    allowances: Sequence[Allowance] = ()
    # False if it ended before it reached the endpoint, and so says nothing about it.
    reached = True

    def __init__(
        self, subject: Subject, attempt: int, error: Failure | None, timeout: float, now: float
    ) -> None:
        self.subject = subject
        self.attempt = attempt
        self.error = error
        super().__init__(timeout, now)
        # The names of the steps that it has taken, in order.
        self.taken: dict[str, None] = {}

    async def serve(self, *request: Any) -> Any:
        return await self.subject.store.serve(self, *request)

    def row(self) -> Row:
        """A fresh one each time, so that no attempt sees another's changes."""
        return Row(jsontext.loads(self.subject.input))


class StoredReply(NamedTuple):
    """One of the two is set."""

    text: str | None
    # JSON: an agent's messages and tool calls.
    turn: str | None


class Draft(NamedTuple):
    """A model turn. If it has an answer, that is judged and joins the record as `output`."""

    record: dict[str, Any]
    answer: str | None


class Taken(NamedTuple):
    """A step's output, or its error if the task goes on without it."""

    value: Any
    failed: bool
    # False if it was replayed.
    is_new: bool


class StepStore(Protocol):
    """Runs the parts of a task under their own policy, and remembers them. A `chain` is its own to read."""

    async def take(
        self,
        call: Call,
        chain: Any,
        name: str,
        arguments: Any = None,
        *,
        basis: str = "",
        steps: dict[str, Any] | None = None,
        failures: int = 0,
    ) -> Taken:
        """Replay the step if it has the same `basis` as before; else do it, and wait for its commit.

        `failures` counts the times that this action has been asked for and did not happen.
        """

    def refuse(self, call: Call, name: str, label: str, arguments: str, failure: Failure) -> Taken:
        """Record a tool call that could not be made."""

    async def together(self, call: Call, steps: Sequence[Coroutine[Any, Any, Taken]]) -> list[Taken]: ...

    def finished_tools(self, call: Call) -> list[tuple[str, str, Any]]:
        """The name, arguments and result of each that is from another conversation, actions first."""

    def has_reply(self, call: Call, chain: Any, name: str, dialogue: Any) -> bool:
        """Whether this item has a stored reply to that turn."""

    def start_over(self, call: Call) -> bool:
        """If a person has asked for another try, forget the call's turns and errors."""

    def count_retry(self, call: Call) -> None: ...

    async def serve(self, call: Call, verb: str, *details: Any) -> Any:
        """Answer a request from `ctx.step`. A Failure is returned, for it to raise."""


class Task:
    templates: Sequence["Template"] = ()
    # Outputs that would count as empty, but are this task's normal result.
    allowed_empty: tuple[Any, ...] = ()

    def check_columns(self, columns: Collection[str], hidden: Collection[str]) -> None:
        """Raises UsageError if the task does not fit an input with these columns."""
        for template in self.templates:
            template.check_columns(columns, hidden)

    async def run(self, call: Call) -> Any:
        """The output. Raises Failure."""
        raise NotImplementedError

    def describe(self, call: Call) -> str:
        """What `run` would do, for a rehearsal."""
        raise NotImplementedError

    async def close(self) -> None:
        pass
