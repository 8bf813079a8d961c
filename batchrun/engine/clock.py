"""Time without the spells in which this process was suspended, so that waking up times nothing out."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Iterator

_BEAT = 0.05
# A beat is this late only if the process has stood still, or if some code has held the interpreter's lock.
_LATEST_BEAT = 0.3
# In the second case the process has used more than this share of the time.
_BUSY_SHARE = 0.2


class AwakeClock:
    def __init__(self) -> None:
        # The last beat, the processor time then, and the seconds suspended until then. They are one value,
        # since two threads use them.
        self._state: tuple[float, float, float] | None = None

    def suspended(self, now: float) -> float:
        """The seconds in all, as of this reading of `time.monotonic`."""
        if not (state := self._state):
            return 0.0
        last_beat, worked, before = state
        gap = now - last_beat
        if gap <= _LATEST_BEAT or time.process_time() - worked > _BUSY_SHARE * gap:
            return before
        return before + gap - _LATEST_BEAT

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        over = threading.Event()

        def beat() -> None:
            while not over.wait(_BEAT):
                now = time.monotonic()
                self._state = now, time.process_time(), self.suspended(now)

        self._state = time.monotonic(), time.process_time(), 0.0
        threading.Thread(target=beat, name="batchrun-clock", daemon=True).start()
        try:
            yield
        finally:
            over.set()


class AwakeLoop(asyncio.SelectorEventLoop):
    """Its timers, such as a stream's idle timeout, go by that clock. So does all of the engine."""

    has_thread = False

    def __init__(self) -> None:
        self.clock = AwakeClock()
        super().__init__()

    def time(self) -> float:
        now = time.monotonic()
        return now - self.clock.suspended(now)
