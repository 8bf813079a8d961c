"""`then: pause`: hold the whole job while a usage limit lasts.

No call starts until the wait is over. The endpoint that met the limit then takes one call, the probe. If that
meets the limit too, the next wait begins, and otherwise the job goes on.
"""

import asyncio
import math
import time
from collections.abc import Callable

from ..errors import Failure
from ..events import Event, EventKind, Wait, WaitKind
from ..job.values import show_duration
from ..policy.decide import Health
from .control import Control, Waiter
from .endpoint import Endpoint

# A wait that grows by less than this is not reported again.
SMALL_EXTENSION = 60.0
# After a wait, the rows that have met the limit are back in line within this time.
WAKING_TIME = 1.0
# After a row has met the limit this many times running while others got through, the error is its own.
MOST_LONE_LIMITS = 3


class JobPause:
    def __init__(self, control: Control, record: Callable[[Event], None]) -> None:
        self._control, self._record = control, record
        self.is_holding = False
        # When the latest wait ends or ended, and when a probe last got through.
        self.until = self.lifted_at = -math.inf
        # The same by the wall clock, which goes on while the machine is suspended, as a limit's does.
        self._wall_until = 0.0
        # Set during a wait. Its result says whether a call has succeeded before the time was up.
        self._over: asyncio.Future[bool] | None = None
        self._limited: set[Endpoint] = set()
        # The step that has met the limit, and its error.
        self._cause: tuple[str, Failure] | None = None
        self._reported_until: float | None = None

    def begin(
        self, endpoint: Endpoint | None, step: str, failure: Failure, seconds: float, *, holds: bool
    ) -> asyncio.Future[bool]:
        """Returns the end of the wait. Unless it `holds`, another row may probe at once."""
        now = self._control.now()
        if not self._over or now + seconds > self.until:
            self.until, self._wall_until, self._cause = now + seconds, time.time() + seconds, (step, failure)
        self._over = self._over or self._control.loop.create_future()
        self.is_holding = self.is_holding or holds
        if endpoint:
            endpoint.is_limited = True
            self._limited.add(endpoint)
        return self._over

    def probe_got_through(self, endpoint: Endpoint, *, has_succeeded: bool) -> None:
        endpoint.is_limited, self.lifted_at = False, self._control.now()
        self._limited.discard(endpoint)
        if self._limited:
            return
        self._end_wait(self.lifted_at, has_succeeded)
        if self._cause:
            self._record(Event(EventKind.PAUSE, self._cause[0], "the limit has lifted", time.time()))
            self._cause = None

    def watch(self, now: float) -> None:
        if not (self._over and self._cause):
            return
        is_news = self._reported_until is None or self.until > self._reported_until + SMALL_EXTENSION
        if is_news and (self.is_holding or not self._is_probing):
            self._reported_until, (step, failure) = self.until, self._cause
            event = Event(EventKind.PAUSE, step, f"paused {self._time_left(now)}", time.time())
            self._record(event._replace(error_type=failure.type, message=failure.message))
            self._control.wake()
        if now >= self.until or time.time() >= self._wall_until:
            self._end_wait(now, False)

    def is_on(self, now: float) -> bool:
        """During a wait and its probe."""
        return bool(self._limited) and (now < self.until + WAKING_TIME or self._is_probing)

    def waiting_for(self, now: float) -> Wait | None:
        if self._is_probing and not self.is_holding:
            return Wait(WaitKind.PAUSE, "usage limit, one row is probing")
        if self._over:
            return Wait(WaitKind.PAUSE, f"usage limit, {self._time_left(now)}")
        return None

    @property
    def _is_probing(self) -> bool:
        return any(endpoint.probe for endpoint in self._limited)

    def _time_left(self, now: float) -> str:
        is_today = time.localtime(self._wall_until)[:3] == time.localtime()[:3]
        clock = time.strftime("%H:%M:%S" if is_today else "%b %d %H:%M", time.localtime(self._wall_until))
        return f"until {clock} ({show_duration(max(math.ceil(self.until - now), 1))})"

    def _end_wait(self, now: float, has_succeeded: bool) -> None:
        self.is_holding, self._reported_until = False, None
        # The scheduler is woken before the rows, so that the probe is another row if there is one.
        self._control.wake()
        if over := self._over:
            self._over, self.until = None, now
            over.set_result(has_succeeded)


class LimitCheck:
    """For one row at one step, from its first usage limit on.

    A row's own error may match the rule too, and one such row must not hold the job for ever.
    """

    def __init__(self, pause: JobPause, endpoint: Endpoint | None, step: str) -> None:
        self._pause, self._endpoint, self._step = pause, endpoint, step
        self._met_at = math.inf
        self._lone_limits = 0
        self._over: asyncio.Future[bool] | None = None

    @property
    def health(self) -> Health:
        return Health.SERVES_OTHERS if self._lone_limits >= MOST_LONE_LIMITS else Health.UP

    def note_failure(
        self, failure: Failure, seconds: float, started: float, now: float, *, was_probe: bool
    ) -> None:
        """The job is held from this moment, before another call can take this one's place."""
        pause = self._pause
        has_lifted_for_others = pause.lifted_at > self._met_at and not was_probe
        self._met_at, self._over = now, None
        # A call from before the limit lifted says nothing about now.
        if (was_probe or started >= pause.lifted_at) and self.health is Health.UP:
            self._over = pause.begin(
                self._endpoint, self._step, failure, seconds, holds=not has_lifted_for_others
            )

    async def wait(self, row: Waiter) -> None:
        """Raises RunStopped."""
        if self._over:
            await row.sleep(or_until=self._over)
            self._lone_limits = self._lone_limits + 1 if self._over.result() else 0
