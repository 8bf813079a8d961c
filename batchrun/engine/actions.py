"""Side effects that must not happen twice.

The task and its non-idempotent fallbacks share one record: they are different ways to do the same thing.
"""

import time
from typing import Any

from .. import jsontext
from ..checkpoint.journal import Step
from ..errors import REJECTED_TYPES, Failure
from ..tasks.acceptance import storable
from ..tasks.call import Call
from .item import Item
from .routes import Route

ACTION = "task"


def has_record(item: Item) -> bool:
    return item.floor.journal.step(item.work_key, ACTION) is not None


async def act(item: Item, route: Route, call: Call) -> Any:
    """Whatever cuts this off leaves the intent on disk."""
    journal, work_key = item.floor.journal, item.work_key
    journal.set_step(work_key, ACTION, Step("intended", route.name))
    call.deadline = float("inf")
    await item.floor.committed()
    call.deadline = time.monotonic() + call.timeout
    try:
        output = storable(await route.task.run(call))
    except Failure as failure:
        if not failure.uncertain:
            # A call whose output was unusable has still acted.
            acted = failure.type in REJECTED_TYPES
            journal.set_step(work_key, ACTION, Step("done", route.name) if acted else None)
        raise
    journal.set_step(work_key, ACTION, Step("done", route.name, output))
    item.floor.wake()
    return jsontext.loads(output)


def output_of(step: Step) -> Any:
    if step.output is None:
        raise Failure("Invalid", "the action has happened, but its output could not be stored")
    return jsontext.loads(step.output)


async def settle(
    item: Item, route: Route, call: Call, cause: Failure | None, *, still_running: bool
) -> Step | None:
    """The finished action's record, or None if it did not happen. Raises InDoubt if nobody can tell."""
    floor = item.floor
    step = floor.journal.step(item.work_key, ACTION)
    if step is None or step.state != "intended":
        return step
    answer, silence = await _ask(item, route, call, step)
    if answer is False and still_running:
        answer, silence = None, "its thread is still running"
    if answer is False or (answer is None and cause is None and floor.overrides_doubt):
        item.note("confirm", route.name, "it did not happen" if answer is False else "run again, as asked")
        step = None
    elif answer is None:
        if cause is None:
            item.excused = True  # an earlier run's death is not this run's failure
        why = f"ended in {cause}" if cause else "was cut off in an earlier run"
        raise Failure("InDoubt", f"the action {why}, so it may or may not have happened; {silence}")
    else:
        item.note("confirm", route.name, "it did happen")
        step = Step("confirmed", step.fallback, None if answer is True else storable(answer))
    floor.journal.set_step(item.work_key, ACTION, step)
    return step


async def _ask(item: Item, route: Route, call: Call, step: Step) -> tuple[Any, str]:
    """What `confirm` says, or None and why there is no answer."""
    # Only the route that acted knows where to look.
    confirm = next((other.confirm for other in item.floor.plan.routes if other.name == step.fallback), None)
    if not confirm:
        return None, "the job has no `confirm` to ask"
    try:
        answer = await item.floor.timed(call, confirm.with_row(call))
    except Failure as failure:
        return None, f"confirm failed: {failure}"
    return (answer, "") if answer or answer is False else (None, f"confirm returned {answer!r}")
