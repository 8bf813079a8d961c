"""A job made ready to run: its code loaded, its templates compiled, its keys found."""

import contextlib
import os
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, cast

from ..checkpoint.steps import StepKind
from ..errors import Failure, UsageError
from ..executors.executors import Executors
from ..job.approve import ApproveIf
from ..job.elements import ForEach
from ..job.kinds import load_kind
from ..job.load import Job
from ..job.predicates import load_predicates
from ..job.task_parts import every_task
from ..job.task_settings import (
    FallbackSettings,
    ModelCascadeSettings,
    PluginTaskSettings,
    StepSettings,
    TaskSettings,
)
from ..limits.answer_breaker import AnswerBreaker
from ..limits.endpoint import Endpoint
from ..models.providers import PROVIDERS
from ..policy.rules import Rules
from ..policy.secrets import Redactor
from ..tasks.acceptance import Acceptance
from ..tasks.approval import Approval
from ..tasks.command_check import CommandCheck
from ..tasks.plugin import PluginTask
from ..tasks.python import Check, PythonTask
from ..tasks.steps import Place, Route, Step, Workflow
from ..tasks.task import Role, Setup, Task
from .endpoint_plan import EndpointPlan
from .workspace_plan import workspaces_for

if TYPE_CHECKING:
    from ..models.gateway import Gateway
    from ..tasks.metered.access import ModelAccess
    from ..tasks.prompt.first_model import FirstModel
    from ..tasks.prompt.task import PromptTask


