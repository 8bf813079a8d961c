"""The executors that a job can name, and those that one run uses."""

import contextlib
import functools
from pathlib import Path

from ..errors import UsageError
from ..job.setting_types import Code
from ..plugins import Registry
from .blocking import BlockingWatch
from .executor import Executor
from .plugin import PluginExecutor

EXECUTORS = Registry(
    "batchrun.executors",
    {
        "thread": "batchrun.executors.threads:ThreadExecutor",
        "process": "batchrun.executors.processes:ProcessExecutor",
        "ray": "batchrun.executors.ray.cluster:RayExecutor",
    },
    "batchrun.executors.executor:Executor",
)
PYTHON_CONCURRENCY = Executor.concurrency


class Executors:
    """The executor that the job has chosen, and one for calls that need a process to themselves."""

    def __init__(self, folder: Path, name: str) -> None:
        if name not in EXECUTORS:
            raise UsageError(f"executor cannot be {name!r}. {EXECUTORS.hint(name)}")
        self.chosen: Executor = EXECUTORS.load(name)()
        if name not in EXECUTORS.built_in:
            self.chosen = PluginExecutor(self.chosen)
        self.always_isolates = self.chosen.isolates
        self.folder, self.blocking = folder, BlockingWatch()
        # Each of the job's functions adds itself.
        self.codes: list[Code] = []
        self._made = [self.chosen]

    @property
    def concurrency(self) -> int:
        """How many calls run at once unless the job says. A cluster's is known once it is opened."""
        return self.chosen.concurrency

    @property
    def is_slow_to_open(self) -> bool:
        return bool(self.codes) and self.chosen.is_slow_to_open

    @functools.cached_property
    def isolating(self) -> Executor:
        """For a row that is suspected of having killed an earlier run."""
        if self.always_isolates:
            return self.chosen
        from .processes import ProcessExecutor

        self._made.append(ProcessExecutor())
        return self._made[-1]

    def opened(self) -> contextlib.AbstractContextManager[None]:
        return self.chosen.opened(self.folder, self.codes) if self.codes else contextlib.nullcontext()

    def close(self) -> None:
        for executor in self._made:
            executor.close()
