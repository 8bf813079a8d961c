"""Where an item's attempts meet the call store: a stored reply comes first, and a new one is stored."""

import math
from collections.abc import Awaitable, Callable

from ..checkpoint.calls import StoredCall
from ..checkpoint.submissions import Mailed
from ..limits.pacer import Permit
from ..tasks.call import Call
from .item import Good, Lost, Piece
from .replay import request_digest, request_of
from .routes import Route


async def replay_or_call(
    piece: Piece,
    route: Route,
    ticket: Permit | None,
    replay: Callable[[StoredCall], Awaitable[Good | Lost | None]],
    call: Callable[[Permit | None], Awaitable[Good | Lost]],
) -> Good | Lost:
    """`replay` gives None for a reply that no longer passes, and `call` asks the model."""
    floor, replays = piece.item.floor, piece.item.floor.replays
    # With `dedupe`, another row may have stored the reply since the scheduler looked.
    lookup = piece.lookup if piece.lookup and not replays.dedupes else piece.look_up(route)
    piece.lookup = None
    while lookup.stored or lookup.request in replays.in_flight:
        if ticket:
            route.lane.gate.withdraw(ticket)
            ticket = None
        if not lookup.stored:
            await floor.sleep(piece.item, math.inf, or_until=replays.in_flight[lookup.request])
        elif ending := await replay(lookup.stored):
            return ending
        elif replays.dedupes:
            replays.rejected.add(lookup.stored.id)
        else:
            break
        lookup = piece.look_up(route)
    if not (replays.dedupes and lookup.request):
        return await call(ticket)
    with replays.asking(lookup.request):
        ending = await call(ticket)
        await floor.committed()  # the rows that wait read its reply from the checkpoint
    return ending


def store_reply(piece: Piece, route: Route, call: Call, mailed: Mailed | None) -> None:
    floor = piece.item.floor
    assert route.prompt
    if mailed:
        request = mailed.request
    elif call.request and not call.rejected:
        request = request_digest(floor.replays.scope, route.prompt, call.request)
    else:
        # It answers the first request, so that a replay need not pay for the rejected reply again.
        request = request_of(floor.replays.scope, piece.question(route), piece.input)
    if request and call.reply:
        floor.journal.put_call(request, piece.asker, *call.reply)
