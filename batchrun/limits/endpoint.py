"""What calls go to: a model on a server, a function, a command or a tool. Each call needs its permit."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..errors import Failure
from ..policy.rate_headers import Allowance
from .control import Control, RunStopped, Waiter, resolve
from .pacer import Pacing, Permit

NO_FAILURES: Mapping[int, float] = {}


class EndpointDown(Exception):
    """For a caller that has something better to do than to wait out an outage."""

    def __init__(self, cause: Failure) -> None:
        self.cause = cause


class _PermitRequest(NamedTuple):
    # Its result is None if the endpoint is down and the caller will not wait.
    answer: asyncio.Future[Permit | None]
    is_evidence: bool
    waits_out_outage: bool
    failed_at: Mapping[int, float]


class Endpoint:
    def __init__(self, name: str, pacer: Pacing, *, takes_slot: bool, is_model: bool) -> None:
        """`takes_slot` says that its calls count towards `limits.concurrency`."""
        self.name, self.pacer, self.takes_slot, self.is_model = name, pacer, takes_slot, is_model
        # Whether its calls are held to the budget.
        self.is_paid = is_model
        # Whether a call keeps its slot while it waits for calls of its own to a model.
        self.waits_on_model = False
        self.requests: deque[_PermitRequest] = deque()
        # Rows whose error may be the start of an outage, each with when it came. They wait to hear if it was.
        self.undecided: deque[tuple[float, asyncio.Future[bool]]] = deque()
        # Calls that timed out and still run. Each keeps its slot.
        self.stuck = 0
        # It has met a usage limit, and so takes one call at a time: the probe.
        self.is_limited = False
        self.probe: Permit | None = None

    @property
    def outage(self) -> Failure | None:
        """The latest error, while the endpoint is down."""
        return self.pacer.breaker.cause

    def expect(self, rows_left: Callable[[], int]) -> None:
        """`rows_left` counts the rows that have not started."""

    def troubles(self) -> list[str]:
        """What a person should know of it as the run ends."""
        return []

    def opens_at(self) -> float:
        """When the next call may go; infinity if one has to end first."""
        if self.probe or (self.stuck and self.pacer.busy + self.stuck >= self.pacer.concurrency):
            return math.inf
        return self.pacer.opens_at()

    def opens_for_requests(self) -> float:
        """Later than `opens_at` where the rows in line cannot use the room that there is."""
        return -math.inf

    async def permit(
        self,
        waiter: Waiter,
        *,
        is_evidence: bool,
        waits_out_outage: bool,
        failed_at: Mapping[int, float] = NO_FAILURES,
    ) -> Permit:
        """Wait in line for one. Raises EndpointDown and RunStopped.

        `is_evidence` is false for a row that has failed here before, so that one bad row is no outage.
        `failed_at` has the members of a pool that it has failed at, each with the time.
        """
        while waiter.control.allows_calls:
            answer: asyncio.Future[Permit | None] = waiter.control.loop.create_future()
            self.requests.append(_PermitRequest(answer, is_evidence, waits_out_outage, failed_at))
            try:
                permit = await waiter.wait(answer)
            except asyncio.CancelledError:
                # The caller's time may have run out just as its permit was granted.
                is_answered = answer.done() and not answer.cancelled() and not answer.exception()
                if is_answered and (unused := answer.result()):
                    self.cancel(unused)
                raise
            if permit:
                return permit
            if self.outage:
                raise EndpointDown(self.outage)
        raise RunStopped

    def grant_next(self, now: float) -> None:
        """Give a permit to the first in line. In an outage, a row that has not failed is a better probe."""
        request = self.requests[0]
        if self.outage:
            request = next((other for other in self.requests if other.is_evidence), request)
        self.requests.remove(request)
        if not request.answer.done():
            request.answer.set_result(self.enter(now, request.is_evidence))

    def enter(self, now: float, is_evidence: bool) -> Permit:
        """A permit with no wait in line, for when `opens_at` has come."""
        return self._noted(self.pacer.enter(now, is_evidence))

    def _noted(self, permit: Permit) -> Permit:
        if self.is_limited:
            self.probe = permit
        return permit

    def turn_away(self) -> None:
        """Tell those who do not wait out an outage that there is one."""
        for request in self.requests:
            if not request.waits_out_outage:
                resolve(request.answer, None)
        self.requests = deque(request for request in self.requests if not request.answer.done())

    def cancel(self, permit: Permit) -> None:
        """Take back a permit whose call was never made."""
        if permit is self.probe:
            self.probe = None
        self.pacer.withdraw(permit)

    def observe(self, permit: Permit, tokens: int, allowances: Sequence[Allowance]) -> None:
        """Learn from a model's reply what a call costs, and how much the server has left."""
        self.pacer.observe(permit, tokens, allowances)

    def release(self, permit: Permit, now: float, failure: Failure | None, may_be_outage: bool) -> None:
        """Take back the permit of a call that has ended."""
        if permit is self.probe:
            self.probe = None
        self.pacer.leave(permit, now, failure, may_be_outage)
        if not self.undecided:
            return
        if self.outage:
            self.tell_undecided(is_outage=True)
        elif not may_be_outage:
            # It has answered a call that began after those errors, so they were the rows' own.
            self.tell_undecided(is_outage=False, until=permit.started)

    def keep_slot_until(self, ended: asyncio.Future[None], control: Control) -> None:
        """For a call that was given up on, but whose thread or process still runs."""

        def free_slot(_: object) -> None:
            self.stuck -= 1
            control.wake()

        self.stuck += 1
        ended.add_done_callback(free_slot)

    async def is_outage(self, waiter: Waiter) -> bool:
        """Hold a row until later calls show whether its error was an outage's. Raises RunStopped."""
        answer: asyncio.Future[bool] = waiter.control.loop.create_future()
        self.undecided.append((waiter.control.now(), answer))
        return await waiter.wait(answer)

    def tell_undecided(self, *, is_outage: bool, until: float = math.inf) -> None:
        while self.undecided and self.undecided[0][0] <= until:
            resolve(self.undecided.popleft()[1], is_outage)
