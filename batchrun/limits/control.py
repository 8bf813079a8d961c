"""Stopping a run, and the waits that a stop has to end."""

import asyncio
import math
from collections.abc import Callable, Collection
from typing import Any

from ..policy.stop import Stop


class RunStopped(Exception):
    """Raised in whatever waits when the run stops. A row that meets it stays pending."""


class Control:
    """How the parts of a run reach its scheduler."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self.now = loop, loop.time
        # The scheduler sets this. It asks for a round of granting permits and committing.
        self.wake: Callable[[], None] = lambda: None
        self.stop: Stop | None = None
        # False once rows may finish only with replies that have been paid for.
        self.allows_calls = True
        self.waits: set[asyncio.Future[Any]] = set()
        self._commit_waits: list[asyncio.Future[None]] = []

    def halt(self, stop: Stop) -> None:
        """Nothing new starts, and every wait ends. Calls in flight may finish."""
        self.stop = self.stop or stop
        for wait in self.waits:
            if not wait.done():
                wait.set_exception(RunStopped())
        self.wake()

    async def committed(self) -> None:
        """Returns once all that the journal holds is in the checkpoint. A stop does not end this wait."""
        self._commit_waits.append(wait := self.loop.create_future())
        self.wake()
        await wait

    def announce_commit(self) -> None:
        while self._commit_waits:
            resolve(self._commit_waits.pop(), None)


class Waiter:
    """A row or a feed. It waits through these methods, so that a stop reaches it and its waits are known."""

    # How many things it is doing side by side.
    branches = 1
    waits: Collection[asyncio.Future[Any]] = ()

    def __init__(self, control: Control) -> None:
        self.control = control

    @property
    def is_waiting(self) -> bool:
        """Whether it does nothing but wait."""
        return bool(self.waits) and sum(1 for wait in self.waits if not wait.done()) >= self.branches

    async def wait[T](self, future: asyncio.Future[T]) -> T:
        """Raises RunStopped."""
        control = self.control
        if control.stop:
            future.cancel()
            raise RunStopped
        control.waits.add(future)
        self.waits = [*self.waits, future]
        control.wake()
        try:
            return await future
        finally:
            self.waits = [other for other in self.waits if other is not future]
            control.waits.discard(future)

    async def sleep(self, seconds: float = math.inf, or_until: asyncio.Future[Any] | None = None) -> None:
        """Raises RunStopped."""
        loop = self.control.loop
        over: asyncio.Future[None] = loop.create_future()
        if seconds < math.inf:
            loop.call_later(seconds, resolve, over, None)
        if or_until:
            or_until.add_done_callback(lambda _: resolve(over, None))
        await self.wait(over)


def resolve[T](future: asyncio.Future[T], result: T) -> None:
    """End a wait, unless a stop or a timeout has ended it already."""
    if not future.done():
        future.set_result(result)
