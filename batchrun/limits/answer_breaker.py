"""A second breaker, for a model that answers, but only with blanks or invalid output."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from ..errors import Failure
from ..events import EventKind
from ..job.settings import BreakerSettings
from .breaker import Breaker
from .control import Control, Waiter
from .endpoint import Endpoint
from .pacer import Note

# Between two probes, this share of the rows passed over so far is passed over. So a dead model costs few
# calls, and one that failed on a stretch of rows loses few good rows after it.
_GAP_SHARE = 0.25


class AnswerBreaker:
    def __init__(self, settings: BreakerSettings, endpoint: Endpoint) -> None:
        self._breaker, self._endpoint = Breaker(settings, one_address=False), endpoint
        self._passed = self._passed_at_probe = 0
        self._probe: asyncio.Future[None] | None = None

    @property
    def cause(self) -> Failure | None:
        """Why it is open, if it is."""
        return self._breaker.cause

    async def passes_over(self, waiter: Waiter) -> bool:
        """Whether this row goes straight to the fallback. It waits for the end of a probe under way."""
        while self.cause and self._probe:
            await waiter.sleep(or_until=self._probe)
        if not self.cause or self._passed - self._passed_at_probe > _GAP_SHARE * self._passed_at_probe:
            return False
        self._passed += 1
        return True

    @contextlib.contextmanager
    def asking(self, control: Control, *, is_evidence: bool) -> Iterator[Callable[[Failure | None], None]]:
        """While the breaker is open, this row is the probe. What is yielded takes its rejection, or None."""
        started, probe = control.now(), None
        if self.cause:
            probe = self._probe = control.loop.create_future()
            self._passed_at_probe = self._passed
        number = self._breaker.start(started, is_evidence)
        try:
            yield lambda rejection: self._judge(number, started, control.now(), rejection)
        finally:
            if probe:
                self._probe = None
                probe.set_result(None)

    def _judge(self, number: int, started: float, now: float, rejection: Failure | None) -> None:
        was_open = self._breaker.is_open
        if rejection:
            self._breaker.failed(number, rejection, started, now)
        else:
            self._breaker.answered(started)
        if not self._breaker.is_open:
            self._passed = self._passed_at_probe = 0
        if self._breaker.is_open != was_open:
            change = "closed" if was_open else "opened: rows take the fallback, and some probe"
            self._endpoint.pacer.notes.append(Note(EventKind.BREAKER, change, self.cause))
