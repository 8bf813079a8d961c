"""A job made ready to run: its code loaded, its templates compiled, its keys found."""

import dataclasses
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from ..errors import Failure, UsageError
from ..job.code import load_function, takes_extra
from ..job.load import Job
from ..job.settings import Code, FallbackSettings, LimitSettings, TaskSettings
from ..models.providers import PROVIDERS
from ..policy.gate import Gate
from ..policy.rules import Predicate, Rules
from ..policy.secrets import Redactor
from ..tasks.acceptance import Acceptance
from ..tasks.call import Task
from ..tasks.python import Executors, PythonTask, UserFunction
from .lane import Lane

PYTHON_CONCURRENCY = 8


@dataclass
class Route:
    """One way to a result that takes a call: the task itself, or a model, function or command behind it."""

    # None for the task itself.
    name: str | None
    settings: TaskSettings
    task: Task
    acceptance: Acceptance
    check: UserFunction | None
    confirm: UserFunction | None
    lane: Lane
    is_model: bool
    # Why a fallback is no use for the rest of the run.
    broken: Failure | None = None


class Plan:
    """Making one raises UsageError for anything that would fail every row."""

    def __init__(self, job: Job) -> None:
        self.job = job
        settings = job.settings
        self.executors = Executors(job.source.folder, settings.executor)
        self.rules = Rules(settings.retry, settings.errors, self._predicates())
        self.main = self._route(None, settings.task, settings.limits, "task")
        # `rpm` and `tpm` describe the task's own endpoint.
        limits = LimitSettings(settings.limits.concurrency)
        self.fallbacks: list[Route | FallbackSettings] = [
            self._route(fallback.name, fallback.task, limits, f"fallback.{index}")
            if fallback.task
            else fallback
            for index, fallback in enumerate(job.fallbacks)
        ]
        self.routes = [self.main, *(route for route in self.fallbacks if isinstance(route, Route))]
        # For a value or a cached output, which is JSON already.
        self.stored_acceptance = Acceptance(settings.task, self.main.task.allowed_empty)
        self._check_values()
        names = [provider.key_variable for provider in PROVIDERS.values()]
        names += [route.settings.api_key_env for route in self.routes]
        self.redactor = Redactor(os.environ, set(filter(None, names)))

    def check_columns(self, columns: Collection[str], hidden: Collection[str]) -> None:
        for route in self.routes:
            for template in route.task.templates:
                template.check_columns(columns, hidden)

    def _route(self, name: str | None, settings: TaskSettings, limits: LimitSettings, where: str) -> Route:
        task = self._task(settings, where)
        is_model = settings.kind == "prompt"
        if not limits.concurrency and not is_model:
            usual = PYTHON_CONCURRENCY if settings.python else os.cpu_count() or 1
            limits = dataclasses.replace(limits, concurrency=usual)
        gate = Gate(
            limits,
            self.job.settings.breaker,
            timeout=settings.timeout,
            max_wait=self.job.settings.retry.max_wait,
            one_address=is_model,
            lone_first_call=task.calls_model,
        )
        return Route(
            name,
            settings,
            task,
            Acceptance(settings, task.allowed_empty, gives_text=not settings.python),
            self._function(settings.check, "output, row", "task.check"),
            self._function(settings.confirm, "row, ctx", f"{where}.confirm"),
            Lane(name or "task", gate),
            is_model,
        )

    def _task(self, settings: TaskSettings, where: str) -> Task:
        if settings.python:
            return PythonTask(settings.python, self.executors, f"{where}.python")
        # Imported on need: aiohttp alone takes a tenth of a second.
        if settings.command:
            from ..tasks.command import CommandTask

            return CommandTask(settings, self.job.source.folder, f"{where}.command")
        from ..tasks.prompt import PromptTask

        return PromptTask(settings, where)

    def _function(self, code: Code | None, parameters: str, where: str) -> UserFunction | None:
        return UserFunction(code, self.executors, parameters, where) if code else None

    def _predicates(self) -> dict[object, Predicate]:
        def adapted(function: Callable[..., Any], where: str) -> Predicate:
            return (
                function if takes_extra(function, "error, row", where) else lambda error, row: function(error)
            )

        return {
            when: adapted(load_function(when, self.job.source.folder, where), where)
            for index, rule in enumerate(self.job.settings.errors)
            for where in [f"errors.{index}.when"]
            for when in rule.when
            if callable(when) or ":" in when
        }

    def _check_values(self) -> None:
        for index, fallback in enumerate(self.job.fallbacks):
            try:
                if fallback.kind == "value":
                    self.stored_acceptance.accept(fallback.value)
            except Failure as failure:
                raise UsageError(
                    f"fallback.{index}.value would always be rejected: {failure.message}. "
                    "Give a value that task.output and task.empty allow."
                ) from None
