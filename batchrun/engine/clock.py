"""Time without the spells in which this process was suspended, so that waking up times nothing out."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Iterator

_BEAT = 0.05
# A thread that only beats is never this late unless the whole process has stood still.
_LATEST_BEAT = 0.3


class AwakeClock:
    def __init__(self) -> None:
        # The last beat and the seconds suspended until then, in one value since two threads use it.
        self._state: tuple[float, float] | None = None

    def suspended(self, now: float) -> float:
        """The seconds in all, as of this reading of `time.monotonic`."""
        if not (state := self._state):
            return 0.0
        last_beat, before = state
        return before + max(now - last_beat - _LATEST_BEAT, 0.0)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        over = threading.Event()

        def beat() -> None:
            while not over.wait(_BEAT):
                now = time.monotonic()
                self._state = now, self.suspended(now)

        self._state = time.monotonic(), 0.0
        threading.Thread(target=beat, name="batchrun-clock", daemon=True).start()
        try:
            yield
        finally:
            over.set()


class AwakeLoop(asyncio.SelectorEventLoop):
    """Its timers, such as a stream's idle timeout, go by that clock."""

    def __init__(self) -> None:
        self.clock = AwakeClock()
        super().__init__()

    def time(self) -> float:
        now = time.monotonic()
        return now - self.clock.suspended(now)
