"""The ways to a result, for an item and for each of its steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from .. import jsontext
from ..errors import Failure
from ..job.code import label
from ..job.settings import FallbackSettings, TaskSettings
from ..policy.rules import Rules
from ..tasks.acceptance import Acceptance
from ..tasks.call import Task
from ..tasks.python import UserFunction
from .answer_watch import AnswerWatch
from .lane import Lane

if TYPE_CHECKING:
    from ..tasks.prompt import PromptTask


def code_digest(function_name: str) -> str | None:
    return None if function_name == "lambda" else jsontext.digest(function_name)


@dataclass
class Route:
    """One way to a result that takes a call: a task itself, or a model, function or command behind it."""

    # A fallback's name; None for the task itself.
    name: str | None
    # What events call it.
    label: str
    settings: TaskSettings
    task: Task
    acceptance: Acceptance
    check: UserFunction | None
    confirm: Task | None
    lane: Lane
    # It is a fallback, or part of one.
    is_spare: bool
    # Items cannot do without it, so they wait when it is down.
    is_vital: bool
    is_model: bool = False
    # It calls nothing itself: its parts do, each through a chain of its own.
    has_parts: bool = False
    # Why a fallback is no use for the rest of the run.
    broken: Failure | None = None
    # For a fallback with parts, the models that it needs just as the task does.
    shared_lanes: Sequence[Lane] = ()
    # False keeps the usual call cheap: nothing that has happened could stand in its way.
    needs_look_back: bool = True
    # The task, where it is one model call whose reply is stored and replayed.
    prompt: "PromptTask | None" = None

    @cached_property
    def code_digest(self) -> str | None:
        """What knows an action again after the job has given it another name."""
        settings = self.settings
        if settings.python:
            return code_digest(label(settings.python))
        return jsontext.digest(settings.command) if settings.command else None


@dataclass
class Chain:
    """A route, the rules for its errors, and the fallbacks behind it."""

    # task, step, turn, review or tool
    kind: str
    main: Route
    rules: Rules
    fallbacks: list[Route | FallbackSettings]
    # For a value or a cached output, which is JSON already.
    stored_acceptance: Acceptance
    check: UserFunction | None
    # The task around it goes on if it fails.
    is_optional: bool = False
    # Where a model has a fallback that can take over: it opens when the model's answers are of no use.
    answer_watch: AnswerWatch | None = None

    @property
    def name(self) -> str:
        """Of the task, step or tool, whichever of its routes runs."""
        return self.main.label

    @property
    def acts(self) -> bool:
        routes = (route for route in (self.main, *self.fallbacks) if isinstance(route, Route))
        return any(not route.settings.idempotent for route in routes)
