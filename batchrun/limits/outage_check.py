"""Whether a row's timeouts, connection errors and server errors are its own, or an outage's."""

import math

from ..errors import Failure
from ..job.rule_settings import RetrySettings
from ..policy.decide import Health
from .control import Waiter
from .endpoint import Endpoint
from .pacer import Permit
from .silence import Blame

# A row that keeps meeting outages may be their cause, so only this many of its calls are put down to one.
MOST_OUTAGE_CALLS = 3
_HEALTH = {Blame.ROW: Health.UP, Blame.NOT_KNOWN_YET: Health.SILENT, Blame.ENDPOINT: Health.SILENT_TOO_LONG}


class OutageCheck:
    """For one row at one endpoint, from its first such error on."""

    def __init__(self, endpoint: Endpoint, waiter: Waiter, row: int, earlier_stops: int) -> None:
        """`earlier_stops` counts the runs that have stopped over this row."""
        self._endpoint, self._waiter, self._row, self._earlier_stops = endpoint, waiter, row, earlier_stops
        self._breaker, self._silence = endpoint.pacer.breaker, endpoint.pacer.silence
        self._outage_calls = self._probes = 0
        # An answer to a call that began after this time shows that the row's failure is its own.
        self._failing_since = math.inf
        # It has answered others while this row waited to probe, so what fails now is the row's own.
        self._endpoint_is_back = False
        # What the endpoint's silence said of the latest failure, if it came to that.
        self._blame: Blame | None = None

    @property
    def row_may_be_the_cause(self) -> bool:
        """A row that has only ever probed an outage cannot have started it."""
        return self._outage_calls > 0 or self._blame is not None

    @property
    def is_unproven(self) -> bool:
        """Whether the endpoint has answered nobody, though earlier runs have stopped over that already."""
        return self._blame is Blame.ROW and self._silence.stops > 0

    def note_failure(self, failure: Failure, permit: Permit) -> None:
        self._failure, self._permit, self._blame = failure, permit, None
        # A call that was already under way when the server said it was down does not show that it is back.
        since = self._waiter.control.now() if self._silence.says_down(failure) else permit.started
        self._failing_since = min(self._failing_since, since)
        self._silence.failed(self._row, since, self._earlier_stops)

    async def fell_into_outage(self, *, is_evidence: bool) -> bool:
        """Whether the breaker says so. A row that is evidence is held until it can. Raises RunStopped."""
        breaker, permit = self._breaker, self._permit
        if permit.probe or (self._failure.unsent and breaker.is_open):
            return True
        if self._outage_calls >= MOST_OUTAGE_CALLS:
            return False
        overlapped = breaker.is_open or (breaker.openings > 0 and breaker.opened_at >= permit.started)
        if overlapped or (is_evidence and await self._endpoint.is_outage(self._waiter)):
            self._outage_calls += 1
            return True
        return False

    def health_by_silence(self, retry: RetrySettings, *, can_wait: bool) -> Health:
        """For an error that the breaker has not put down to an outage."""
        if self._endpoint_is_back:
            return Health.UP
        if self._silence.answered_at < self._failing_since:
            now = self._waiter.control.now()
            self._blame = self._silence.blame(self._failure, retry, now) if can_wait else Blame.ROW
        elif self._probes:
            # The endpoint has come back since this probe began, so the probe may have just missed that.
            self._blame = Blame.NOT_KNOWN_YET
        else:
            return Health.UP
        return _HEALTH[self._blame]

    async def wait_to_probe(self) -> None:
        """While the breaker is open, the wait is the one for a permit. Raises RunStopped."""
        if self._blame is None:
            return
        await self._waiter.sleep(self._silence.pause(self._probes))
        self._probes += 1
        self._endpoint_is_back = self._silence.answered_at >= self._failing_since
        # If it is not, only an answer that is later than the probe will tell.
        self._failing_since = math.inf
