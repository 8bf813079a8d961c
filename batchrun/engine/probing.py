"""An item that has run out of attempts while its endpoint has answered nobody. See policy/silence.py."""

import math
import time

from ..errors import Failure
from ..limits.silence import Blame
from ..policy.rules import Rule
from .floor import Withdrawn
from .item import Piece, calls_around, piece_of
from .routes import Route


class Probing:
    def __init__(self, piece: Piece, route: Route) -> None:
        self._piece, self._item, self._route = piece, piece.item, route
        self._silence = route.lane.gate.silence
        # An answer to a call that began after this time shows that the item's failure is its own.
        self._failing_since = math.inf
        self._probes = 0

    def note_failure(self, failure: Failure, started: float) -> None:
        # A call that was already under way when the server said it was down does not show that it is back.
        since = time.monotonic() if self._silence.says_down(failure) else started
        self._failing_since = min(self._failing_since, since)
        self._silence.failed(self._item.queued.row, since, self._item.queued.deferrals)

    def should_go_on(self, failure: Failure, rule: Rule) -> bool:
        """Raises Withdrawn where it is time to stop the run."""
        item, silence = self._item, self._silence
        if silence.answered_at >= self._failing_since:
            return False
        # A job's own rule is obeyed, and a row that has failed before loses nothing by failing again.
        may_wait = rule.name == "default" and item.queued.work_status != "failed" and self._has_nothing_else()
        blame = silence.blame(failure, rule.retry, time.monotonic()) if may_wait else Blame.ROW
        if blame is Blame.ROW:
            item.is_unproven = silence.stops > 0
            return False
        item.suspected = True
        if blame is Blame.ENDPOINT:
            item.floor.halt_for_outage(item.floor.plan.job.settings.breaker.give_up, failure)
            raise Withdrawn
        return True

    async def wait(self) -> None:
        """Until the next probe."""
        await self._item.floor.sleep(self._item, self._silence.pause(self._probes))
        self._probes += 1
        # If the endpoint is back, the next failure is the item's own. If not, it needs a later answer still.
        is_back = self._silence.answered_at >= self._failing_since
        self._failing_since = -math.inf if is_back else math.inf

    def _has_nothing_else(self) -> bool:
        """A fallback's constant does not count: the real answer is worth waiting for."""
        chains = [self._piece.chain, *(piece_of(call).chain for call in calls_around(self._piece.within))]
        spares = (spare for chain in chains for spare in chain.fallbacks)
        return self._route.is_vital and all(not isinstance(s, Route) and s.kind == "value" for s in spares)
