"""A user's Python functions: the task itself, `check` and `confirm`."""

import asyncio
import contextlib
import copy
import functools
import threading
import time
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any

from .. import jsontext
from ..errors import Failure, UsageError
from ..executors.context import Charge, Context, GatewayKey
from ..executors.executors import Executors
from ..executors.function import Function
from ..job.code import label, signature_of, takes_extra
from ..job.setting_types import Code
from ..job.step_outputs import StepOutputs
from ..job.task_settings import TaskSettings
from ..policy.exceptions import classify_exception
from .call import Call
from .checks import none_means_pass, truth_of
from .task import Setup, Task


class UserFunction(Function):
    def __init__(self, code: Code, executors: Executors, parameters: str | None, where: str) -> None:
        """The last of `parameters`, as in `row, ctx`, is optional."""
        super().__init__(code, executors.folder, where)
        self._executors = executors
        executors.codes.append(code)
        self.takes_extra = takes_extra(self.function, parameters, where) if parameters else False
        if executors.always_isolates and not self.pickled:
            raise UsageError(
                f"{where} cannot be sent to another process. Put it in a file, "
                "and name it as file.py:function."
            )

    def __call__(self, call: Call, /, *arguments: Any, **keywords: Any) -> Coroutine[Any, Any, Any]:
        """Raises Failure. It is no `async def`, because each further coroutine costs time on every row."""
        if call.step.isolated and self.pickled:
            return self._executors.isolating.run(self, call, arguments, keywords)
        return self._executors.chosen.run(self, call, arguments, keywords)

    def context(self, call: Call) -> Context:
        step, loop, loop_thread = call.step, asyncio.get_running_loop(), threading.get_ident()

        def link(request: Any) -> Future[Any]:
            if not isinstance(request, Charge) or threading.get_ident() != loop_thread:
                return asyncio.run_coroutine_threadsafe(call.serve(request), loop)
            # An async function need not await a charge, so it is counted here and now.
            step.charge(call, request.dollars)
            counted: Future[Any] = Future()
            counted.set_result(None)
            return counted

        gateway = None
        if metering := call.metering:
            base_url = None if self._executors.chosen.is_remote else metering.base_url
            gateway = GatewayKey(base_url, metering.api_key, metering.model)
        steps, item = b"{}", None
        if isinstance(step.outputs, StepOutputs):
            steps, item = step.outputs.encoded, copy.deepcopy(step.outputs.element.value)
        elif step.outputs:
            steps = jsontext.encode(step.outputs)
        folder = step.workspace.folder if step.workspace else None
        return Context(
            step.key,
            call.attempt,
            step.idempotency_key,
            call.error,
            steps,
            step.input,
            link,
            folder,
            gateway,
            item,
        )


class Check(UserFunction):
    # Any error from a check rejects the output, and a lost node says nothing about it.
    is_harmless = True
    templates = ()
    _finish = staticmethod(truth_of)

    @functools.cached_property
    def _none_means_pass(self) -> bool:
        return none_means_pass(self.function)

    async def apply(self, call: Call, output: str) -> None:
        """Raises Failure unless it accepts the output."""
        arguments = [jsontext.loads(output), call.row()] if self.takes_extra else [jsontext.loads(output)]
        try:
            truth = await self._truth(call, arguments)
        except Failure as failure:
            if failure.type not in ("Skip", "Fatal", "Crash"):
                failure.type, failure.message, failure.uncertain = (
                    "Invalid",
                    f"check: {failure.message}",
                    False,
                )
            raise
        if truth is False:
            raise Failure("Invalid", "check returned False")
        if truth is None and not self._none_means_pass:
            raise Failure(
                "Invalid",
                "check: it returned None, and must return a true value to accept. "
                "If it only raises to reject, annotate it with -> None",
            )

    async def _truth(self, call: Call, arguments: list[Any]) -> bool | None:
        value = await self(call, *arguments)
        try:
            return truth_of(value)
        except Exception as error:  # An array is neither true nor false.
            raise classify_exception(error, time.time()) from None


class PythonTask(Task):
    def __init__(self, settings: TaskSettings, setup: Setup, key: str = "python") -> None:
        """`key` is the setting that names the function."""
        super().__init__(settings, setup)
        code, executors = getattr(settings, key), setup.executors
        self._function = UserFunction(code, executors, "row, ctx", f"{setup.where}.{key}")
        self.takes_context = self._function.takes_extra
        if settings.model and key == "python" and not self.takes_context:
            raise UsageError(
                f"{setup.where}.model reaches a function only through `ctx`. Have it take (row, ctx), "
                "and use ctx.ask, or give your SDK ctx.base_url and ctx.api_key."
            )
        if setup.workspaces:  # Its files are its result.
            self.allowed_empty = (None,)
        with contextlib.suppress(ValueError):  # a built-in has no signature
            if signature_of(self._function.function).return_annotation in (None, "None"):
                self.allowed_empty = (None,)

    def run(self, call: Call) -> Coroutine[Any, Any, Any]:
        if self.takes_context:
            return self._function(call, call.row(), self._function.context(call))
        return self._function(call, call.row())

    def describe(self, call: Call) -> str:
        return f"call {label(self._function.code)}({call.step.input})"
