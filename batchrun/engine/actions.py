"""Side effects that must not happen twice.

A task and its non-idempotent fallbacks share one record: they are different ways to do the same thing.
"""

import asyncio
import time
from typing import Any

from .. import jsontext
from ..checkpoint.journal import Step
from ..errors import REJECTED_TYPES, Failure
from ..tasks.acceptance import storable
from ..tasks.call import Call
from .floor import STUCK_GRACE
from .item import Item, Piece, piece_of
from .routes import Route

# Sets an action's name apart from that of the step around it.
MARK = "!"


def record_of(piece: Piece) -> Step | None:
    return piece.item.records.get(piece.name + MARK)


async def intend(call: Call, step: Step) -> None:
    """Whatever cuts the action off after this leaves its intent on disk."""
    item = piece_of(call).item
    item.records.put(step._replace(state="intended", work_key=item.work_key))
    item.records.begun[step.name] = call
    left, call.deadline = call.deadline - time.monotonic(), float("inf")
    try:
        await item.floor.committed()
    except asyncio.CancelledError:
        conclude(item, step.name, Failure("Timeout", "it never began"))
        raise
    finally:
        call.deadline = time.monotonic() + left


def conclude(item: Item, name: str, outcome: str | Failure) -> None:
    if not (step := item.records.get(name)):
        return
    if not isinstance(outcome, Failure):
        item.records.put(step._replace(state="done", output=outcome))
    elif outcome.uncertain:
        return
    elif outcome.type in REJECTED_TYPES:  # a call whose output was unusable has still acted
        item.records.put(step._replace(state="done"))
    else:
        item.records.forget(step)
    item.floor.wake()


async def act(piece: Piece, route: Route, call: Call) -> Any:
    given = piece.arguments if piece.chain.kind == "tool" else piece.steps
    name, shown = piece.name + MARK, None if given is None else jsontext.dumps(given)
    # What it did rests on these fallbacks for good, even once their steps are redone.
    basis = ", ".join(piece.item.records.marks(piece.within.taken)) if piece.within else ""
    await intend(call, Step(name, piece.chain.kind, route.label, "", basis, shown, fallback=route.name))
    try:
        output = storable(await route.task.run(call))
    except Failure as failure:
        if piece.chain.kind != "tool" or failure.type not in REJECTED_TYPES or failure.uncertain:
            conclude(piece.item, name, failure)
            raise
        # Told that it had failed, the model would ask for it again.
        output = jsontext.dumps("It was done, but its result cannot be shown.")
    conclude(piece.item, name, output)
    return jsontext.loads(output)


def output_of(step: Step) -> str:
    if step.output is None and step.state == "done":
        raise Failure("Invalid", "the action has happened, but its output could not be stored")
    return step.output or ('"It was done."' if step.kind == "tool" else "null")


def cut_off(item: Item) -> list[Step]:
    records, calls = item.records, item.floor.calls
    return [
        step for step in records if step.state == "intended" and records.begun.get(step.name) not in calls
    ]


async def settle_all(item: Item, cause: Failure | None) -> None:
    """Before an item goes on or ends, each of its actions that was cut off must be accounted for."""
    for step in cut_off(item):
        await settle(item, step, cause)


async def settle(item: Item, step: Step, cause: Failure | None) -> None:
    """Record the action as done, or forget it if it did not happen. Raises InDoubt if nobody can tell."""
    begun = item.records.begun.get(step.name)
    answer, silence = await _ask(item, step, begun)
    if answer is False or (answer is None and not begun and item.floor.overrides_doubt):
        item.note("confirm", step.label, "it did not happen" if answer is False else "run again, as asked")
        item.records.forget(step)
        return
    if answer is None:
        item.excused |= not begun  # an earlier run's death is not this run's failure
        what = (
            "the action"
            if step.kind == "task"
            else f"{step.label}({(step.input or '')[:500] * (step.kind != 'step')})"
        )
        why = (
            "was cut off in an earlier run" if not begun else f"ended in {cause}" if cause else "was cut off"
        )
        raise Failure(
            "InDoubt", f"{what} {why}, so it may or may not have happened; {silence}", step=step.label
        )
    item.note("confirm", step.label, "it did happen")
    item.records.put(step._replace(state="confirmed", output=None if answer is True else storable(answer)))


async def _ask(item: Item, step: Step, begun: Call | None) -> tuple[Any, str]:
    """What `confirm` says, or None and why there is no answer."""
    # Only the route that acted knows where to look.
    found = [
        (chain, route)
        for chain in item.floor.plan.chains
        for route in (chain.main, *chain.fallbacks)
        if isinstance(route, Route) and route.confirm and (chain.kind, route.label) == (step.kind, step.label)
    ]
    if not found:
        return None, "the job has no `confirm` to ask"
    (chain, route), thread = found[0], begun and begun.abandoned
    if thread:
        await asyncio.wait([thread], timeout=STUCK_GRACE)
    still_runs = thread and not thread.done()
    piece = Piece(item, chain)
    piece.name = step.name.removesuffix(MARK)
    setattr(piece, "arguments" if step.kind == "tool" else "steps", jsontext.loads(step.input or "null"))
    call = Call(piece, max(item.attempts, 1), None, route.settings.timeout, time.monotonic())
    try:
        assert route.confirm
        answer = await item.floor.timed(call, route.confirm.run(call))
    except Failure as failure:
        return None, f"confirm failed: {failure}"
    if answer is False and still_runs:
        return None, "the call is still running"
    return (answer, "") if answer or answer is False else (None, f"confirm returned {answer!r}")
