"""One call of a task: what it is given, and what it reports besides its output."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ..errors import Failure
from ..executors.context import Ask
from ..executors.execution import Execution
from ..job.row import Row
from ..job.step_outputs import fresh_row
from ..jsontext import Stored

if TYPE_CHECKING:
    from ..checkpoint.submissions import BatchReply
    from ..models.prices import Usage
    from ..policy.rate_headers import Allowance


class Workspace(Protocol):
    """A row's own folder."""

    folder: Path

    def checking(self, call: Call) -> AbstractAsyncContextManager[None]:
        """Surrounds a check, and takes back what that has changed."""


class StepInput(Protocol):
    """What a call knows of the row, and of the step that it is for."""

    key: str
    # The row, as JSON.
    input: str
    # 'task', or the name that the step is recorded under.
    name: str
    # Its code has to run in a child process.
    isolated: bool
    # A tool's arguments, or the conversation that a model turn goes on from.
    arguments: Any
    # The outputs of the named steps before it; None outside `steps`.
    outputs: dict[str, Any] | None

    @property
    def idempotency_key(self) -> str: ...

    @property
    def workspace(self) -> Workspace | None: ...

    @property
    def broken_streams(self) -> set[object]:
        """The tasks that this row no longer streams from."""

    async def serve(self, call: Call, request: Any) -> Any:
        """Answer a request from `ctx`."""

    def charge(self, call: Call, dollars: float) -> None:
        """Count spending that batchrun cannot see."""

    def cost_is_unknown(self, why: str) -> None: ...


class Metering(NamedTuple):
    """How a function or a command that names a `model` reaches it, for one attempt."""

    model: str
    # The gateway's address, and the attempt's token.
    base_url: str
    api_key: str
    # For a command. None takes a variable away.
    environment: Mapping[str, str | None]
    ask: Callable[[Ask], Awaitable[str | Failure]]
    # For when it has given a result. Raises Failure if its model calls show that to be none.
    finish: Callable[[], Awaitable[None]]


class StoredReply(NamedTuple):
    """One of the two is set."""

    # For a vector, its output.
    text: Stored | None
    # JSON: an agent's messages and tool calls.
    turn: str | None


class Call(Execution):
    # Class-level defaults keep the usual call cheap to make. The engine sets these for a model:
    # its last answer and why that was turned down,
    rejected: tuple[str, str] | None = None
    # and a reply that is at hand, so that nothing is sent.
    stored_reply: StoredReply | None = None
    batch_reply: BatchReply | None = None
    # Where rows share a request, this row's part of the reply, or a Failure.
    share: Any = None
    # Which of the model's `members` the call's permit is for.
    member = 0
    # It sets these for a function or a command.
    metering: Metering | None = None
    charged = 0.0

    # The task sets these. `reached` is false if it ended before the endpoint heard of it.
    reached = True
    # What a model was sent, and its reply, for the store.
    request: dict[str, Any] | None = None
    reply: StoredReply | None = None
    answer: str | None = None
    logprobs: Any = None
    usage: Usage | None = None
    allowances: Sequence[Allowance] = ()
    # The share of `task.samples` that gave the output.
    agreement = 0.0

    def __init__(
        self, step: StepInput, attempt: int, error: Failure | None, timeout: float, now: float
    ) -> None:
        """`attempt` counts from 1. `error` is the last failure, or in a fallback why that is needed."""
        self.step, self.attempt, self.error = step, attempt, error
        super().__init__(timeout, now)
        self.started = now
        # The names of the steps that it has run or replayed, in order.
        self.inner_steps: dict[str, None] = {}

    def row(self) -> Row:
        """A fresh one each time, so that no attempt sees another's changes."""
        return fresh_row(self.step.input, self.step.outputs)

    async def serve(self, *request: Any) -> Any:
        return await self.step.serve(self, *request)


class Draft(NamedTuple):
    """What a model turn returns. If it has an answer, that is judged and joins the record as `output`."""

    record: dict[str, Any]
    answer: str | None
