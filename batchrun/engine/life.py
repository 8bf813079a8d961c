"""One item's life: pursue its task, and if that is lost, each fallback in turn. A step lives the same way."""

import dataclasses
import time

from .. import jsontext
from ..errors import PERSON_TYPES, Failure
from ..job.settings import FallbackSettings
from ..job.values import show_duration
from ..policy.gate import Ticket
from ..tasks.call import Call
from .item import Good, Lost, Piece
from .pursuit import Pursuit, check
from .routes import Route


async def obtain(piece: Piece, ticket: Ticket | None = None) -> Good | Lost:
    """Raises Withdrawn if the run stops first."""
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
    if isinstance(ending, Good):
        return ending
    if doubt := await pursuit.last_doubt(ending):
        return doubt
    if ending.then == "fallback" and chain.fallbacks:
        return await _fall_back(piece, ending.failure, can_wait=False)
    return ending


async def _fall_back(piece: Piece, error: Failure, *, can_wait: bool) -> Good | Lost:
    """In an outage no constant is taken: the real answer is worth waiting for."""
    message = error.message
    for fallback in piece.chain.fallbacks:
        if isinstance(fallback, Route):
            label, ending = fallback.label, await Pursuit(piece, fallback, error).run()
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
