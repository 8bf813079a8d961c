"""Whether a row's error in a pool is the member's, so that the row goes to another and uses no attempt."""

import math

from ..errors import SETUP_TYPES, Failure
from ..policy.rules import Rule, suggests_outage
from .pacer import Permit
from .pool import Pool


class Rerouting:
    """For one row at one pool, from its first failure on."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool.pacer
        # By member, when the row last failed there. Its next call keeps away from those.
        self.failed_at: dict[int, float] = {}
        # The same, for errors that an outage could have caused.
        self._unanswered_at: dict[int, float] = {}

    def goes_elsewhere(self, failure: Failure, rule: Rule, permit: Permit, now: float) -> bool:
        """For a call whose permit has been given back."""
        pool, may_be_outage = self._pool, suggests_outage(failure, rule)
        self.failed_at[permit.member] = now
        if rule.then == "pause":
            pool.drop(permit, now, failure, rule.pause_for(failure))
        # A job that fails or skips rows over such an error has said that it is theirs.
        elif failure.type in SETUP_TYPES and rule.then not in ("fail", "skip"):
            pool.drop(permit, now, failure, math.inf)
        elif not may_be_outage and rule.uses_attempts:
            return False
        if pool.members[permit.member] not in pool.serving:
            return True
        if pool.members[permit.member].trouble:
            # The whole pool is out.
            return False
        if may_be_outage:
            # A row that has also failed at a member which has served others since is most likely the cause.
            if any(pool.members[number].succeeded_at >= at for number, at in self._unanswered_at.items()):
                return False
            self._unanswered_at[permit.member] = now
        return any(member.number not in self.failed_at for member in pool.serving)
