"""The shape of a job: steps, and the routes and workflows that do them.

A step has one main way to its result, and fallbacks behind that. Each way is a route, which calls a task,
or a workflow, which runs further steps. The job's own `task` is the outermost step.
"""

from collections.abc import Callable, Coroutine, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol

from .. import jsontext
from ..checkpoint.steps import StepKind
from ..errors import Failure
from ..job.code import label
from ..job.elements import ForEach
from ..job.task_settings import FallbackSettings, PluginTaskSettings, StepSettings, TaskSettings
from ..limits.answer_breaker import AnswerBreaker
from ..limits.endpoint import Endpoint
from ..policy.rules import Rules
from .acceptance import Acceptance
from .approval import Approval
from .call import Call
from .command_check import CommandCheck
from .packer import Packer
from .python import Check
from .task import Role, Setup, Task, TaskKind

if TYPE_CHECKING:
    from .prompt.task import Dialogue, PromptTask
    from .tools.tool import Tool


class Place(NamedTuple):
    """Where a route or a workflow stands in the job."""

    # In the job file, such as task.steps.1.
    where: str
    # What events call it.
    label: str
    rules: Rules
    role: Role = Role.REQUIRED
    # Its name as a fallback; None for a step's main way.
    fallback_name: str | None = None
    # The named steps before it; None outside `steps`.
    earlier: Sequence[str] | None = None
    # The tool that it runs, or is a fallback of.
    tool: Tool | None = None
    # It runs for each element of a list.
    has_item: bool = False

    @property
    def is_required(self) -> bool:
        return self.role is Role.REQUIRED

    @property
    def is_fallback(self) -> bool:
        """Or a part of one."""
        return self.role is Role.FALLBACK


@dataclass
class Route:
    """A task, the endpoint that its calls go to, and what judges its output."""

    place: Place
    settings: TaskSettings
    task: Task
    endpoint: Endpoint
    acceptance: Acceptance
    check: Check | CommandCheck | None
    confirm: Task | None
    # The task, where it is one model call whose reply is stored and replayed.
    prompt: PromptTask | None
    # Where rows share the task's requests.
    packer: Packer | None = None
    # Why a fallback is of no use for the rest of the run.
    disabled_by: Failure | None = None
    approval: Approval | None = None

    @property
    def allowed_empty(self) -> tuple[Any, ...]:
        return self.task.allowed_empty


class Workflow(TaskKind):
    """A kind of task that calls nothing itself, but runs steps: a sequence, an agent or samples."""

    # The step that every row begins with, if `--dry-run` can count on one.
    first_step: Step | None = None
    disabled_by: Failure | None = None
    # Only its steps can need any.
    approval = None
    # For a fallback, the endpoints that it needs just as the main way does.
    shared_endpoints: Sequence[Endpoint] = ()

    def __init__(self, settings: TaskSettings, place: Place, planner: Planner) -> None:
        self.settings, self.place = settings, place

    async def run(self, call: Call, steps: Steps) -> Any:
        """The output, which one of its steps has judged. Raises Failure."""
        raise NotImplementedError

    def notes(self) -> list[str]:
        """What looks like a mistake in its settings."""
        return []


@dataclass
class Step:
    kind: StepKind
    main: Route | Workflow
    fallbacks: list[Route | Workflow | FallbackSettings]
    # These two judge a fallback's `value` and a cached output.
    acceptance: Acceptance
    check: Check | CommandCheck | None
    # The workflow around it goes on if it fails.
    is_optional: bool = False
    # Where a model has a fallback that can take over.
    answer_breaker: AnswerBreaker | None = None
    for_each: ForEach | None = None
    # Which of `task.samples` it is.
    sample: int = 1

    @property
    def name(self) -> str:
        return self.main.place.label

    @property
    def prompt(self) -> PromptTask | None:
        return self.main.prompt if isinstance(self.main, Route) else None

    @property
    def routes(self) -> list[Route]:
        return [way for way in (self.main, *self.fallbacks) if isinstance(way, Route)]

    @property
    def acts(self) -> bool:
        return any(not route.settings.idempotent for route in self.routes)

    @cached_property
    def code_digest(self) -> str | None:
        """What knows its action again after the job has given it another name."""
        settings = self.main.settings
        if isinstance(settings, PluginTaskSettings):
            return jsontext.digest({settings.plugin: settings.options})
        if settings.python:
            return code_digest(label(settings.python))
        return jsontext.digest(settings.command) if settings.command else None


def code_digest(function_name: str) -> str | None:
    return None if function_name == "lambda" else jsontext.digest(function_name)


class Planner(Protocol):
    """What a workflow makes its steps with, before any row runs."""

    def inner_step(self, kind: StepKind, task: TaskSettings, place: Place) -> Step:
        """One with no policy of its own."""

    def written_step(self, kind: StepKind, written: StepSettings, place: Place, *, optional: bool) -> Step:
        """One that the job file gives its own retries, rules and fallbacks."""

    def setup(self, place: Place) -> Setup: ...

    def shared[T](self, key: Hashable, make: Callable[[], T]) -> T:
        """What several workflows use together. It is made for the first that asks."""

    def while_running(self, opened: Callable[[], AbstractContextManager[Any]]) -> None:
        """Enter this before the first row, and leave it after the last."""


class StepResult(NamedTuple):
    # Its output, or its error if it has failed and the workflow goes on without it.
    value: Any
    failed: bool
    # False if it was replayed.
    is_new: bool


class Steps(Protocol):
    """How one call of a workflow runs its steps. Each runs under its own policy, and is recorded."""

    async def run(
        self,
        step: Step,
        name: str,
        arguments: Any = None,
        *,
        basis: str = "",
        outputs: dict[str, Any] | None = None,
        failures: int = 0,
    ) -> StepResult:
        """Replay the step if it is on record with the same `basis`; else do it, and wait for its commit.

        `failures` counts the times that this action has been asked for and did not happen.
        """

    async def together[T](self, runs: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
        """All of them end, and so are on record, before an error from one is raised."""

    def refuse(self, name: str, label: str, arguments: str, failure: Failure) -> StepResult:
        """Record a tool call that could not be made."""

    def finished_tools(self) -> list[tuple[str, str, Any]]:
        """The name, arguments and result of each that is from another conversation, actions first."""

    def has_reply(self, step: Step, name: str, dialogue: Dialogue) -> bool:
        """Whether this row has a stored reply to that turn."""

    def start_over(self) -> bool:
        """If a person has asked for another try, forget this call's turns and errors, and say so."""

    def count_retry(self) -> None: ...

    def give_up(self, failure: Failure) -> NoReturn:
        """End the workflow with no retry, as its steps have had theirs. A fallback may take over."""
