"""The engine's side of `ctx.step` and its like, which a function may call from any thread or process."""

import itertools
from typing import Any

from .. import jsontext
from ..checkpoint.actions import Action, ActionState
from ..checkpoint.steps import StepRecord
from ..errors import Failure
from ..executors.context import (
    Ask,
    BeginStep,
    Charge,
    Confirmed,
    ConfirmFirst,
    EndStep,
    Recorded,
    Request,
    RunIt,
    StepAsked,
)
from ..job.step_outputs import element_of
from ..tasks.call import Call
from ..tasks.steps import code_digest
from . import actions
from .step_run import step_of

_ARGUMENTS_KEPT = 2000


async def serve(call: Call, request: Request) -> Any:
    """A Failure is returned, for the function to raise."""
    try:
        match request:
            case EndStep(step, handle, outcome):
                return await (_end if step.idempotent else _end_action)(call, step, handle, outcome)
            case Charge(dollars):
                call.step.charge(call, dollars)
                return await step_of(call).item.control.committed()
            case _ if not step_of(call).item.run.deadlines.is_running(call):
                raise Failure("Timeout", "this attempt is over")
            case Ask():
                assert call.metering
                return await call.metering.ask(request)
            case Confirmed(action, answer, cause):
                return _confirm(call, action, answer, cause)
            case BeginStep(step):
                return _begin(call, step) if step.idempotent else await _begin_action(call, step)
    except Failure as failure:
        return failure


def _occurrence(call: Call, stem: str) -> int:
    return next(number for number in itertools.count(1) if f"{stem}:{number}" not in call.inner_steps)


def _brief(arguments: str) -> str:
    return (
        arguments if len(arguments) < _ARGUMENTS_KEPT else jsontext.dumps(arguments[:_ARGUMENTS_KEPT] + "...")
    )


def _begin(call: Call, step: StepAsked) -> Recorded | RunIt:
    stem = f"{call.step.name}/{step.name}:{jsontext.digest(step.arguments)}"
    name = f"{stem}:{_occurrence(call, stem)}"
    call.inner_steps[name] = None
    recorded = step_of(call).item.records.get(name)
    return Recorded(recorded.output) if recorded and recorded.output else RunIt(name)


async def _end(call: Call, step: StepAsked, name: str, outcome: str | Failure) -> None:
    item = step_of(call).item
    if isinstance(outcome, Failure):
        # The function may try it again, and then that is still the same step.
        call.inner_steps.pop(name, None)
        return
    if item.workspace:
        await item.workspace.take_snapshot()
    await item.record_step(
        StepRecord(name, "code", step.name, "done", input=_brief(step.arguments), output=outcome)
    )


async def _begin_action(call: Call, step: StepAsked) -> Recorded | RunIt | ConfirmFirst:
    item, digest = step_of(call).item, jsontext.digest(step.arguments)
    if element := element_of(call.step.outputs):
        # The function may reach its element without passing it, and each element's action is its own.
        digest = jsontext.digest([digest, element.digest, element.occurrence])
    occurrence = _occurrence(call, f"{step.name}:{digest}")
    wanted = Action(
        "code",
        step.name,
        step.name,
        digest,
        occurrence,
        within=call.step.name,
        code=code_digest(step.function),
        input=_brief(step.arguments),
    )
    for action in item.actions:
        if action.state is ActionState.INTENDED and action.step_name == wanted.step_name:
            if step.has_confirm and action.id not in item.actions.doubted:
                return ConfirmFirst(action.id)
            await actions.settle_all(item, None, leaving=actions.EVERYTHING)
    earlier = await actions.find_earlier(item, wanted, call, None)
    if not earlier and item.run.is_rehearsal:
        raise Failure(
            "Skip", f"not idempotent, so not run; it would call {step.name}({step.arguments[1:-1]})"
        )
    call.inner_steps[wanted.step_name] = None
    if earlier:
        return Recorded(actions.output_of(earlier))
    action = await actions.intend(call, wanted)
    if step.has_confirm:
        item.actions.confirmable.add(action.id)
    return RunIt(action.id)


async def _end_action(call: Call, step: StepAsked, action_id: int, outcome: str | Failure) -> None:
    item = step_of(call).item
    actions.conclude(item, action_id, outcome)
    item.actions.ended.add(action_id)
    if isinstance(outcome, Failure):
        call.inner_steps.pop(item.actions.get(action_id).step_name, None)
    else:
        if item.workspace:
            await item.workspace.take_snapshot()
            item.workspace.record_step()
        await item.control.committed()


def _confirm(call: Call, action_id: int, answer: Any, cause: Failure | None) -> None:
    item = step_of(call).item
    item.actions.doubted.add(action_id)
    is_this_runs = action_id in item.actions.begun
    actions.settle(
        item, item.actions.get(action_id), cause, actions.read_answer(answer), is_this_runs=is_this_runs
    )
    item.actions.doubted.discard(action_id)
