"""The executors of one run."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ..job.code import module_of
from ..job.settings import Code
from .blocking import BlockingWatch
from .threads import Threads

if TYPE_CHECKING:
    from .processes import Pool

PYTHON_CONCURRENCY = 8


class Executors:
    def __init__(self, folder: Path, executor: str) -> None:
        self.folder, self._executor = folder, executor
        self.always_isolates = executor != "thread"
        self.threads, self.blocking = Threads(), BlockingWatch()
        self.codes: list[Code] = []
        # How many calls run at once unless the job says. A cluster's is known once it is opened.
        self.concurrency = max(PYTHON_CONCURRENCY, (os.cpu_count() or 1) * self.always_isolates)
        self._pool: Pool | None = None

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Reach the Ray cluster, if there is anything for one to run."""
        if self._executor != "ray" or not self.codes:
            yield
            return
        from .processes import Pool
        from .ray.cluster import open_cluster

        modules = filter(None, (module_of(code, self.folder) for code in self.codes))
        with open_cluster(self.folder, modules) as cluster:
            self._pool, self.concurrency = Pool(cluster.new_worker), cluster.cpus
            yield

    @property
    def pool(self) -> "Pool":
        if not self._pool:
            from .processes import Pool

            self._pool = Pool()
        return self._pool

    def close(self) -> None:
        self.threads.close()
        if self._pool:
            self._pool.close()
