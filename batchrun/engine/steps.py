"""The step store: model turns, tool calls, named steps and `ctx.step` are all done once, then replayed."""

import asyncio
import copy
import itertools
from collections.abc import Coroutine, Sequence
from typing import Any

from .. import jsontext
from ..checkpoint.journal import Step
from ..errors import REJECTED_TYPES, TRANSIENT_TYPES, Failure
from ..tasks.call import Call, Taken
from . import actions
from .item import Good, Lost, Piece, piece_of
from .life import obtain
from .routes import Chain


async def take(
    call: Call,
    chain: Any,
    name: str,
    arguments: Any = None,
    *,
    basis: str = "",
    steps: dict[str, Any] | None = None,
    failures: int = 0,
) -> Taken:
    item, recorded_as = piece_of(call).item, f"{name}#{failures + 1}" if failures else name
    step = item.records.get(recorded_as)
    if is_new := step is None or step.basis != basis:
        piece = Piece(item, chain)
        piece.name, piece.arguments, piece.steps, piece.within = name, arguments, steps, call
        step = _record(piece, await obtain(piece))._replace(name=recorded_as, basis=basis)
        item.records.put(step)
        item.record_progress()
        await item.floor.committed()
    assert step and step.output
    call.taken[recorded_as] = None
    if chain.kind == "step" and item.records.get(name + actions.MARK):
        call.taken[name + actions.MARK] = None
    return Taken(jsontext.loads(step.output), step.state == "failed", is_new)


def _record(piece: Piece, ending: Good | Lost) -> Step:
    """Raises the failure if the task around it cannot go on."""
    chain, label = piece.chain, piece.chain.main.label
    step = Step(piece.name, chain.kind, label, "done")
    if chain.kind == "tool":
        step = step._replace(input=jsontext.dumps(piece.arguments))
    if isinstance(ending, Good):
        mark = ending.fallback and f"{label}/{ending.fallback}"
        return step._replace(output=ending.output, fallback=mark, provisional=ending.stands_in)
    failure = ending.failure
    if not _is_survivable(chain, ending):
        failure.ending = ending.then
        failure.step = failure.step or (label if chain.kind in ("step", "tool") else None)
        raise failure
    step = step._replace(state="failed", output=_error(failure, piece.attempts))
    # The model is told of a tool's failure, but a missing step has to show in the result.
    return (
        step._replace(fallback=label, provisional=failure.type in TRANSIENT_TYPES)
        if chain.kind == "step"
        else step
    )


def _is_survivable(chain: Chain, ending: Lost) -> bool:
    if ending.then == "skip" or ending.failure.type == "InDoubt":
        return False
    return chain.is_optional or (
        chain.kind == "review" and ending.failure.type in {*REJECTED_TYPES, "Truncated"}
    )


def _error(failure: Failure, attempts: int) -> str:
    retryable = failure.type in TRANSIENT_TYPES
    return jsontext.dumps(
        {"error_type": failure.type, "error": failure.message, "retryable": retryable, "attempts": attempts}
    )


def refuse(call: Call, name: str, label: str, arguments: str, failure: Failure) -> Taken:
    item = piece_of(call).item
    error = _error(item.floor.plan.redactor.clean(failure), 0)
    step = Step(name, "tool", label, "failed", input=jsontext.dumps(arguments), output=error)
    if item.records.get(name) != step:
        item.records.put(step)
    return Taken(jsontext.loads(error), True, False)


async def together(call: Call, steps: Sequence[Coroutine[Any, Any, Taken]]) -> list[Taken]:
    """All of them land, and so are on record, before an error from one is raised."""
    if len(steps) == 1:
        return [await steps[0]]
    item, left = piece_of(call).item, len(steps)
    item.strands += left - 1

    def strand_ended(_: object) -> None:
        nonlocal left
        left -= 1
        item.strands -= left > 0

    tasks = [asyncio.create_task(step) for step in steps]
    for task in tasks:
        task.add_done_callback(strand_ended)
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]


def finished_tools(call: Call) -> list[tuple[str, str, Any]]:
    piece = piece_of(call)
    found = {
        step.name.removesuffix(actions.MARK).partition("#")[0]: step
        for step in piece.item.records
        if step.kind == "tool" and step.state in ("done", "confirmed")
        if step.work_key or step.name.startswith(f"{piece.name}/")
    }
    return [
        (step.label, step.input or "", jsontext.loads(step.output or '"It was done."'))
        for step in found.values()
    ]


def start_over(call: Call) -> bool:
    item = piece_of(call).item
    if item.queued.work_status == "pending":
        return False
    for step in item.records:
        if step.name in call.taken and (step.kind != "tool" or step.state == "failed"):
            item.records.forget(step)
    call.taken = {}
    return True


def count_retry(call: Call) -> None:
    item = piece_of(call).item
    item.attempts += 1
    item.record_progress()


async def serve(call: Call, verb: str, *details: Any) -> Any:
    try:
        return await (_begin if verb == "begin" else _end)(call, *details)
    except Failure as failure:
        return failure


async def _begin(call: Call, *details: Any) -> tuple[tuple[Any, ...], str | None]:
    """The step as it is to be recorded, and its output if that has happened."""
    label, arguments, idempotent = details
    piece, item = piece_of(call), piece_of(call).item
    if call not in item.floor.calls:
        raise Failure("Timeout", "this attempt is over")
    if not idempotent:
        await actions.settle_all(item, None)
    stem = f"{piece.name}/" * idempotent + f"{label}:{jsontext.digest(arguments)}"
    names = (f"{stem}:{occurrence}{actions.MARK * (not idempotent)}" for occurrence in itertools.count(1))
    step = Step(
        next(name for name in names if name not in call.taken), "code", label, "done", input=_brief(arguments)
    )
    recorded = item.records.get(step.name)
    output = recorded and actions.output_of(recorded)
    call.taken[step.name] = None
    if not (recorded or idempotent):
        if item.floor.plan.stage:
            raise Failure("Skip", f"not idempotent, so not run; it would call {label}({arguments[1:-1]})")
        await actions.intend(call, step)
    return tuple(step), output or None


def _brief(arguments: str) -> str:
    return arguments if len(arguments) < 2000 else jsontext.dumps(arguments[:2000] + "...")


async def _end(call: Call, *details: Any) -> None:
    step, outcome = Step(*details[0]), details[1]
    item = piece_of(call).item
    if step.name.endswith(actions.MARK):
        actions.conclude(item, step.name, outcome)
        item.records.begun[step.name] = copy.copy(call)  # the action is over, though the call goes on
    elif isinstance(outcome, str):
        item.records.put(step._replace(output=outcome))
    if isinstance(outcome, str):
        await item.floor.committed()
    else:
        # The function may try it again, and then that is still the same step.
        call.taken.pop(step.name, None)
