"""`task.endpoints`: several servers or keys for one model, which the engine sees as one endpoint.

Each member has a pacer of its own. A call goes to a member that has room, so a faster one gets more calls.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from ..errors import SETUP_TYPES, Failure
from ..events import EventKind, Wait
from ..job.setting_types import MAX_CONCURRENCY
from ..job.settings import BreakerSettings
from ..policy.rate_headers import Allowance
from .breaker import LONGEST_COOLDOWN
from .endpoint import NO_FAILURES, Endpoint
from .pacer import Note, Pacer, Pacing, Permit

# The weight of each new reply in a member's average reply time.
LATENCY_WEIGHT = 0.2


class Member:
    def __init__(self, number: int, name: str, pacer: Pacer) -> None:
        self.number, self.name, self.pacer = number, name, pacer
        # Its average reply time; 0 until it has replied.
        self.latency = 0.0
        # When its latest successful call began.
        self.succeeded_at = -math.inf
        # The error about its key or its set-up that has put it out, when that was, and when to try it again.
        self.refusal: Failure | None = None
        self.refused_at = self.back_at = -math.inf

    @property
    def trouble(self) -> Failure | None:
        """Why it is out, if it is."""
        return self.refusal or self.pacer.breaker.cause

    def load(self) -> tuple[float, float]:
        """The member with the least gets the next call. One that has never replied may be hanging."""
        busy = self.pacer.busy
        if busy and not self.latency:
            return math.inf, busy
        return busy * self.latency, self.latency


class PoolPacer(Pacing):
    """Its breaker is open while the pool as a whole is down."""

    def __init__(self, members: Sequence[Member], concurrency: int | None, breaker: BreakerSettings) -> None:
        """`concurrency` is for all members together."""
        super().__init__(breaker, one_address=True)
        self.members, self._most = members, concurrency or MAX_CONCURRENCY
        # How many calls are known to be yet to come.
        self.backlog: Callable[[], float] = lambda: math.inf
        self._out: set[Member] = set()
        # The members that are in. If none is, those that are the best hope.
        self.serving = list(members)

    @property
    def concurrency(self) -> int:
        return min(sum(member.pacer.concurrency for member in self.serving), self._most, self.ceiling)

    def opens_at(self, failed_at: Mapping[int, float] = NO_FAILURES) -> float:
        if self.busy >= min(self._most, self.ceiling):
            return math.inf
        too_slow, quiet_since = self._near_the_end()
        # A slow member is held back only while the fastest keeps answering.
        return min(
            opens if member.latency < too_slow else max(opens, quiet_since + member.latency)
            for opens, member in self._openings(failed_at)
        )

    def _near_the_end(self) -> tuple[float, float]:
        """The reply time at which a member would finish after the rest, and when the fastest last replied."""
        working = [member for member in self.serving if member.pacer.busy and member.latency]
        if not working:
            return math.inf, -math.inf
        calls_per_second = sum(member.pacer.busy / member.latency for member in working)
        fastest = min(working, key=lambda member: member.latency)
        time_left = (self.backlog() + self.busy) / calls_per_second
        return time_left + fastest.latency, fastest.succeeded_at + fastest.latency

    def _openings(self, failed_at: Mapping[int, float]) -> Iterator[tuple[float, Member]]:
        """When each member could take the call of a row that has failed at some of them."""
        if failed_at and all(member.number in failed_at for member in self.serving):
            # There is nowhere new to go, so the row keeps away only from its latest failure.
            latest = max(failed_at, key=failed_at.__getitem__)
            failed_at = {latest: failed_at[latest]} if len(self.serving) > 1 else NO_FAILURES
        for member in self.members:
            opens = member.pacer.opens_at()
            if member not in self.serving:
                # One call at a time finds out whether it is back.
                opens = math.inf if member.pacer.busy else max(opens, member.back_at)
            if (failed := failed_at.get(member.number, -math.inf)) > member.succeeded_at:
                # The time limit is for a row whose other members stay full.
                opens = max(opens, failed + LONGEST_COOLDOWN)
            yield opens, member

    def waiting_for(self, now: float) -> Wait | None:
        waits = [member.pacer.waiting_for(now) for member in self.serving]
        return waits[0] if all(waits) else None

    def enter(self, now: float, counted: bool = True, failed_at: Mapping[int, float] = NO_FAILURES) -> Permit:
        too_slow, _ = self._near_the_end()
        ready = (member for opens, member in self._openings(failed_at) if opens <= now)
        # A server that fails at once always has the least load, and would get every retry.
        member = min(
            ready,
            key=lambda each: (each.latency >= too_slow, failed_at.get(each.number, -math.inf), each.load()),
        )
        self.busy += 1
        permit = member.pacer.enter(now, counted)
        permit.member = member.number
        return permit

    def withdraw(self, permit: Permit) -> None:
        self.busy -= 1
        self.members[permit.member].pacer.withdraw(permit)

    def observe(self, permit: Permit, tokens: float, allowances: Sequence[Allowance]) -> None:
        self.members[permit.member].pacer.observe(permit, tokens, allowances)

    def leave(self, permit: Permit, now: float, failure: Failure | None = None, outage: bool = False) -> None:
        self.busy -= 1
        member = self.members[permit.member]
        member.pacer.leave(permit, now, failure, outage)
        # A member that refuses every call says nothing about the rows that have failed at the others.
        if not (outage or (failure and failure.type in SETUP_TYPES)):
            self.silence.answered(permit.started)
        if not failure:
            latency = now - permit.started
            member.latency += (latency - member.latency) * LATENCY_WEIGHT if member.latency else latency
            member.succeeded_at = max(member.succeeded_at, permit.started)
            if permit.started > member.refused_at:
                member.refusal, member.back_at = None, -math.inf
        while member.pacer.notes:
            if (note := member.pacer.notes.pop(0)).kind is not EventKind.BREAKER:
                self.notes.append(note._replace(action=f"{member.name}: {note.action}"))
        if member.trouble or member in self._out:
            self._review(member, now)

    def drop(self, permit: Permit, now: float, refusal: Failure, seconds: float) -> None:
        """Put a member out for so long, over an error that any call to it would meet."""
        member = self.members[permit.member]
        if permit.started >= member.back_at:
            member.refusal, member.refused_at, member.back_at = refusal, now, now + seconds
            self._review(member, now)

    def _review(self, member: Member, now: float) -> None:
        """After a call that may have changed whether this member is in."""
        if not member.trouble:
            self._out.remove(member)
            self.notes.append(Note(EventKind.POOL, f"{member.name} is back"))
        elif member not in self._out:
            self._out.add(member)
            left = f"{len(self.members) - len(self._out)} of {len(self.members)} left"
            self.notes.append(Note(EventKind.POOL, f"{member.name} has dropped out, {left}", member.trouble))
        self.serving = [each for each in self.members if not each.trouble] or self._best_hopes()
        self._follow_outage(now)

    def _best_hopes(self) -> list[Member]:
        """A key whose limit will lift comes before a server that may return, and that before a dead key."""
        if limited := [each for each in self.members if each.refusal and each.back_at < math.inf]:
            return [min(limited, key=lambda each: each.back_at)]
        return [each for each in self.members if not each.refusal] or list(self.members)

    def _follow_outage(self, now: float) -> None:
        breaker, causes = self.breaker, [member.pacer.breaker.cause for member in self.serving]
        cause = causes[0] if all(causes) else None
        if cause and not breaker.cause:
            breaker.open(cause, now)
            self.notes.append(Note(EventKind.BREAKER, "opened: no endpoint of the pool answers", cause))
        elif breaker.cause and not cause:
            self.notes.append(Note(EventKind.BREAKER, "closed"))
        breaker.cause = cause
        breaker.ever_reached = any(member.pacer.breaker.ever_reached for member in self.serving)


class Pool(Endpoint):
    pacer: PoolPacer

    def expect(self, rows_left: Callable[[], int]) -> None:
        self.pacer.backlog = lambda: rows_left() + len(self.requests)

    def troubles(self) -> list[str]:
        out = (member for member in self.pacer.members if member.trouble)
        return [f"{member.name} is out of the pool: {member.trouble}" for member in out]

    def opens_for_requests(self) -> float:
        soonest = math.inf
        for request in self.requests:
            soonest = min(soonest, self.pacer.opens_at(request.failed_at))
            if not request.failed_at:
                break
        return soonest

    def grant_next(self, now: float) -> None:
        """To the first in line that has not just failed at every member with room."""
        request = next(each for each in self.requests if self.pacer.opens_at(each.failed_at) <= now)
        self.requests.remove(request)
        if not request.answer.done():
            request.answer.set_result(
                self._noted(self.pacer.enter(now, request.is_evidence, request.failed_at))
            )
