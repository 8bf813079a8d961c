"""The step store: model turns, tool calls and named steps are all done once, then replayed."""

import asyncio
import itertools
from collections.abc import Coroutine, Sequence
from typing import Any

from .. import jsontext
from ..checkpoint.actions import Action
from ..checkpoint.calls import Asker
from ..checkpoint.journal import Step
from ..errors import PERSON_TYPES, REJECTED_TYPES, TRANSIENT_TYPES, Failure
from ..tasks.call import Call, Taken
from .function_steps import serve as serve
from .item import Good, Lost, Piece, piece_of
from .life import obtain
from .replay import Question, request_of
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
    if ending.then == "skip" or ending.failure.type in PERSON_TYPES:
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
    actions = [action for action in piece.item.actions.standing() if action.kind == "tool"]
    look_ups = [
        step
        for step in piece.item.records
        if (step.kind, step.state) == ("tool", "done") and step.name.startswith(f"{piece.name}/")
    ]
    return [
        (tool.label, tool.input or "", jsontext.loads(tool.output or '"It was done."'))
        for tool in itertools.chain[Action | Step](actions, look_ups)
    ]


def has_reply(call: Call, chain: Any, name: str, dialogue: Any) -> bool:
    item = piece_of(call).item
    replays, question = item.floor.replays, Question(chain.main.prompt, call.subject.steps, dialogue)
    if item.wants_fresh_answers or not replays.may_find:
        return False
    request = request_of(replays.scope, question, item.input)
    return bool(request and replays.own_reply(request, Asker(item.key, name), item.records))


def start_over(call: Call) -> bool:
    item = piece_of(call).item
    if item.queued.work_status == "pending":
        return False
    for step in item.records:
        if step.name in call.taken and (step.kind != "tool" or step.state == "failed"):
            item.records.forget(step)
    call.taken = {}
    item.wants_fresh_answers = True
    return True


def count_retry(call: Call) -> None:
    item = piece_of(call).item
    item.attempts += 1
    item.record_progress()
