"""A task from another package, whose exceptions are a row's failure and not the run's."""

import asyncio
from collections.abc import Collection
from typing import Any

from ..errors import UsageError
from ..executors.plugin import classified, only_warning
from ..job import values
from ..job.templates import Template
from ..plugin_guard import guard_of
from .call import Call
from .task import Task

# How long `close` may take, in seconds.
CLOSING_TIME = 10.0


class PluginTask(Task):
    def __init__(self, task: Task) -> None:
        self._task, self._guard = task, guard_of(task)
        self.templates, self.allowed_empty = task.templates, task.allowed_empty
        self.gives_text, self.concurrency = task.gives_text, task.concurrency
        # A variable that is not set is found now, though only `run` may read the options.
        _ = task.options
        where = f"{self._guard.label}: its"
        templates = self.templates
        if not (isinstance(templates, list | tuple) and all(isinstance(t, Template) for t in templates)):
            raise values.bad(f"{where} `templates`", templates, "a list of batchrun.job.templates.Template")
        if not isinstance(self.allowed_empty, list | tuple):
            raise values.bad(f"{where} `allowed_empty`", self.allowed_empty, "a tuple, such as (None,)")
        if self.concurrency is not None:
            values.check(values.Count, self.concurrency, f"{where} `concurrency`")

    def check_columns(self, columns: Collection[str], hidden: Collection[str]) -> None:
        self._task.check_columns(columns, hidden)

    async def run(self, call: Call) -> Any:
        return await classified(self._task.run, call)

    def describe(self, call: Call) -> str:
        try:
            return self._task.describe(call)
        except UsageError as error:
            return f"run {self._task.setup.where}. {error}"

    async def close(self) -> None:
        with only_warning(), self._guard.watching("close"):
            try:
                async with asyncio.timeout(CLOSING_TIME) as limit:
                    await self._task.close()
            except asyncio.CancelledError:
                # Nothing cancels the end of a run, so this is from a task that the plug-in has cancelled.
                raise RuntimeError("it let a CancelledError through") from None
            finally:
                if limit.expired():
                    raise TimeoutError(f"it did not end within {CLOSING_TIME:g}s")
