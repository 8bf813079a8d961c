"""A second breaker, for a model that answers, but only with blanks or invalid output."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..errors import Failure
from ..job.settings import BreakerSettings
from ..limits.breaker import Breaker

if TYPE_CHECKING:
    from .item import Item

# Between two probes, this share of the rows passed over so far is passed over. So a dead model costs few
# calls, and one that failed on a stretch of rows loses few good rows after it.
_GAP_SHARE = 0.25


class AnswerWatch:
    def __init__(self, settings: BreakerSettings) -> None:
        self._breaker = Breaker(settings, one_address=False)
        self._passed = self._passed_at_probe = 0
        self._probe: asyncio.Future[None] | None = None

    @property
    def cause(self) -> Failure | None:
        """Why it is open, if it is."""
        return self._breaker.cause

    async def passes_over(self, item: "Item") -> bool:
        """Whether this row goes straight to the fallback. It waits for the verdict of a probe under way."""
        while self.cause and self._probe:
            await item.floor.sleep(item, math.inf, or_until=self._probe)
        if not self.cause or self._passed - self._passed_at_probe > _GAP_SHARE * self._passed_at_probe:
            return False
        self._passed += 1
        return True

    @contextlib.contextmanager
    def asking(self, is_counted: bool) -> Iterator[tuple[int, float]]:
        """Gives what `judge` needs. While the breaker is open, this row is the probe."""
        now, probe = time.monotonic(), None
        if self.cause:
            probe = self._probe = asyncio.get_running_loop().create_future()
            self._passed_at_probe = self._passed
        try:
            yield self._breaker.start(now, is_counted), now
        finally:
            if probe:
                self._probe = None
                probe.set_result(None)

    def judge(self, number: int, started: float, rejection: Failure | None) -> bool:
        """Returns whether that has opened or closed it."""
        was_open = self._breaker.is_open
        if rejection:
            self._breaker.failed(number, rejection, started, time.monotonic())
        else:
            self._breaker.answered(started)
        if not self._breaker.is_open:
            self._passed = self._passed_at_probe = 0
        return self._breaker.is_open != was_open
