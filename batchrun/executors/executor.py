"""The interface that every executor has, built in or plugged in."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..job.setting_types import Code
from .execution import Execution
from .function import Function


class Executor(ABC):
    """Runs the Python functions of one run. It is made with no arguments, and starts nothing until asked."""

    # How many calls run at once unless the job says. `opened` may change it.
    concurrency = 8
    # Whether each call takes a process, so that a crash ends that call alone.
    isolates = False
    # Whether calls may run on other machines, which cannot reach this one's loopback.
    is_remote = False
    # Whether `opened` takes long enough for the run to say that it is starting.
    is_slow_to_open = False

    def opened(self, folder: Path, codes: Sequence[Code]) -> contextlib.AbstractContextManager[None]:
        """Surrounds the run, outside the event loop. It gets the job's folder and functions.

        Raises UsageError if no call could be made.
        """
        return contextlib.nullcontext()

    @abstractmethod
    async def run(
        self, function: Function, call: Execution, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        """The function's value. Raises Failure, and is cancelled when the call times out."""

    def close(self) -> None:  # noqa: B027
        """Called on the event loop, after the last call."""
