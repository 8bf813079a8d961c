"""A user's Python functions: the task itself, `check` and `confirm`."""

import asyncio
import contextlib
import functools
import inspect
import re
import time
import types
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from .. import jsontext
from ..errors import Failure, UsageError
from ..executors.context import Context
from ..executors.executors import Executors
from ..executors.programs import Programs
from ..job.code import label, load_function, located, source_text, takes_extra
from ..job.settings import Code
from ..policy.exceptions import classify_exception
from .call import Call, Task
from .checks import passes_by_silence, verdict_of


class UserFunction:
    # Whether a call that is lost with its node is simply made again.
    is_harmless = False
    # What a worker process does to the function's value before sending it back.
    _finish: Callable[[Any], Any] | None = None

    def __init__(self, code: Code, executors: Executors, parameters: str | None, where: str) -> None:
        """The last of `parameters`, as in `row, ctx`, is optional."""
        self.code, self._executors, self._where = code, executors, where
        self.function = load_function(code, executors.folder, where)
        executors.codes.append(code)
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

        folder = self._executors.folder
        with contextlib.suppress(Exception):  # it holds a lock, a connection or the like
            return bytes(cloudpickle.dumps((located(self.code, folder), folder, self._where, self._finish)))
        return None

    async def __call__(self, call: Call, /, *arguments: Any, **keywords: Any) -> Any:
        """Raises Failure."""
        if (call.subject.isolated or self._executors.always_isolates) and self._packed:
            pool = self._executors.pool
            return await pool.run(call, self._packed, arguments, keywords, is_harmless=self.is_harmless)
        with Programs(call):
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
        subject, loop = call.subject, asyncio.get_running_loop()

        def link(*request: Any) -> Future[Any]:
            return asyncio.run_coroutine_threadsafe(call.serve(*request), loop)

        steps = jsontext.loads(jsontext.encode(subject.steps)) if subject.steps else {}
        return Context(
            subject.key, call.attempt, subject.idempotency_key, call.error, steps, subject.input, link
        )

    def with_row(self, call: Call) -> Awaitable[Any]:
        return self(call, call.row(), self.context(call)) if self.takes_extra else self(call, call.row())


class Check(UserFunction):
    # Any error from a check rejects the output, and a lost node is no verdict on it.
    is_harmless = True
    _finish = staticmethod(verdict_of)

    @functools.cached_property
    def _passes_by_silence(self) -> bool:
        return passes_by_silence(self.function)

    async def __call__(self, call: Call, /, *arguments: Any, **keywords: Any) -> bool:
        value = await super().__call__(call, *arguments, **keywords)
        try:
            verdict = verdict_of(value)
        except Exception as error:  # An array is neither true nor false.
            raise classify_exception(error, time.time()) from None
        if verdict is None and not self._passes_by_silence:
            raise Failure(
                "Invalid",
                "it returned None, and must return a true value to accept. "
                "If it only raises to reject, annotate it with -> None",
            )
        return verdict is not False


class PythonTask(Task):
    def __init__(self, code: Code, executors: Executors, where: str) -> None:
        self._function = UserFunction(code, executors, "row, ctx", where)
        self.takes_context = self._function.takes_extra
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
