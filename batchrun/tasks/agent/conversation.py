"""One row's conversation with an agent: model turns and tool calls, each a step, until there is an answer."""

import itertools
from collections import Counter
from collections.abc import Coroutine, Sequence
from typing import Any, NamedTuple

from ... import jsontext
from ...errors import Failure, nearest
from ...job.step_outputs import element_of
from ...job.task_settings import TaskSettings
from ...models.wire import Attachment, Json, ToolCall, ToolResult
from ..call import Call
from ..prompt.task import Dialogue, PromptTask
from ..steps import Step, StepResult, Steps
from ..tools.tool import Tool, observation, text_and_attachments
from . import reflection

_BRIEFING = "These tool calls have been made already. Use their results, and do not make them again."


class Agent(NamedTuple):
    """What all of its conversations have in common."""

    settings: TaskSettings
    label: str
    # The step for a model turn, and the prompt that it sends.
    turns: Step
    speaker: PromptTask
    reviews: Step | None
    tools: dict[str, tuple[Tool, Step]]
    # A digest of what shapes its turns. A recorded turn is replayed only under the same one.
    basis: str


class Conversation:
    def __init__(self, agent: Agent, call: Call, steps: Steps) -> None:
        self._agent, self._call, self._steps = agent, call, steps
        self._wire = agent.speaker.model.wire
        element = element_of(call.step.outputs)
        # What its turns are recorded under.
        self._name = element.name_under(agent.label) if element else agent.label
        self._history: list[Json] = []
        self._basis = jsontext.digest([agent.basis, call.step.outputs])
        self._briefing = ""
        self._tool_results: list[str] = []
        self._made, self._failed = Counter[str](), Counter[str]()
        self._turns = self._errors = self._refused = 0
        # Whether any step was done rather than replayed.
        self.is_new = self._last_was_new = False

    async def run(self) -> Any:
        most = self._agent.settings.max_steps
        draft = await self._answer(most)
        if self._agent.reviews and (problems := await self._review(self._agent.reviews, draft["text"])):
            self._add([self._wire.user(reflection.revision_request(problems))])
            draft = await self._answer(most + 1)
        return draft["output"]

    def _add(self, messages: Sequence[Json]) -> None:
        self._history += messages
        self._basis = jsontext.digest([self._basis, messages])

    async def _turn(self, step: Step, name: str, dialogue: Dialogue) -> Json:
        name = f"{self._name}/{name}"
        result = await self._steps.run(
            step, name, dialogue, basis=self._basis, outputs=self._call.step.outputs
        )
        self.is_new = self.is_new or result.is_new
        self._last_was_new = result.is_new
        return dict(result.value)

    async def _answer(self, most_turns: int) -> Json:
        while True:
            if not self._turns:
                self._briefing = self._first_briefing()
            self._turns += 1
            turn = await self._turn(
                self._agent.turns, f"turn {self._turns}", Dialogue(self._briefing, self._history)
            )
            # On replay, the briefing that the model had then.
            self._briefing = turn.get("briefing", self._briefing)
            self._add(turn["messages"])
            if not turn["calls"]:
                return turn
            if self._turns >= most_turns:
                raise Failure("Limit", f"no answer after {self._turns} model turns (max_steps)")
            self._add(await self._use_tools([ToolCall(*made) for made in turn["calls"]]))

    def _first_briefing(self) -> str:
        """What the model is told of the tool calls that are done.

        The conversation that made them was told of fewer. If it can be replayed, it begins as it did then.
        """
        finished = self._steps.finished_tools()
        lines = [_neutral(name, given, self._clipped(value)) for name, given, value in finished]
        if not lines:
            return ""
        briefings = ["\n".join([_BRIEFING, *lines[:count]]) for count in range(len(lines), 0, -1)]
        name = f"{self._name}/turn 1"
        for briefing in (*briefings, ""):
            if self._steps.has_reply(self._agent.turns, name, Dialogue(briefing)):
                return briefing
        return briefings[0]

    async def _use_tools(self, calls: list[ToolCall]) -> list[Json]:
        """Neighbours that are safe to repeat run together. Any other call runs alone, in its place."""
        results = []
        attachments: list[Attachment] = []
        for is_alone, group in itertools.groupby(calls, self._runs_alone):
            for batch in ([made] for made in group) if is_alone else [list(group)]:
                outcomes = await self._steps.together(list(map(self._start, batch)))
                results += list(map(self._result, batch, outcomes, strict=True))
                attachments += (file for result in outcomes for file in text_and_attachments(result.value)[1])
        messages = self._wire.results(results)
        if attachments:
            # Chat Completions takes images only from the user, and the other protocols take them there too.
            messages.append(self._wire.user("The tool results came with these, in order.", attachments))
        return messages

    def _runs_alone(self, made: ToolCall) -> bool:
        if made.name not in self._agent.tools:
            return False
        tool, step = self._agent.tools[made.name]
        return not tool.idempotent or bool(step.main.approval)

    def _start(self, made: ToolCall) -> Coroutine[Any, Any, StepResult]:
        try:
            if made.name not in self._agent.tools:
                raise Failure(
                    "UnknownTool", f"There is no tool {made.name!r}. {nearest(made.name, self._agent.tools)}"
                )
            tool, step = self._agent.tools[made.name]
            arguments, identity = tool.read_arguments(made.arguments)
        except Failure as failure:
            return self._refuse(made, failure)
        # An action is the same one whichever step or fallback asks for it.
        name = f"{made.name}:{identity}"
        if tool.idempotent:
            name = f"{self._call.step.name}/{name}"
        self._made[name] += 1
        return self._use(step, name, self._made[name], arguments, acts=not tool.idempotent)

    async def _use(
        self, step: Step, name: str, occurrence: int, arguments: Json, *, acts: bool
    ) -> StepResult:
        full_name, outputs = f"{name}:{occurrence}", self._call.step.outputs
        result = await self._steps.run(
            step, full_name, arguments, outputs=outputs, failures=self._failed[full_name]
        )
        if acts and result.failed:  # it did not happen, so asking again is asking for the same action
            self._made[name] -= 1
            self._failed[full_name] += 1
        return result

    async def _refuse(self, made: ToolCall, failure: Failure) -> StepResult:
        self._refused += 1
        name = f"{self._agent.label}/refused {self._refused}"
        return self._steps.refuse(name, made.name, made.arguments, failure)

    def _result(self, made: ToolCall, result: StepResult) -> ToolResult:
        self.is_new = self.is_new or result.is_new
        if result.failed and result.value["error_type"] != "Denied":
            self._errors += 1
        if self._errors > self._agent.settings.max_tool_errors:
            last = "{error_type}: {error}".format(**result.value)
            raise Failure(
                "Limit",
                f"{self._errors} tool calls failed (max_tool_errors); the last was {made.name}: {last}",
            )
        text = observation(result.value) if result.failed else self._clipped(result.value)
        self._tool_results.append(_neutral(made.name, made.arguments, text))
        return ToolResult(made.id, text, result.failed)

    def _clipped(self, value: Any) -> str:
        text, most = text_and_attachments(value)[0] or "(no output)", self._agent.settings.max_tool_result
        return text if len(text) <= most else f"{text[:most]}\n[cut: {len(text) - most:,} more characters]"

    async def _review(self, step: Step, draft: str) -> str | None:
        """The problems, or None if it passes."""
        system, prompt = self._agent.speaker.question(self._call.row(), self._call.step.outputs)
        case = reflection.case(system, prompt, filter(None, [self._briefing, *self._tool_results]), draft)
        review = await self._turn(step, "review", Dialogue(case))
        if review.get("output", {}).get("pass"):
            return None
        if self._last_was_new:
            self._steps.count_retry()
        return (
            str(review["output"]["problems"] or "Check it again.")
            if "output" in review
            else reflection.UNREADABLE
        )


def _neutral(name: str, arguments: str, result: str) -> str:
    return f"{name}({arguments}) returned: {result}"
