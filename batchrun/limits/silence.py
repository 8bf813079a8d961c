"""Outages with too few rows to open the breaker: a small batch's, or those at the end of any batch.

A row that has run out of attempts is to blame only if the endpoint has answered another row meanwhile.
Until then it goes on probing, for a time that depends on how much its error says about the endpoint.
"""

import enum
import math

from ..errors import Failure
from ..job.rule_settings import RetrySettings
from ..job.settings import BreakerSettings
from .breaker import probe_wait

# These say that the server is not there, whatever was asked of it. A 500 may well be the row's doing.
_DOWN_STATUSES = {502, 503, 521, 522, 523, 529}
# How long several rows wait out an error that may be their own.
UNCLEAR_PATIENCE = 30.0
# After this many runs have stopped over a row, it fails rather than hold up the job for ever.
MOST_STOPS = 3


class Blame(enum.Enum):
    ROW = enum.auto()
    NOT_KNOWN_YET = enum.auto()
    ENDPOINT = enum.auto()


class Silence:
    def __init__(self, settings: BreakerSettings, *, one_address: bool) -> None:
        self._settings, self._one_address = settings, one_address
        self.give_up = settings.give_up
        # When the latest call that was answered began.
        self.answered_at = -math.inf
        # By row, the time after which an answer would show that its failure is its own.
        self._failures: dict[int, float] = {}
        # The most runs that have stopped over any of those rows.
        self.stops = 0

    def answered(self, started: float) -> None:
        if started > self.answered_at:
            self.answered_at = started
            if self._failures:
                self.stops = 0
                self._failures = {row: at for row, at in self._failures.items() if at > started}

    def says_down(self, failure: Failure) -> bool:
        return self._one_address and failure.status in _DOWN_STATUSES

    def failed(self, row: int, since: float, stops: int) -> None:
        """`stops` counts the earlier runs that stopped over this row."""
        if since > self.answered_at:
            self._failures.setdefault(row, since)
            self.stops = max(self.stops, stops)

    def blame(self, failure: Failure, retry: RetrySettings, now: float) -> Blame:
        """For a row that no answer has come since."""
        several, waits = len(self._failures) > 1, retry.wait > 0
        is_down = self.says_down(failure) and (several or waits)
        is_same_outage = self.stops > 0 and self.answered_at == -math.inf
        silent_for = now - min(self._failures.values(), default=now)
        if is_down or is_same_outage:
            if silent_for < self.give_up:
                return Blame.NOT_KNOWN_YET
            return Blame.ENDPOINT if self.stops < MOST_STOPS else Blame.ROW
        if several and waits and silent_for < min(self.give_up, UNCLEAR_PATIENCE):
            return Blame.NOT_KNOWN_YET
        return Blame.ROW

    def pause(self, probes: int) -> float:
        """Before a row's next probe."""
        return min(probe_wait(self._settings, probes), self.give_up)
