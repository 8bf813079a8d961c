"""Doing what must not happen twice: the intent comes first, and one that is cut off has to be settled.

A task and its non-idempotent fallbacks share one record: they are different ways to do the same thing.
"""

import asyncio
from typing import Any

from .. import jsontext
from ..checkpoint.actions import Action, ActionState
from ..errors import REJECTED_TYPES, Failure
from ..events import EventKind
from ..job.step_outputs import Element, StepOutputs, element_of
from ..job.storable import storable
from ..limits.endpoints import STUCK_GRACE
from ..tasks.call import Call
from ..tasks.steps import Route
from .item import Item
from .row_actions import describe
from .step_run import StepRun, calls_around, step_of

# For an action that is known to have happened, but not what it returned.
_CONFIRMED_OUTPUTS = {"tool": '"It was done."', "code": "true"}
# As `leaving`: the whole of the row's task, so that no doubt can wait.
EVERYTHING = "task"


def wanted_by(step_run: StepRun, route: Route) -> Action:
    """The action that this route would take for a task, a step or a tool."""
    step, within = step_run.step, step_run.within
    action = Action(
        step.kind, step.name, route.place.label, code=step.code_digest, fallback=route.place.fallback_name
    )
    action, given = action._replace(approval_digest=step_run.approval_digest), step_run.outputs
    if step.kind == "tool":
        given = step_run.arguments
        action = action._replace(arguments_digest=step_run.name.split(":")[1])
    elif element := element_of(step_run.outputs):
        action = action._replace(arguments_digest=element.digest, occurrence=element.occurrence)
        given = {"item": element.value, "steps": given}
    if given is not None:
        action = action._replace(input=jsontext.dumps(given))
    if within:
        # What it did rests on these fallbacks for good, even once their steps are redone.
        action = action._replace(
            within=within.step.name, rests_on=", ".join(step_run.item.fallbacks_behind(within))
        )
    return action


async def find_earlier(item: Item, wanted: Action, call: Call | None, cause: Failure | None) -> Action | None:
    """The finished action that stands for the wanted one, or None if that may go ahead. Raises Failure."""
    await settle_all(item, cause)
    earlier = item.actions.find(wanted, calls_around(call))
    if earlier or item.actions.failed_before(wanted):
        return earlier
    # Nothing new is done while anything is in doubt.
    await settle_all(item, cause, leaving=EVERYTHING)
    return item.actions.find(wanted, calls_around(call))


async def intend(call: Call, wanted: Action) -> Action:
    """Whatever cuts the action off after this leaves its intent on disk."""
    item = step_of(call).item
    action = item.actions.begin(wanted)
    item.actions.begun[action.id] = call
    try:
        with call.deadline_paused():
            await item.control.committed()
    except asyncio.CancelledError:
        conclude(item, action.id, Failure("Timeout", "it never began"))
        raise
    return action


def conclude(item: Item, action_id: int, outcome: str | Failure) -> None:
    action = item.actions.get(action_id)
    if not isinstance(outcome, Failure):
        item.actions.put(action._replace(state=ActionState.DONE, output=outcome))
    elif outcome.uncertain:
        return
    elif _has_acted(outcome):
        item.actions.put(action._replace(state=ActionState.DONE))
    else:
        item.actions.put(action._replace(state=ActionState.NOT_DONE))
    item.control.wake()


def _has_acted(failure: Failure) -> bool:
    """A call whose output was unusable has still acted. One that a server refused with a status has not."""
    return failure.type in REJECTED_TYPES and not failure.status


async def act(step_run: StepRun, route: Route, call: Call) -> Any:
    action = await intend(call, wanted_by(step_run, route))
    step_run.action_key = action.idempotency_key
    try:
        output = storable(await route.task.run(call))
    except Failure as failure:
        if step_run.step.kind != "tool" or not _has_acted(failure) or failure.uncertain:
            conclude(step_run.item, action.id, failure)
            raise
        # Told that it had failed, the model would ask for it again.
        output = jsontext.dumps("It was done, but its result cannot be shown.")
    if call.metering:
        # If this raises, the agent has done only part of its work, and the action is left in doubt.
        await call.metering.finish()
    conclude(step_run.item, action.id, output)
    return jsontext.loads(output)


def output_of(action: Action) -> str:
    if action.output is None and action.state is ActionState.DONE:
        raise Failure("Invalid", "the action has happened, but its output could not be stored")
    return action.output or _CONFIRMED_OUTPUTS.get(action.kind, "null")


def replayed_output(step_run: StepRun, action: Action) -> str:
    """A model is told where it gets the result of another call than the one that it made."""
    output = output_of(action)
    if step_run.step.kind != "tool" or action.step_name == step_run.name:
        return output
    result = jsontext.as_text(jsontext.loads(output))
    return jsontext.dumps(f"Not done again: {describe(action)} has already been done, and returned: {result}")


