"""One of the job's Python functions, as an executor sees it."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..job.code import load_function, located
from ..job.setting_types import Code


class Function:
    # Whether a call that is lost with its node is simply made again.
    is_harmless = False
    # What a worker process does to the function's value before sending it back.
    _finish: Callable[[Any], Any] | None = None

    def __init__(self, code: Code, folder: Path, where: str) -> None:
        """`where` is its place in the job file, for error messages."""
        self.code, self._folder, self._where = code, folder, where
        self.function = load_function(code, folder, where)
        self.is_async = inspect.iscoroutinefunction(self.function)

    @functools.cached_property
    def pickled(self) -> bytes | None:
        """What a worker process loads it from. None if it holds a lock, a connection or the like."""
        import cloudpickle

        with contextlib.suppress(Exception):
            code = located(self.code, self._folder)
            return bytes(cloudpickle.dumps((code, self._folder, self._where, self._finish)))
        return None
