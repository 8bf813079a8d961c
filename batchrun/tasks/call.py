"""One call of a task: what it is given, and what it reports besides its output."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from .. import jsontext
from ..errors import Failure
from ..job.row import Row
from ..policy.headers import Allowance

if TYPE_CHECKING:
    from ..job.templates import Template


@dataclass(frozen=True)
class Context:
    """The second argument of a function that takes `(row, ctx)`."""

    key: str
    # Counts from 1.
    attempt: int
    # The same for this row across retries, resumes and batches.
    idempotency_key: str
    # In a fallback, why the task failed.
    error: Failure | None = None


class Subject(Protocol):
    """The item that a call is for."""

    key: str
    input: str
    # Its code runs in a child process.
    isolated: bool

    @property
    def work_key(self) -> str: ...


class Call:
    # Class-level defaults keep the usual call cheap to make.
    # The model's last answer and why it was turned down.
    rejected: tuple[str, str] | None = None
    answer: str | None = None
    input_tokens = output_tokens = 0
    allowances: Sequence[Allowance] = ()
    # False if it ended before it reached the endpoint, and so says nothing about it.
    reached = True
    timed_out = False
    # Set when it gave up on a thread, and done once that thread has ended.
    abandoned: "asyncio.Future[None] | None" = None

    def __init__(
        self, subject: Subject, attempt: int, error: Failure | None, timeout: float, now: float
    ) -> None:
        self.subject = subject
        self.attempt = attempt
        self.error = error
        self.timeout = timeout
        self.deadline = now + timeout

    def row(self) -> Row:
        """A fresh one each time, so that no attempt sees another's changes."""
        return Row(jsontext.loads(self.subject.input))

    def context(self) -> Context:
        return Context(self.subject.key, self.attempt, self.subject.work_key, self.error)


class Task:
    templates: Sequence["Template"] = ()
    # Whether it calls a model, so that its first call should go alone.
    calls_model = False
    # Outputs that would count as empty, but are this task's normal result.
    allowed_empty: tuple[Any, ...] = ()

    async def run(self, call: Call) -> Any:
        """The output. Raises Failure."""
        raise NotImplementedError

    def describe(self, call: Call) -> str:
        """What `run` would do, for a rehearsal."""
        raise NotImplementedError

    async def close(self) -> None:
        pass