def cut_off(item: Item, leaving: str | None = None) -> list[Action]:
    """The actions that were not seen to end.

    Only its function has the `confirm` of a `ctx.step`, so that is left for the function to reach again,
    until the row is `leaving` the step or the task that it is part of.
    """
    actions = item.actions

    def can_wait(action: Action) -> bool:
        if action.kind != "code" or (leaving and leaving in (EVERYTHING, action.within)):
            return False
        may_have_confirm = action.id in actions.confirmable or action.id not in actions.begun
        return may_have_confirm and action.id not in actions.doubted

    return [
        action
        for action in actions
        if action.state is ActionState.INTENDED
        and (action.id in actions.ended or not item.run.deadlines.is_running(actions.begun.get(action.id)))
        and not can_wait(action)
    ]


async def settle_all(item: Item, cause: Failure | None, leaving: str | None = None) -> None:
    """Before an item goes on or ends, its actions must be accounted for. Raises InDoubt or Repeat."""
    for action in cut_off(item, leaving):
        begun = item.actions.begun.get(action.id)
        settle(item, action, cause, await _ask(item, action, begun), is_this_runs=bool(begun))
    if item.actions.repeat:
        raise item.actions.repeat


def settle(item: Item, action: Action, cause: Failure | None, answer: Any, *, is_this_runs: bool) -> None:
    """Record what `confirm` has said, or raise InDoubt. `answer` is a Failure that says why if it has not."""
    is_unknown = isinstance(answer, Failure)
    if answer is False or (is_unknown and not is_this_runs and item.actions.doubt_is_overruled):
        item.note(
            EventKind.CONFIRM, action.label, "run again, as asked" if is_unknown else "it did not happen"
        )
        item.actions.put(action._replace(state=ActionState.NOT_DONE))
    elif not is_unknown:
        item.note(EventKind.CONFIRM, action.label, "it did happen")
        output = None if answer is True else storable(answer)
        item.actions.put(action._replace(state=ActionState.CONFIRMED, output=output))
    else:
        # From now on it is this row's doubt, whichever version of the row began it.
        item.actions.put(action)
        if not is_this_runs:
            # An earlier run's death is not this run's failure.
            item.counts_in_failure_rate = False
            why = "was cut off in an earlier run"
        else:
            why = f"ended in {cause}" if cause else "was cut off"
        message = f"{describe(action)} {why}, so it may or may not have happened; {answer.message}"
        raise Failure("InDoubt", message, step=action.label)


def read_answer(answer: Any) -> Any:
    """What `confirm` returned or raised, as `settle` takes it."""
    if isinstance(answer, Failure):
        return Failure("InDoubt", f"confirm failed: {answer}")
    return answer if answer or answer is False else Failure("InDoubt", f"confirm returned {answer!r}")


async def _ask(item: Item, action: Action, begun: Call | None) -> Any:
    if action.id in item.actions.confirmable | item.actions.doubted:
        return Failure("InDoubt", "its `confirm` has not said which")
    if action.kind == "code":
        return Failure("InDoubt", "no `ctx.step` with those arguments has given a `confirm` to ask")
    # Only the route that acted knows where to look.
    found = [
        (step, route)
        for step in item.run.plan.steps
        for route in step.routes
        if route.confirm and (step.kind, route.place.label) == (action.kind, action.label)
    ]
    if not found:
        return Failure("InDoubt", "the job has no `confirm` to ask")
    (step, route), thread = found[0], begun and begun.abandoned
    if thread:
        await asyncio.wait([thread], timeout=STUCK_GRACE)
    still_runs = thread and not thread.done()
    # It is asked about the row as that was then.
    step_run = StepRun(item, step)
    step_run.name, step_run.input, step_run.action_key = action.step_name, action.row, action.idempotency_key
    if action.kind == "tool":
        step_run.arguments = jsontext.loads(action.input or "null")
    elif action.is_for_element:
        given = jsontext.loads(action.input or "null")
        element = Element(given["item"], action.arguments_digest, action.occurrence, 1, 1)
        step_run.outputs = StepOutputs(given["steps"]).with_element(element)
    else:
        step_run.outputs = jsontext.loads(action.input or "null")
    call = Call(step_run, max(item.attempts, 1), None, route.settings.timeout, item.control.now())
    try:
        assert route.confirm
        answer = await step_run.timed(call, route.confirm.run(call))
    except Failure as failure:
        answer = failure
    if answer is False and still_runs:
        return Failure("InDoubt", "the call is still running")
    return read_answer(answer)
