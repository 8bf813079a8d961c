"""A task from another package, whose exceptions are a row's failure and not the run's."""

import time
from collections.abc import Collection
from typing import Any

from ..policy.exceptions import classify_exception
from .call import Call
from .task import Task


class PluginTask(Task):
    def __init__(self, task: Task) -> None:
        self._task, self.templates, self.allowed_empty = task, task.templates, task.allowed_empty
        self.gives_text, self.concurrency = task.gives_text, task.concurrency

    def check_columns(self, columns: Collection[str], hidden: Collection[str]) -> None:
        self._task.check_columns(columns, hidden)

    async def run(self, call: Call) -> Any:
        try:
            return await self._task.run(call)
        except Exception as error:
            raise classify_exception(error, time.time()) from None

    def describe(self, call: Call) -> str:
        return self._task.describe(call)

    async def close(self) -> None:
        await self._task.close()
