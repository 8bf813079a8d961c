"""One item's life: pursue its task, and if that is lost, each fallback in turn. A step lives the same way."""

import dataclasses
import time
from collections.abc import Awaitable, Callable

from .. import jsontext
from ..errors import PERSON_TYPES, REJECTED_TYPES, TRANSIENT_TYPES, Failure
from ..events import EventKind
from ..job.settings import FallbackSettings
from ..job.values import show_duration
from ..limits.pacer import Note, Permit
from ..tasks.call import Call
from .answer_watch import AnswerWatch
from .item import Good, Lost, Piece
from .pursuit import Pursuit, check
from .routes import Route


def obtain(piece: Piece, ticket: Permit | None = None) -> Awaitable[Good | Lost]:
    """Raises Withdrawn if the run stops first."""
    watch = piece.chain.answer_watch
    return _obtain_watching_answers(piece, ticket, watch) if watch else _obtain(piece, ticket)


async def _obtain_watching_answers(piece: Piece, ticket: Permit | None, watch: AnswerWatch) -> Good | Lost:
    """A model whose answers are all rejected is passed over, but for a probe now and then."""
    main, item = piece.chain.main, piece.item
    if cause := watch.cause:
        if item.mailed or _has_stored_reply(piece):
            return await _obtain(piece, ticket)
        if ticket:
            main.lane.gate.withdraw(ticket)
            ticket = None
        if await watch.passes_over(item):
            error = Failure(cause.type, f"the model gives no usable answers: {cause.message}")
            spare = await _fall_back(piece, error, can_wait=True, could_pass=True)
            is_final = isinstance(spare, Good) or spare.then != "fallback"
            return spare if is_final else await _obtain(piece, None)
    with watch.asking(item.is_witness) as (number, started):

        def judge(ending: Good | Lost) -> None:
            if isinstance(ending, Lost) and ending.failure.type not in REJECTED_TYPES:
                return
            rejection = ending.failure if isinstance(ending, Lost) and ending.then == "fallback" else None
            if watch.judge(number, started, rejection):
                change = "opened: rows take the fallback, and some probe" if watch.cause else "closed"
                main.lane.gate.notes.append(Note(EventKind.BREAKER, change, watch.cause))

        return await _obtain(piece, ticket, judge)


def _has_stored_reply(piece: Piece) -> bool:
    if piece.item.floor.replays.may_find and piece.chain.main.prompt:
        piece.lookup = piece.lookup or piece.look_up(piece.chain.main)
    return bool(piece.lookup and piece.lookup.stored)


async def _obtain(
    piece: Piece, ticket: Permit | None, on_main_ending: Callable[[Good | Lost], None] | None = None
) -> Good | Lost:
    chain, pursuit = piece.chain, Pursuit(piece, piece.chain.main)
    while isinstance(ending := await pursuit.run(ticket), Lost) and ending.then == "outage":
        ticket, piece.tried_fallbacks = None, True
        if chain.fallbacks and pursuit.match(ending.failure).then == "fallback":
            if doubt := await pursuit.last_doubt(ending):
                return doubt
            spare = await _fall_back(piece, ending.failure, can_wait=chain.main.is_vital)
            if isinstance(spare, Good) or spare.then != "fallback":
                return spare
        if not piece.is_patient:
            return ending
    if on_main_ending:
        on_main_ending(ending)
    if isinstance(ending, Good):
        return ending
    if doubt := await pursuit.last_doubt(ending):
        return doubt
    if ending.then == "fallback" and chain.fallbacks:
        return await _fall_back(piece, ending.failure, can_wait=False)
    return ending


async def _fall_back(
    piece: Piece, error: Failure, *, can_wait: bool, could_pass: bool = False
) -> Good | Lost:
    """In an outage no constant is taken: the real answer is worth waiting for."""
    if blank := _nothing_to_ask(piece):
        return blank
    could_pass = could_pass or error.type in TRANSIENT_TYPES
    message = error.message
    for fallback in piece.chain.fallbacks:
        if isinstance(fallback, Route):
            label, ending = fallback.label, await Pursuit(piece, fallback, error).run()
            # Code stands in for the task only until that is back. Another model's answer is paid for.
            is_guess = fallback.settings.idempotent and not fallback.settings.prompt
            if isinstance(ending, Good) and is_guess and could_pass:
                ending.stands_in = True
        elif can_wait and fallback.kind == "value":
            continue
        else:
            label = f"{piece.chain.main.label}/" * bool(piece.within) + fallback.name
            ending = await _stand_in(piece, fallback, label)
        if isinstance(ending, Good):
            piece.item.note("fallback", label, "gave the result", dataclasses.replace(error, traceback=None))
            return ending
        if ending.then == "skip" or ending.failure.type in PERSON_TYPES:
            return ending
        message += f"; fallback {fallback.name}: {ending.failure}"
    return Lost(dataclasses.replace(error, message=message), "fallback")


def _nothing_to_ask(piece: Piece) -> Lost | None:
    """A row that would be skipped for its blank prompt is skipped while its model is out of use too."""
    if prompt := piece.chain.main.prompt:
        try:
            prompt.request(piece.item.row(), piece.steps, *piece.arguments or ())
        except Failure as failure:
            if failure.type == "Skip":
                return Lost(failure, "skip")
    return None


async def _stand_in(piece: Piece, fallback: FallbackSettings, label: str) -> Good | Lost:
    floor, chain, value = piece.item.floor, piece.chain, fallback.value
    try:
        if fallback.cached is not None:
            cached = floor.last_good(
                piece.key, piece.name if piece.within else None, time.time() - fallback.cached
            )
            if cached is None:
                raise Failure(
                    "Empty", f"this key has no good result from the last {show_duration(fallback.cached)}"
                )
            value = jsontext.loads(cached)
        output = chain.stored_acceptance.accept(value)
        if chain.check:
            call = Call(piece, 1, None, chain.main.settings.timeout, time.monotonic())
            await floor.timed(call, check(chain.check, call, output))
    except Failure as failure:
        piece.item.note("failure", label, "give up", floor.plan.redactor.clean(failure))
        return Lost(failure, "fail")
    return Good(output, fallback.name, stands_in=True)
