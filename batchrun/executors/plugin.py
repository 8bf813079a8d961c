"""An executor from another package, whose exceptions cost neither the run nor its files."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..job.setting_types import Code
from ..plugin_guard import guard_of
from ..policy.exceptions import classify_exception
from ..policy.secrets import Redactor
from .execution import Execution
from .executor import Executor
from .function import Function


class PluginExecutor(Executor):
    def __init__(self, executor: Executor) -> None:
        self._executor, self._guard = executor, guard_of(executor)
        self.concurrency, self.isolates = executor.concurrency, executor.isolates
        self.is_slow_to_open, self.is_remote = executor.is_slow_to_open, executor.is_remote

    @contextlib.contextmanager
    def opened(self, folder: Path, codes: Sequence[Code]) -> Iterator[None]:
        stack = contextlib.ExitStack()
        with self._guard.watching("opened"):
            stack.enter_context(self._executor.opened(folder, codes))
        self.concurrency = self._executor.concurrency
        try:
            yield
        finally:
            with only_warning(), self._guard.watching("opened"):
                stack.close()

    async def run(
        self, function: Function, call: Execution, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        return await classified(self._executor.run, function, call, arguments, keywords)

    def close(self) -> None:
        with only_warning():
            self._executor.close()


async def classified(method: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
    """Whatever it raises becomes a Failure, unless the call has been cancelled."""
    try:
        return await method(*arguments)
    except GeneratorExit:
        raise
    except BaseException as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise classify_exception(error, time.time()) from None


@contextlib.contextmanager
def only_warning() -> Iterator[None]:
    """For clean-up after the last row, which is no reason to lose the result files or `notify`."""
    try:
        yield
    except UsageError as error:
        logging.getLogger("batchrun").warning(Redactor(os.environ, ()).text(str(error)))
