"""A user's Python functions: the task itself, `check` and `confirm`."""

import asyncio
import contextlib
import functools
import inspect
import re
import time
import types
from collections.abc import Awaitable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import UsageError
from ..job.code import label, load_function, source_text, takes_extra
from ..job.settings import Code
from ..policy.exceptions import classify_exception
from .call import Call, StepStore, Task
from .context import Context
from .threads import Threads

if TYPE_CHECKING:
    from .processes import Processes


class Executors:
    def __init__(self, folder: Path, executor: str, store: StepStore) -> None:
        self.folder, self.store = folder, store
        self.always_isolates = executor == "process"
        self.threads = Threads()
        self._processes: Processes | None = None

    @property
    def processes(self) -> "Processes":
        from .processes import Processes

        self._processes = self._processes or Processes(self.store)
        return self._processes

    def close(self) -> None:
        self.threads.close()
        if self._processes:
            self._processes.close()


class UserFunction:
    def __init__(self, code: Code, executors: Executors, parameters: str | None, where: str) -> None:
        """The last of `parameters`, as in `row, ctx`, is optional."""
        self.code, self._executors, self._where = code, executors, where
        self.function = load_function(code, executors.folder, where)
        self.takes_extra = takes_extra(self.function, parameters, where) if parameters else False
        self._is_async = inspect.iscoroutinefunction(self.function)
        if executors.always_isolates and not self._packed:
            raise UsageError(
                f"{where} cannot be sent to another process. Put it in a file, "
                "and name it as file.py:function."
            )

    @functools.cached_property
    def _packed(self) -> bytes | None:
        import cloudpickle

        with contextlib.suppress(Exception):  # it holds a lock, a connection or the like
            return bytes(cloudpickle.dumps((self.code, self._executors.folder, self._where)))
        return None

    async def __call__(self, call: Call, /, *arguments: Any, **keywords: Any) -> Any:
        """Raises Failure."""
        if (call.subject.isolated or self._executors.always_isolates) and self._packed:
            return await self._executors.processes.run(call, self._packed, arguments, keywords)
        function = functools.partial(self.function, **keywords) if keywords else self.function
        if not self._is_async:
            value = await self._executors.threads.run(call, function, arguments)
            if not isinstance(value, types.CoroutineType):  # as from a lambda around an async function
                return value
        try:
            return await (function(*arguments) if self._is_async else value)
        except BaseException as error:
            task = asyncio.current_task()
            if isinstance(error, GeneratorExit) or (task and task.cancelling()):
                raise
            raise classify_exception(error, time.time()) from None

    def context(self, call: Call) -> Context:
        return Context.of(call, self._executors.store)

    def with_row(self, call: Call) -> Awaitable[Any]:
        return self(call, call.row(), self.context(call)) if self.takes_extra else self(call, call.row())


class PythonTask(Task):
    def __init__(self, code: Code, executors: Executors, where: str) -> None:
        self._function = UserFunction(code, executors, "row, ctx", where)
        self.calls_model = bool(
            re.search(
                "openai|anthropic|litellm|chat/completions",
                source_text(code, executors.folder),
                re.IGNORECASE,
            )
        )
        with contextlib.suppress(ValueError):  # a built-in has no signature
            if inspect.signature(self._function.function).return_annotation in (None, "None"):
                self.allowed_empty = (None,)

    async def run(self, call: Call) -> Any:
        return await self._function.with_row(call)

    def describe(self, call: Call) -> str:
        return f"call {label(self._function.code)}({call.subject.input})"
