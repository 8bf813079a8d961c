"""An agent: model turns and tool calls, each a step, until there is an answer."""

import itertools
from collections import Counter
from collections.abc import Coroutine, Sequence
from typing import Any

from .. import jsontext
from ..errors import Failure, nearest
from ..job.settings import TaskSettings
from ..models.wire import Attachment, Json, ToolCall, ToolResult
from . import reflection
from .call import Call, StepStore, Taken, Task
from .prompt import Dialogue, PromptTask
from .tools.tool import Tool, observation, text_and_attachments

_BRIEFING = "These tool calls have been made already. Use their results, and do not make them again."


class AgentTask(Task):
    def __init__(
        self,
        settings: TaskSettings,
        label: str,
        speaker: PromptTask,
        turns: Any,
        reviews: Any,
        store: StepStore,
    ) -> None:
        """`turns` is the chain that runs `speaker`, and `reviews` the reviewer's."""
        self.settings, self.label, self.speaker = settings, label, speaker
        self.turns, self.reviews, self.store = turns, reviews, store
        self.equip({})

    def equip(self, tools: dict[str, tuple[Tool, Any]]) -> None:
        """Each tool comes with its chain."""
        self.tools = tools
        self.speaker.model.offer([tool.spec for tool, _ in tools.values()])
        model = self.speaker.model
        self.basis = jsontext.digest(
            [model.deployment.protocol, model.wire.body, self.settings.prompt, self.settings.system]
        )

    async def run(self, call: Call) -> Any:
        conversation = _Conversation(self, call)
        try:
            return await conversation.run()
        except Failure as failure:
            # Replaying its way to the same bound would be no new try.
            if (
                failure.type != "Limit"
                or failure.ending
                or conversation.is_new
                or not self.store.start_over(call)
            ):
                raise
        return await _Conversation(self, call).run()


