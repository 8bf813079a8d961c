"""A prompt with `tools` or `reflect`."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from ... import jsontext
from ...errors import Failure, UsageError
from ...job.task_settings import TaskSettings
from ...models.providers import find_deployment
from ..call import Call
from ..steps import Place, Planner, Step, Steps, Workflow
from ..tools.tool import Tool
from ..tools.toolset import Toolset
from . import reflection
from .conversation import Agent, Conversation


class AgentWorkflow(Workflow):
    def __init__(self, settings: TaskSettings, place: Place, planner: Planner) -> None:
        super().__init__(settings, place, planner)
        inner = place._replace(fallback_name=None)
        protocol = find_deployment(settings, place.where).protocol
        turn = dataclasses.replace(settings, tools=(), reflect=None, protocol=protocol)
        self._turns, self._reviews = planner.inner_step("turn", turn, inner), None
        self.first_step = self._turns
        if settings.reflect:
            reviewing = inner._replace(where=f"{place.where}.reflect", label=f"{place.label}/review")
            self._reviews = planner.inner_step("review", reflection.reviewer(settings.reflect), reviewing)
        # A fallback agent inherits the task's tools, and must not start their servers again.
        self._toolsets = {
            written.where: planner.shared(written.where, functools.partial(Toolset, written, inner, planner))
            for written in settings.tools
        }
        self._offer_tools()
        planner.while_running(self._with_the_servers_tools)

    @contextlib.contextmanager
    def _with_the_servers_tools(self) -> Iterator[None]:
        self._offer_tools()
        yield

    def _offer_tools(self) -> None:
        tools: dict[str, tuple[Tool, Step]] = {}
        for where, toolset in self._toolsets.items():
            for tool, step in toolset.tools:
                if tool.spec.name in tools:
                    raise UsageError(
                        f"{where}: two tools are called {tool.spec.name!r}. Give one a `name`, "
                        "or pick among a server's with `only`."
                    )
                tools[tool.spec.name] = tool, step
        settings, speaker = self.settings, self._turns.prompt
        assert speaker
        model = speaker.model
        model.offer([tool.spec for tool, _ in tools.values()])
        basis = jsontext.digest(
            [model.deployment.protocol, model.wire.body, settings.prompt, settings.system]
        )
        self._agent = Agent(settings, self.place.label, self._turns, speaker, self._reviews, tools, basis)

    async def run(self, call: Call, steps: Steps) -> Any:
        conversation = Conversation(self._agent, call, steps)
        try:
            return await conversation.run()
        except Failure as failure:
            # Replaying its way to the same bound would be no new try.
            if failure.type != "Limit" or conversation.is_new or not steps.start_over():
                raise
        return await Conversation(self._agent, call, steps).run()