class Plan:
    """Making one raises UsageError for anything that would fail every row. It is the workflows' `Planner`."""

    def __init__(self, job: Job) -> None:
        self.job, settings = job, job.settings
        self.executors = Executors(job.source.folder, settings.executor)
        self.workspaces = workspaces_for(job)
        tasks = list(every_task(settings.task, job.fallbacks))
        self._has_servers = any(tool.mcp for task in tasks for tool in task.tools)
        # In the order that a row meets them.
        self.routes: list[Route] = []
        self.steps: list[Step] = []
        self._endpoint_plan = EndpointPlan(settings, self.executors)
        # For the functions and commands that name a model, by their place in the job file.
        self.model_access: dict[str, ModelAccess] = {}
        self.gateway: Gateway | None = None
        self._conditions: list[ApproveIf | ForEach] = []
        # The input's, and those of them that are hidden.
        self._columns: tuple[Collection[str], Collection[str]] | None = None
        self._shared: dict[Hashable, Any] = {}
        self._to_open: list[Callable[[], AbstractContextManager[Any]]] = []
        rules = Rules(settings.retry, settings.errors, load_predicates(settings.errors, job.source.folder))
        # The job's own task.
        self.step = self._step("task", settings.task, Place("task", "task", rules), job.fallbacks, "fallback")
        self.first_model = self._first_model(rules)
        self._endpoint_plan.hold_to_budget(self.routes)
        if self.workspaces:
            templates = (template for route in self.routes for template in route.task.templates)
            self.workspaces.task_reads_path = any("path" in template.columns for template in templates)
        if self.workspaces and self.executors.codes and self.executors.chosen.is_remote:
            raise UsageError(
                "task.workspace is a folder on this machine, which Ray's nodes cannot reach. "
                "Use `executor: process`."
            )
        # It is made after the job's code has been imported, as that may have put keys in the environment.
        names = [provider.key_variable for provider in PROVIDERS.values()] + [t.api_key_env for t in tasks]
        names += [name for task in tasks if isinstance(task, PluginTaskSettings) for name in task.variables]
        names += [member.api_key_env for task in tasks for member in task.endpoints]
        names += [name for task in tasks for tool in task.tools if tool.mcp for name in tool.mcp.variables]
        names += [name for recipient in settings.notify for name in recipient.variables]
        self.redactor = Redactor(os.environ, set(filter(None, names)))
        for route in self.routes:
            if route.endpoint.is_model:
                cast("PromptTask", route.task).model.hide_keys_with(self.redactor.hide)
        main = self.step.main
        # The endpoint that paces the start of rows, if one does.
        self.entry = (
            main.endpoint if isinstance(main, Route) else self._endpoint_plan.for_workflow_rows(self.routes)
        )
        # Whether a row with no doubt from an earlier run can make its first call without looking back.
        self.always_calls = settings.task.idempotent and not settings.task.max_item_cost

    @property
    def endpoints(self) -> list[Endpoint]:
        return list(dict.fromkeys(filter(None, [self.entry, *(route.endpoint for route in self.routes)])))

    @property
    def required_endpoints(self) -> list[Endpoint]:
        return list(dict.fromkeys(route.endpoint for route in self.routes if route.place.is_required))

    @property
    def read_columns(self) -> set[str]:
        """Those that the task's templates name. A function's are not known."""
        routes = (route for route in self.routes if not route.place.is_fallback)
        return {name for route in routes for template in route.task.templates for name in template.columns}

    @property
    def is_slow_to_open(self) -> bool:
        return self._has_servers or self.executors.is_slow_to_open

    @property
    def declares_actions(self) -> bool:
        """An MCP server's tools are not known until it is opened, so one counts as acting."""
        return self._has_servers or any(step.acts or step.main.approval for step in self.steps)

    @property
    def can_act(self) -> bool:
        """A function that takes `ctx` may act through `ctx.step`."""
        return self.declares_actions or any(route.task.takes_context for route in self.routes)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Start the MCP servers and the cluster, and learn their tools and its CPUs."""
        with contextlib.ExitStack() as stack:
            for opened in self._to_open:
                stack.enter_context(opened())
            self._check_conditions()
            stack.enter_context(self.executors.opened())
            self._endpoint_plan.fit_to_executor()
            yield

    async def close(self) -> None:
        """On the run's event loop, once the last row has ended."""
        self.executors.close()
        if self.gateway:
            await self.gateway.close()
        for route in self.routes:
            await route.task.close()

    def check_columns(self, columns: Collection[str], hidden: Collection[str]) -> None:
        for route in self.routes:
            route.task.check_columns(columns, hidden)
            for template in route.check.templates if route.check else ():
                template.check_columns(columns, hidden)
        self._columns = columns, hidden
        self._check_conditions()

    def _check_conditions(self) -> None:
        """Those of an MCP server's tools are known only once it has been opened."""
        if self._columns:
            for condition in self._conditions:
                condition.check_columns(*self._columns)

    def notes(self) -> list[str]:
        """What looks like a mistake in the job. A reviewer gets the draft, and needs no column."""
        steps = (step for step in self.steps if step.kind != "review" and not step.main.place.is_fallback)
        notes = [note for step in steps if step.prompt for note in step.prompt.notes()]
        if isinstance(self.step.main, Workflow):
            notes += self.step.main.notes()
        return notes + self.workspaces.notes() if self.workspaces else notes

    def inner_step(self, kind: StepKind, task: TaskSettings, place: Place) -> Step:
        return self._step(kind, task, place, (), "")

    def written_step(self, kind: StepKind, written: StepSettings, place: Place, *, optional: bool) -> Step:
        predicates = load_predicates(written.errors, self.job.source.folder)
        place = place._replace(where=written.where, rules=place.rules.under(written, predicates))
        if optional and place.is_required:
            place = place._replace(role=Role.OPTIONAL)
        if written.for_each:
            place = place._replace(has_item=True)
        step = self._step(kind, written.task, place, written.fallbacks, f"{written.where}.fallback")
        step.is_optional = optional
        if written.for_each:
            acts = any(
                each.approve or not each.idempotent for each in every_task(written.task, written.fallbacks)
            )
            step.for_each = ForEach(written.for_each, f"{written.where}.for_each", acts=acts)
            step.for_each.allow_steps(place.earlier or ())
            self._conditions.append(step.for_each)
        return step

    def setup(self, place: Place) -> Setup:
        return Setup(
            place.where,
            place.role,
            self.job.source.folder,
            self.executors,
            lambda text: self.redactor.text(text),
            self.workspaces,
        )

    def shared[T](self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._shared:
            self._shared[key] = make()
        return cast(T, self._shared[key])

    def while_running(self, opened: Callable[[], AbstractContextManager[Any]]) -> None:
        self._to_open.append(opened)

    def _step(
        self,
        kind: StepKind,
        task: TaskSettings,
        place: Place,
        fallbacks: Sequence[FallbackSettings],
        where: str,
    ) -> Step:
        """`where` is that of the fallbacks."""
        first_route = len(self.routes)
        main = self._route_or_workflow(task, place)
        step = Step(kind, main, [], Acceptance(task, main.allowed_empty), self._check(task, place))
        for index, fallback in enumerate(fallbacks):
            label = fallback.name if kind == "task" else f"{place.label}/{fallback.name}"
            own = place._replace(
                where=f"{where}.{index}", label=label, role=Role.FALLBACK, fallback_name=fallback.name
            )
            if fallback.kind == "value":
                _check_value(fallback.value, step.acceptance, own.where, place.where)
            step.fallbacks.append(self._route_or_workflow(fallback.task, own) if fallback.task else fallback)
        for route in step.routes:
            if route.settings.approve:
                route.approval = self._approval(route, fallbacks if route is main else ())
        # The breaker would send rows to a fallback before anyone was asked.
        if (
            task.prompt
            and task.idempotent
            and not task.approve
            and any(fallback.task for fallback in fallbacks)
        ):
            endpoint = self.routes[first_route].endpoint
            step.answer_breaker = AnswerBreaker(self.job.settings.breaker, endpoint)
        self.steps.append(step)
        return step

    def _first_model(self, rules: Rules) -> FirstModel | None:
        """A cascade's. Its route comes last, as only the feed calls it."""
        cascade = self.job.settings.task.cascade
        if not isinstance(cascade, ModelCascadeSettings):
            return None
        from ..tasks.prompt.first_model import FirstModel, refuse_protocol_without_logprobs

        place = Place("task.cascade.first", "cascade.first", rules)
        # This comes before the search for its key, which would be of no use.
        refuse_protocol_without_logprobs(cascade.task, place.where)
        # Like a fallback, it skips no row, and takes a row's request that names the job's model.
        task = load_kind(cascade.task.kind)(cascade.task, self.setup(place._replace(role=Role.FALLBACK)))
        assert self.step.prompt
        has_prices = self.step.prompt.model.pricing.has_prices
        return FirstModel(self._route(task, cascade.task, place), job_has_prices=has_prices)

    def _route_or_workflow(self, settings: TaskSettings, place: Place) -> Route | Workflow:
        if place.tool:
            task = self._companion(settings, place, "python") if place.fallback_name else place.tool
            return self._route(task, settings, place)
        kind = load_kind(settings.kind)
        if not issubclass(kind, Workflow):
            task = kind(settings, self.setup(place))
            return self._route(
                PluginTask(task) if isinstance(settings, PluginTaskSettings) else task, settings, place
            )
        required, first_route = self.required_endpoints, len(self.routes)
        workflow: Workflow = kind(settings, place, self)
        if place.is_fallback:
            own = (route.endpoint for route in self.routes[first_route:])
            workflow.shared_endpoints = [endpoint for endpoint in own if endpoint in required]
        return workflow

    def _route(self, task: Task, settings: TaskSettings, place: Place) -> Route:
        if place.earlier is not None:
            for template in task.templates:
                template.allow_steps(place.earlier, has_item=place.has_item)
        if settings.cost:
            from ..tasks.reported_cost import ReportsCost

            task = ReportsCost(task, settings.cost, place.where)
        prompt = cast("PromptTask", task) if settings.prompt or settings.embed else None
        if prompt:
            endpoint = self._endpoint_plan.for_model(prompt.model, settings, place)
            if task.packer:
                self._endpoint_plan.bound_requests(task.packer, prompt.model, settings)
        else:
            endpoint = self._endpoint_plan.for_code(task, settings, place)
        route = Route(
            place,
            settings,
            task,
            endpoint,
            Acceptance(settings, task.allowed_empty, gives_text=task.gives_text),
            self._check(settings, place),
            self._companion(settings, place, "confirm") if settings.confirm else None,
            prompt if settings.idempotent else None,
            task.packer,
        )
        self.routes.append(route)
        if settings.is_metered:
            self.model_access[place.where] = self._model_access(settings, place)
        return route

    def _model_access(self, settings: TaskSettings, place: Place) -> ModelAccess:
        from ..models.gateway import Gateway
        from ..tasks.metered.access import ModelAccess

        self.gateway = self.gateway or Gateway()
        access = ModelAccess(settings, place, self, self.gateway, has_budget=self._endpoint_plan.has_budget)
        # The code has a slot already. If its model calls needed one too, they could wait for it for ever.
        access.endpoint.takes_slot = False
        return access

    def _approval(self, route: Route, fallbacks: Sequence[FallbackSettings]) -> Approval:
        place, spares = route.place, {each.name: each.task for each in fallbacks if each.task}
        approval = Approval(
            route.task, route.settings, place.where, place.tool, spares, self.job.source.folder
        )
        if condition := approval.condition:
            if place.tool:
                condition.allow_arguments(place.tool.known_arguments, place.tool.owner)
            if place.earlier is not None:
                condition.allow_steps(place.earlier, has_item=place.has_item)
            self._conditions.append(condition)
        return approval

    def _check(self, task: TaskSettings, place: Place) -> Check | CommandCheck | None:
        if not task.check:
            return None
        if isinstance(task.check, tuple):
            check = CommandCheck(task.check, self.setup(place))
            for template in check.templates if place.earlier is not None else ():
                template.allow_steps(place.earlier or (), has_item=place.has_item)
            return check
        return Check(task.check, self.executors, "output, row", f"{place.where}.check")

    def _companion(self, settings: TaskSettings, place: Place, key: str) -> Task:
        """A function that goes with a task. One that goes with a tool gets the tool's arguments."""
        if not place.tool:
            return PythonTask(settings, self.setup(place), key)
        from ..tasks.tools.python import ToolCompanion

        return ToolCompanion(settings, self.setup(place), key, place.tool)


def _check_value(value: Any, acceptance: Acceptance, where: str, task_where: str) -> None:
    try:
        acceptance.accept(value)
    except Failure as failure:
        raise UsageError(
            f"{where}.value would always be rejected: {failure.message}. "
            f"Give a value that {task_where}.output and {task_where}.empty allow."
        ) from None
