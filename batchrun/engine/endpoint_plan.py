"""Which endpoint each of a job's tasks gets, and under which limits."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

from ..errors import UsageError
from ..executors.executors import Executors
from ..job.setting_types import MAX_CONCURRENCY
from ..job.settings import LimitSettings, Settings
from ..job.task_settings import TaskSettings
from ..limits.endpoint import Endpoint
from ..limits.pacer import Pacer
from ..limits.pool import Member, Pool, PoolPacer
from ..models.prices import Usage
from ..tasks.packer import Packer
from ..tasks.steps import Place, Route
from ..tasks.task import Task

if TYPE_CHECKING:
    from ..models.model import Model

# The most of `limits.tpm` or `limits.max_cost` that one shared request may take.
SHARE_OF_A_LIMIT = 0.1


class EndpointPlan:
    def __init__(self, settings: Settings, executors: Executors) -> None:
        self._job, self._executors = settings, executors
        budgets = {
            "limits.max_cost": settings.limits.max_cost,
            "task.max_item_cost": settings.task.max_item_cost,
        }
        self._budget = next((key for key, value in budgets.items() if value), None)
        # By address and name. Tasks that ask the same model share its endpoint.
        self._of_models: dict[Hashable, Endpoint] = {}
        # How each endpoint of Python functions makes its pacer, given the executor's concurrency.
        self._python_pacers: dict[Endpoint, Callable[[int], Pacer]] = {}

    def for_model(self, model: Model, settings: TaskSettings, place: Place) -> Endpoint:
        if self._budget and not model.pricing.is_known:
            raise UsageError(
                f"{self._budget} needs the price of {settings.model}, which is unknown. Give it in dollars "
                f"for a million tokens, as in {place.where}.price: {{input: 0.25, output: 2}}."
            )
        # `rpm` and `tpm` are for each model that the task needs.
        limits = LimitSettings(self._job.limits.concurrency) if place.is_fallback else self._job.limits
        if settings.endpoints:
            pacer = PoolPacer(self._members(model, settings, limits), limits.concurrency, self._job.breaker)
            pool = Pool(place.label, pacer, takes_slot=True, is_model=True)
            return self._of_models.setdefault((repr(settings.endpoints), settings.model), pool)
        endpoint = Endpoint(place.label, self._pacer(limits, settings, model), takes_slot=True, is_model=True)
        return self._of_models.setdefault((model.deployment.base_url, model.deployment.model), endpoint)

    def _members(self, model: Model, settings: TaskSettings, limits: LimitSettings) -> list[Member]:
        members = []
        for number, (written, served) in enumerate(zip(settings.endpoints, model.members, strict=True)):
            own = LimitSettings(
                written.concurrency or limits.concurrency,
                written.rpm or limits.rpm,
                written.tpm or limits.tpm,
            )
            name = f"endpoints.{number} ({served.deployment.description})"
            members.append(Member(number, name, self._pacer(own, settings, served)))
        return members

    def bound_requests(self, packer: Packer, model: Model, settings: TaskSettings) -> None:
        """Limits learn a request's cost only afterwards, so none may be a large part of one.

        A token is at least a byte.
        """
        limits = self._job.limits
        for tpm in filter(None, [limits.tpm, *(member.tpm for member in settings.endpoints)]):
            packer.most_bytes = min(packer.most_bytes, tpm * SHARE_OF_A_LIMIT)
        if limits.max_cost and (token_price := model.pricing.cost(Usage(1))):
            packer.most_bytes = min(packer.most_bytes, limits.max_cost / token_price * SHARE_OF_A_LIMIT)

    def for_code(self, task: Task, settings: TaskSettings, place: Place) -> Endpoint:
        """For a function, a command, a tool or a plug-in."""
        # Where the code names a model, `rpm` is for that.
        has_rpm = place.where == "task" and not settings.model
        limits = self._job.limits if has_rpm else LimitSettings(self._job.limits.concurrency)
        # Tools are bounded by the agents that call them, unless each call takes a process.
        if place.tool and not self._executors.always_isolates:
            limits = dataclasses.replace(limits, concurrency=MAX_CONCURRENCY)

        def make_pacer(usual: int | None) -> Pacer:
            return self._pacer(dataclasses.replace(limits, concurrency=limits.concurrency or usual), settings)

        endpoint = Endpoint(
            place.label, make_pacer(task.concurrency), takes_slot=not place.tool, is_model=False
        )
        endpoint.is_paid, endpoint.waits_on_model = bool(settings.cost), bool(settings.model)
        if settings.python:
            self._python_pacers[endpoint] = make_pacer
        return endpoint

    def for_workflow_rows(self, routes: Sequence[Route]) -> Endpoint | None:
        """Where no step asks a model, `rpm` is for the rows themselves. A fallback's model has no `rpm`."""
        asks_a_model = any(route.endpoint.is_model and not route.place.is_fallback for route in routes)
        if asks_a_model or not self._job.limits.rpm:
            return None
        limits = dataclasses.replace(self._job.limits, concurrency=MAX_CONCURRENCY)
        return Endpoint("task", self._pacer(limits, self._job.task), takes_slot=False, is_model=False)

    @property
    def has_budget(self) -> bool:
        return self._budget is not None

    def hold_to_budget(self, routes: Sequence[Route]) -> None:
        """Where no cost is known otherwise, it has to come from functions that call `ctx.charge`."""
        if not self._budget or any(route.endpoint.is_paid for route in routes):
            return
        if not (charging := [route for route in routes if route.task.takes_context]):
            raise UsageError(
                f"{self._budget} needs to know what is spent. Name the `model` that the task calls, read the "
                "cost from its output with task.cost, or call ctx.charge."
            )
        for route in charging:
            route.endpoint.is_paid = True

    def fit_to_executor(self) -> None:
        """A cluster's size is known only once it is opened."""
        for endpoint, make_pacer in self._python_pacers.items():
            endpoint.pacer = make_pacer(min(self._executors.concurrency, MAX_CONCURRENCY))

    def _pacer(self, limits: LimitSettings, task: TaskSettings, model: Model | None = None) -> Pacer:
        job = self._job
        return Pacer(
            limits,
            job.breaker,
            timeout=task.timeout,
            max_wait=job.retry.max_wait,
            hosting=model.deployment.hosting if model else None,
        )
