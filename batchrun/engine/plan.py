"""A job made ready to run: its code loaded, its templates compiled, its keys found."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from ..errors import Failure, UsageError
from ..executors.executors import PYTHON_CONCURRENCY, Executors
from ..job.code import load_function, takes_extra
from ..job.load import Job
from ..job.settings import (
    MAX_CONCURRENCY,
    Code,
    FallbackSettings,
    LimitSettings,
    StepSettings,
    TaskSettings,
    ToolSettings,
)
from ..limits.pacer import Pacer
from ..models.providers import PROVIDERS, find_deployment
from ..policy.rules import Predicate, Rules
from ..policy.secrets import Redactor
from ..tasks.acceptance import Acceptance
from ..tasks.call import StepStore, Task
from ..tasks.python import Check, PythonTask
from ..tasks.sequence import SequenceTask
from . import steps
from .answer_watch import AnswerWatch
from .lane import Lane
from .routes import Chain, Route

if TYPE_CHECKING:
    from ..tasks.agent import AgentTask
    from ..tasks.prompt import PromptTask
    from ..tasks.tools.tool import Tool


class _Place(NamedTuple):
    """Where a route stands in the job."""

    where: str
    label: str
    rules: Rules
    name: str | None = None
    is_spare: bool = False
    is_vital: bool = True
    # The named steps before it; None outside `steps`.
    earlier: Sequence[str] | None = None
    # The tool that it runs, or stands in for.
    tool: "Tool | None" = None


class Plan:
    """Making one raises UsageError for anything that would fail every row."""

    # In a rehearsal, what puts a stand-in before each route's task.
    stage: Callable[[Route], None] | None = None

    def __init__(self, job: Job) -> None:
        self.job, settings = job, job.settings
        self.executors = Executors(job.source.folder, settings.executor)
        self.store: StepStore = steps
        # Parts come before the task that they are part of, and a task before its fallbacks.
        self.routes: list[Route] = []
        self.chains: list[Chain] = []
        self._model_lanes: dict[tuple[str, str], Lane] = {}
        # How each lane of Python functions makes its gate, given the usual concurrency.
        self._python_gates: dict[Lane, Callable[[int], Pacer]] = {}
        self._agents: list[AgentTask] = []
        # By where the job names them, so that a fallback agent shares the task's.
        self._tools: dict[str, list[tuple[Tool, Chain]]] = {}
        self._servers: list[tuple[ToolSettings, _Place]] = []
        place = self._within(_Place("task", "task", Rules(settings.retry)), {}, settings.errors)
        self.chain = self._chain("task", settings.task, job.fallbacks, place, "fallback")
        self.main = self.chain.main
        self.has_parts = any(route.has_parts for route in self.routes)
        self._equip_agents()
        names = [provider.key_variable for provider in PROVIDERS.values()]
        names += [route.settings.api_key_env for route in self.routes]
        self.redactor = Redactor(os.environ, set(filter(None, names)))
        for route in self.routes:
            if route.is_model:
                cast("PromptTask", route.task).model.credentials.hide_with(self.redactor.hide)
        for key in self._budgets():
            if not self._model_lanes:
                raise UsageError(f"{key} needs a prompt task: only there is the cost known. Remove it.")

    @property
    def is_slow_to_open(self) -> bool:
        return bool(self._servers) or self.job.settings.executor == "ray"

    @property
    def declares_actions(self) -> bool:
        """An MCP server's tools are not known until it is opened, so one counts as acting."""
        return bool(self._servers) or any(chain.acts for chain in self.chains)

    @property
    def can_act(self) -> bool:
        """A function that takes `ctx` may act through `ctx.step`."""
        tasks = (route.task for route in self.routes)
        return self.declares_actions or any(
            isinstance(task, PythonTask) and task.takes_context for task in tasks
        )

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Start the MCP servers and the cluster, and learn their tools and its CPUs."""
        with contextlib.ExitStack() as stack:
            for settings, place in self._servers:
                try:
                    from ..tasks.tools.mcp import McpServer
                except ImportError:
                    raise UsageError(
                        f"{settings.where} needs the MCP SDK. Install batchrun with its `mcp` extra."
                    ) from None
                assert settings.mcp
                server = McpServer(settings.mcp, self.job.source.folder, settings.where)
                tools = stack.enter_context(server.opened())
                self._tools[settings.where] = [self._tool_chain(tool, settings, place) for tool in tools]
            self._equip_agents()
            stack.enter_context(self.executors.opened())
            for lane, make_gate in self._python_gates.items():
                lane.gate = make_gate(min(self.executors.concurrency, MAX_CONCURRENCY))
            for route in self.routes:
                if self.stage:
                    self.stage(route)
            yield

    def check_columns(self, columns: Collection[str], hidden: Collection[str]) -> None:
        for route in self.routes:
            route.task.check_columns(columns, hidden)

    def notes(self) -> list[str]:
        """What looks like a mistake in the job's prompts. A reviewer gets the draft, and needs no column."""
        routes = (chain.main for chain in self.chains if chain.kind != "review" and not chain.main.is_spare)
        return [note for route in routes if route.prompt for note in route.prompt.notes()]

    def _budgets(self) -> list[str]:
        settings = self.job.settings
        given = {
            "limits.max_cost": settings.limits.max_cost,
            "task.max_item_cost": settings.task.max_item_cost,
        }
        return [key for key, value in given.items() if value]

    def _within(self, place: _Place, retry: dict[str, Any], errors: Sequence[Any]) -> _Place:
        def adapted(function: Callable[..., Any], where: str) -> Predicate:
            return (
                function if takes_extra(function, "error, row", where) else lambda error, row: function(error)
            )

        predicates: dict[object, Predicate] = {
            when: adapted(
                load_function(when, self.job.source.folder, f"{rule.name}.when"), f"{rule.name}.when"
            )
            for rule in errors
            for when in rule.when
            if callable(when) or ":" in when
        }
        return place._replace(rules=place.rules.under(retry, errors, predicates))

    def _chain(
        self, kind: str, task: TaskSettings, fallbacks: Sequence[FallbackSettings], place: _Place, where: str
    ) -> Chain:
        """`where` is that of the fallbacks."""
        main = self._route(task, place)
        acceptance = Acceptance(task, main.task.allowed_empty)
        behind: list[Route | FallbackSettings] = []
        for index, fallback in enumerate(fallbacks):
            label = fallback.name if kind == "task" else f"{place.label}/{fallback.name}"
            spare = place._replace(
                where=f"{where}.{index}", label=label, name=fallback.name, is_spare=True, is_vital=False
            )
            behind.append(self._route(fallback.task, spare) if fallback.task else fallback)
            try:
                if fallback.kind == "value":
                    acceptance.accept(fallback.value)
            except Failure as failure:
                raise UsageError(
                    f"{spare.where}.value would always be rejected: {failure.message}. "
                    f"Give a value that {place.where}.output and {place.where}.empty allow."
                ) from None
        self.chains.append(Chain(kind, main, place.rules, behind, acceptance, self._check(task, place)))
        if task.prompt and task.idempotent and any(isinstance(spare, Route) for spare in behind):
            self.chains[-1].answer_watch = AnswerWatch(self.job.settings.breaker)
        return self.chains[-1]

    def _part(
        self, kind: str, part: StepSettings, task: TaskSettings, place: _Place, optional: bool
    ) -> Chain:
        place = self._within(place, part.retry, part.errors)._replace(
            where=part.where, is_vital=place.is_vital and not optional
        )
        chain = self._chain(kind, task, part.fallbacks, place, f"{part.where}.fallback")
        chain.is_optional = optional
        return chain

    def _check(self, task: TaskSettings, place: _Place) -> Check | None:
        return (
            Check(task.check, self.executors, "output, row", f"{place.where}.check") if task.check else None
        )

    def _route(self, settings: TaskSettings, place: _Place) -> Route:
        has_parts = bool(settings.steps or settings.is_agent)
        first_part, task = len(self.routes), self._task(settings, place)
        for template in task.templates if place.earlier is not None else ():
            template.allow_steps(place.earlier or ())
        # A task with parts gives what one of them gave, and that has been judged.
        judged = TaskSettings(empty=()) if has_parts else settings
        route = Route(
            place.name,
            place.label,
            settings,
            task,
            Acceptance(judged, task.allowed_empty, gives_text=not settings.python),
            self._check(judged, place),
            self._function(settings.confirm, place, "confirm") if settings.confirm else None,
            self._lane(settings, task, place, has_parts),
            place.is_spare,
            place.is_vital,
            is_model=bool(settings.prompt) and not has_parts,
            has_parts=has_parts,
        )
        if route.is_model and settings.idempotent:
            route.prompt = cast("PromptTask", task)
        is_plain = settings.idempotent and not (has_parts or place.is_spare)
        route.needs_look_back = not is_plain or bool(self.job.settings.task.max_item_cost)
        if has_parts and place.is_spare:
            vital = {other.lane for other in self.routes if other.is_vital}
            route.shared_lanes = [part.lane for part in self.routes[first_part:] if part.lane in vital]
        self.routes.append(route)
        return route

    def _function(self, code: Code, place: _Place, key: str) -> Task:
        if not place.tool:
            return PythonTask(code, self.executors, f"{place.where}.{key}")
        from ..tasks.tools.python import ToolCompanion

        return ToolCompanion(code, self.executors, place.tool, f"{place.where}.{key}")

    def _task(self, settings: TaskSettings, place: _Place) -> Task:
        if place.tool and not place.name:
            return place.tool
        if settings.python:
            return self._function(settings.python, place, "python")
        if settings.steps:
            return self._sequence(settings, place)
        if settings.is_agent:
            return self._agent(settings, place)
        # Imported on need: aiohttp alone takes a tenth of a second.
        if settings.command:
            from ..tasks.command import CommandTask

            return CommandTask(
                settings,
                self.job.source.folder,
                f"{place.where}.command",
                lambda text: self.redactor.text(text),
            )
        from ..tasks.prompt import PromptTask

        return PromptTask(settings, self.job.source.folder, place.where, is_vital=place.is_vital)

    def _sequence(self, settings: TaskSettings, place: _Place) -> Task:
        chains: dict[str, Chain] = {}
        for step in settings.steps:
            own = place._replace(label=step.name, earlier=list(chains))
            chains[step.name] = self._part("step", step, step.task, own, step.optional)
        task = SequenceTask(chains, steps)
        task.allowed_empty = chains[settings.steps[-1].name].main.task.allowed_empty
        return task

    def _agent(self, settings: TaskSettings, place: _Place) -> Task:
        from ..tasks import reflection
        from ..tasks.agent import AgentTask
        from ..tasks.prompt import PromptTask

        inner, reviews = place._replace(name=None), None
        turn = dataclasses.replace(
            settings, tools=(), reflect=None, protocol=find_deployment(settings, place.where).protocol
        )
        turns = self._chain("turn", turn, (), inner, "")
        if settings.reflect:
            reviewing = inner._replace(where=f"{place.where}.reflect", label=f"{place.label}/review")
            reviews = self._chain("review", reflection.reviewer(settings.reflect), (), reviewing, "")
        for tool in settings.tools:
            if tool.where not in self._tools:
                self._add_tool(tool, inner)
        assert isinstance(turns.main.task, PromptTask)
        self._agents.append(AgentTask(settings, place.label, turns.main.task, turns, reviews, steps))
        return self._agents[-1]

    def _add_tool(self, settings: ToolSettings, place: _Place) -> None:
        self._tools[settings.where] = []
        if not (code := settings.task.python):
            self._servers.append((settings, place))
            return
        from ..tasks.tools.python import PythonTool

        idempotent, where = settings.task.idempotent, f"{settings.where}.python"
        tool = PythonTool(code, self.executors, settings.name, settings.description, idempotent, where)
        self._tools[settings.where].append(self._tool_chain(tool, settings, place))

    def _tool_chain(self, tool: "Tool", settings: ToolSettings, place: _Place) -> tuple["Tool", Chain]:
        task = dataclasses.replace(settings.task, idempotent=tool.idempotent)
        return tool, self._part(
            "tool", settings, task, place._replace(label=tool.spec.name, tool=tool), optional=True
        )

    def _equip_agents(self) -> None:
        for agent in self._agents:
            tools: dict[str, tuple[Tool, Chain]] = {}
            for settings in agent.settings.tools:
                for tool, chain in self._tools[settings.where]:
                    if tools.setdefault(tool.spec.name, (tool, chain))[0] is not tool:
                        raise UsageError(
                            f"{settings.where}: two tools are called {tool.spec.name!r}. Give one a `name`, "
                            "or pick among a server's with `only`."
                        )
            agent.equip(tools)

    def _lane(self, settings: TaskSettings, task: Task, place: _Place, has_parts: bool) -> Lane:
        job = self.job.settings
        model = cast("PromptTask", task).model if settings.prompt and not has_parts else None
        # `rpm` and `tpm` are for each model that the task needs; with none, they are for the task itself.
        is_limited = not place.is_spare if model else place.where == "task" and not self._model_lanes
        limits = job.limits if is_limited else LimitSettings(job.limits.concurrency)
        # Tools are bounded by the agents that call them, unless each call takes a process.
        takes_slot = not has_parts and not place.tool
        if not takes_slot and (has_parts or job.executor == "thread"):
            limits = dataclasses.replace(limits, concurrency=MAX_CONCURRENCY)

        def make_gate(usual: int | None) -> Pacer:
            return Pacer(
                dataclasses.replace(limits, concurrency=limits.concurrency or usual),
                job.breaker,
                timeout=settings.timeout,
                max_wait=job.retry.max_wait,
                hosting=model.deployment.hosting if model else None,
            )

        usual = None if model else os.cpu_count() or 1 if settings.command else PYTHON_CONCURRENCY
        lane = Lane(place.label, make_gate(usual), takes_slot=takes_slot, is_model=bool(model))
        if settings.python:
            self._python_gates[lane] = make_gate
        if not model:
            return lane
        for key in self._budgets():
            if not model.pricing.is_known:
                raise UsageError(
                    f"{key} needs the price of {settings.model}, which is unknown. Give it in dollars for a "
                    f"million tokens, as in {place.where}.price: {{input: 0.25, output: 2}}."
                )
        return self._model_lanes.setdefault((model.deployment.base_url, model.deployment.model), lane)
