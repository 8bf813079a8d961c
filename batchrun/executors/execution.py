"""One call, as an executor sees it."""

import asyncio
import contextlib
import math
from collections.abc import Iterator
from typing import Any


class Execution:
    """A call's time limit, and its way back to the run. Times are those of the event loop's clock."""

    # Class-level defaults keep the usual call cheap to make.
    timed_out = False
    # Set where the call was cut off but its thread or process may still run. It is done once that has ended.
    abandoned: asyncio.Future[None] | None = None
    # What the programs that it starts inside this process are known by, once it has started one.
    mark: int | None = None
    # In a workspace, no program may go on writing after its command has ended or its function was cut off.
    ends_programs = False

    def __init__(self, timeout: float, now: float) -> None:
        self.timeout, self.deadline = timeout, now + timeout

    @contextlib.contextmanager
    def deadline_paused(self) -> Iterator[None]:
        """For time that is not the call's own, such as a worker's start."""
        now = asyncio.get_running_loop().time
        left, self.deadline = self.deadline - now(), math.inf
        try:
            yield
        finally:
            self.deadline = now() + left

    def allow_at_least(self, seconds: float) -> None:
        self.deadline = max(self.deadline, asyncio.get_running_loop().time() + seconds)

    async def serve(self, *request: Any) -> Any:
        """Answer a request from `ctx`. A Failure is returned, for the user's function to raise."""
        raise NotImplementedError