class _Conversation:
    def __init__(self, agent: AgentTask, call: Call) -> None:
        self._agent, self._call, self._store = agent, call, agent.store
        self._wire = agent.speaker.model.wire
        self._history: list[Json] = []
        self._basis = jsontext.digest([agent.basis, call.subject.steps])
        self._briefing = ""
        self._tool_results: list[str] = []
        self._made, self._failed = Counter[str](), Counter[str]()
        self._turns = self._errors = 0
        # Whether any step was done rather than replayed.
        self.is_new = self._last_was_new = False

    async def run(self) -> Any:
        most = self._agent.settings.max_steps
        draft = await self._answer(most)
        if self._agent.reviews and (problems := await self._review(draft["text"])):
            self._add([self._wire.user(reflection.revision_request(problems))])
            draft = await self._answer(most + 1)
        return draft["output"]

    def _add(self, messages: Sequence[Json]) -> None:
        self._history += messages
        self._basis = jsontext.digest([self._basis, messages])

    async def _take(self, chain: Any, name: str, dialogue: Dialogue) -> Json:
        name = f"{self._agent.label}/{name}"
        taken = await self._store.take(
            self._call, chain, name, dialogue, basis=self._basis, steps=self._call.subject.steps
        )
        self.is_new |= taken.is_new
        self._last_was_new = taken.is_new
        return dict(taken.value)

    async def _answer(self, most_turns: int) -> Json:
        while True:
            if not self._turns:
                self._briefing = self._first_briefing()
            self._turns += 1
            turn = await self._take(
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
        finished = self._store.finished_tools(self._call)
        lines = [_neutral(name, given, self._clipped(value)) for name, given, value in finished]
        if not lines:
            return ""
        briefings = ["\n".join([_BRIEFING, *lines[:count]]) for count in range(len(lines), 0, -1)]
        name = f"{self._agent.label}/turn 1"
        for briefing in (*briefings, ""):
            if self._store.has_reply(self._call, self._agent.turns, name, Dialogue(briefing)):
                return briefing
        return briefings[0]

    async def _use_tools(self, calls: list[ToolCall]) -> list[Json]:
        """Neighbours that are safe to repeat run together. An action runs alone, in its place."""
        results = []
        attachments: list[Attachment] = []
        for acts, group in itertools.groupby(calls, self._acts):
            for batch in ([made] for made in group) if acts else [list(group)]:
                outcomes = await self._store.together(self._call, list(map(self._start, batch)))
                results += list(map(self._result, batch, outcomes))
                attachments += (file for taken in outcomes for file in text_and_attachments(taken.value)[1])
        messages = self._wire.results(results)
        if attachments:
            # Chat Completions takes images only from the user, and the other protocols take them there too.
            messages.append(self._wire.user("The tool results came with these, in order.", attachments))
        return messages

    def _acts(self, made: ToolCall) -> bool:
        return made.name in self._agent.tools and not self._agent.tools[made.name][0].idempotent

    def _start(self, made: ToolCall) -> Coroutine[Any, Any, Taken]:
        try:
            if made.name not in self._agent.tools:
                raise Failure(
                    "UnknownTool", f"There is no tool {made.name!r}. {nearest(made.name, self._agent.tools)}"
                )
            tool, chain = self._agent.tools[made.name]
            arguments, identity = tool.read_arguments(made.arguments)
        except Failure as failure:
            return self._refuse(made, failure)
        # An action is the same one whichever step or fallback asks for it.
        name = f"{self._call.subject.name}/" * tool.idempotent + f"{made.name}:{identity}"
        self._made[name] += 1
        return self._use(chain, name, self._made[name], arguments, acts=not tool.idempotent)

    async def _use(self, chain: Any, name: str, occurrence: int, arguments: Json, *, acts: bool) -> Taken:
        full_name, steps = f"{name}:{occurrence}", self._call.subject.steps
        taken = await self._store.take(
            self._call, chain, full_name, arguments, steps=steps, failures=self._failed[full_name]
        )
        if acts and taken.failed:  # it did not happen, so asking again is asking for the same action
            self._made[name] -= 1
            self._failed[full_name] += 1
        return taken

    async def _refuse(self, made: ToolCall, failure: Failure) -> Taken:
        self._made[""] += 1
        name = f"{self._agent.label}/refused {self._made['']}"
        return self._store.refuse(self._call, name, made.name, made.arguments, failure)

    def _result(self, made: ToolCall, taken: Taken) -> ToolResult:
        self.is_new |= taken.is_new
        self._errors += taken.failed
        if self._errors > self._agent.settings.max_tool_errors:
            last = "{error_type}: {error}".format(**taken.value)
            raise Failure(
                "Limit",
                f"{self._errors} tool calls failed (max_tool_errors); the last was {made.name}: {last}",
            )
        text = observation(taken.value) if taken.failed else self._clipped(taken.value)
        self._tool_results.append(_neutral(made.name, made.arguments, text))
        return ToolResult(made.id, text, taken.failed)

    def _clipped(self, value: Any) -> str:
        text, most = text_and_attachments(value)[0] or "(no output)", self._agent.settings.max_tool_result
        return text if len(text) <= most else f"{text[:most]}\n[cut: {len(text) - most:,} more characters]"

    async def _review(self, draft: str) -> str | None:
        """The problems, or None if it passes."""
        system, prompt = self._agent.speaker.question(self._call.row(), self._call.subject.steps)
        case = reflection.case(system, prompt, filter(None, [self._briefing, *self._tool_results]), draft)
        verdict = await self._take(self._agent.reviews, "review", Dialogue(case))
        if verdict.get("output", {}).get("pass"):
            return None
        if self._last_was_new:
            self._store.count_retry(self._call)
        return (
            str(verdict["output"]["problems"] or "Check it again.")
            if "output" in verdict
            else reflection.UNREADABLE
        )


def _neutral(name: str, arguments: str, result: str) -> str:
    return f"{name}({arguments}) returned: {result}"
