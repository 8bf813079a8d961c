"""The steps of a workflow. Each is done once and recorded, and after that it is replayed."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from .. import jsontext
from ..checkpoint.actions import Action
from ..checkpoint.calls import Asker
from ..checkpoint.steps import StepRecord
from ..errors import REJECTED_TYPES, TRANSIENT_TYPES, Failure
from ..job.step_outputs import element_of
from ..policy.decide import AskPerson, FallBack, Skip
from ..tasks.call import Call
from ..tasks.prompt.replies import Question, request_of
from ..tasks.steps import Step, StepResult
from .outcome import GaveUp, Outcome, StepGaveUp, Success
from .step_run import StepRun, step_of

if TYPE_CHECKING:
    from ..tasks.prompt.task import Dialogue

RunStep = Callable[[StepRun], Awaitable[Outcome]]


class RecordedSteps:
    """The engine's side of `tasks.steps.Steps`, which says what each method is for."""

    def __init__(self, call: Call, run_step: RunStep) -> None:
        self._call, self._item, self._run_step = call, step_of(call).item, run_step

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
        item, recorded_as = self._item, f"{name}#{failures + 1}" if failures else name
        record, is_new = item.records.get(recorded_as), False
        if record is None or record.basis != basis:
            step_run, is_new = StepRun(item, step), True
            step_run.name, step_run.within = name, self._call
            step_run.arguments, step_run.outputs = arguments, outputs
            record = _record_of(step_run, await self._run_step(step_run))._replace(
                name=recorded_as, basis=basis
            )
            await item.record_step(record)
        assert record.output
        self._call.inner_steps[recorded_as] = None
        return StepResult(jsontext.loads(record.output), record.state == "failed", is_new)

    async def together[T](self, runs: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
        if len(runs) <= 1:
            return [await run for run in runs]
        item, left = self._item, len(runs)
        item.branches += left - 1

        def branch_ended(_: object) -> None:
            nonlocal left
            left -= 1
            if left:
                item.branches -= 1
                # If it has failed, nothing else tells the scheduler that its permit is free for the others.
                item.control.wake()

        tasks = [asyncio.create_task(run) for run in runs]
        for task in tasks:
            task.add_done_callback(branch_ended)
        await asyncio.gather(*tasks, return_exceptions=True)
        return [task.result() for task in tasks]

    def refuse(self, name: str, label: str, arguments: str, failure: Failure) -> StepResult:
        item = self._item
        error = _error(item.run.plan.redactor.clean(failure), 0)
        record = StepRecord(name, "tool", label, "failed", input=jsontext.dumps(arguments), output=error)
        if item.records.get(name) != record:
            item.records.put(record)
        return StepResult(jsontext.loads(error), failed=True, is_new=False)

    def finished_tools(self) -> list[tuple[str, str, Any]]:
        item, prefix = self._item, f"{self._call.step.name}/"
        tools: list[Action | StepRecord] = [each for each in item.actions.standing() if each.kind == "tool"]
        tools += [
            record
            for record in item.records
            if (record.kind, record.state) == ("tool", "done") and record.name.startswith(prefix)
        ]
        return [
            (tool.label, tool.input or "", jsontext.loads(tool.output or '"It was done."')) for tool in tools
        ]

    def has_reply(self, step: Step, name: str, dialogue: Dialogue) -> bool:
        item, replies = self._item, self._item.run.replies
        if item.wants_fresh_answers or replies.is_empty or not step.prompt:
            return False
        question = Question(step.prompt, self._call.step.outputs, dialogue)
        request = request_of(replies.scope, question, item.queued.input)
        return bool(request and replies.own_reply(request, Asker(item.key, name), item.records))

    def start_over(self) -> bool:
        item, call = self._item, self._call
        if item.queued.work_status == "pending":
            return False
        for record in item.records:
            if record.name in call.inner_steps and (record.kind != "tool" or record.state == "failed"):
                item.records.forget(record)
        call.inner_steps = {}
        item.wants_fresh_answers = True
        return True

    def count_retry(self) -> None:
        self._item.attempts += 1
        self._item.record_progress()

    def give_up(self, failure: Failure) -> NoReturn:
        raise StepGaveUp(GaveUp(failure, FallBack()))


def _record_of(step_run: StepRun, outcome: Outcome) -> StepRecord:
    """Raises StepGaveUp if the workflow cannot go on."""
    step = step_run.step
    record = StepRecord(step_run.name, step.kind, step.name, "done")
    if step.kind == "tool":
        record = record._replace(input=jsontext.dumps(step_run.arguments))
    if element := element_of(step_run.outputs) if step.kind == "step" else None:
        named = step_run.item.run.plan.redactor.text(str(element))
        record = record._replace(input=jsontext.dumps(named))
        # A doubt or a repeat names its own action, which may be another element's.
        if isinstance(outcome, GaveUp) and outcome.failure.type not in ("InDoubt", "Repeat"):
            message = f"{named}: {outcome.failure.message}"
            outcome = GaveUp(dataclasses.replace(outcome.failure, message=message), outcome.decision)
    if isinstance(outcome, Success):
        fallback = f"{step.name}/{outcome.fallback}" if outcome.fallback else None
        output = jsontext.of_stored(outcome.output)
        return record._replace(output=output, fallback=fallback, provisional=outcome.provisional)
    failure = outcome.failure
    if not _can_go_on_without(step, outcome):
        if not failure.step and step.kind in ("step", "tool"):
            failure.step = step.name
        raise StepGaveUp(outcome)
    record = record._replace(state="failed", output=_error(failure, step_run.attempts))
    if step.kind != "step":
        return record
    # The model is told of a tool's failure, but a missing step has to show in the result.
    return record._replace(fallback=step.name, provisional=failure.type in TRANSIENT_TYPES)


def _can_go_on_without(step: Step, outcome: GaveUp) -> bool:
    if isinstance(outcome.decision, Skip | AskPerson):
        return False
    if step.kind == "sample":
        # An answer that is of no use is a lost vote. A call that got no answer has to be made again.
        is_unusable = outcome.failure.type in {*REJECTED_TYPES, "Truncated", "Refused"}
        return is_unusable and isinstance(outcome.decision, FallBack)
    is_unreadable_review = step.kind == "review" and outcome.failure.type in {*REJECTED_TYPES, "Truncated"}
    return step.is_optional or is_unreadable_review or outcome.failure.type == "Denied"


def _error(failure: Failure, attempts: int) -> str:
    retryable = failure.type in TRANSIENT_TYPES
    return jsontext.dumps(
        {"error_type": failure.type, "error": failure.message, "retryable": retryable, "attempts": attempts}
    )
