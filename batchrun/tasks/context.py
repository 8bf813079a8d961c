"""`ctx`: what a user's function may know of its call, and steps of its own."""

import asyncio
import contextlib
import functools
import inspect
import pickle
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, ClassVar

from .. import jsontext
from ..errors import Failure
from ..job.row import Row
from ..policy.exceptions import classify_exception
from .acceptance import storable
from .call import Call, StepStore

# Carries a request to the step store from any thread.
Link = Callable[..., Future[Any]]


@dataclass(frozen=True)
class Context:
    """The second argument of a function that takes `(row, ctx)`, and a tool's argument `ctx`."""

    key: str
    # Counts from 1.
    attempt: int
    # The same across retries, resumes and batches. Each step and tool call has its own.
    idempotency_key: str
    # In a fallback, why the task failed.
    error: Failure | None
    # The outputs of the named steps before this one.
    steps: dict[str, Any]
    _input: str = field(repr=False)
    _link: Link | None = field(repr=False)
    # In a worker process, the way back to the run.
    worker_link: ClassVar[list[Link]] = []

    @classmethod
    def of(cls, call: Call, store: StepStore) -> "Context":
        subject, loop = call.subject, asyncio.get_running_loop()

        def link(*request: Any) -> Future[Any]:
            return asyncio.run_coroutine_threadsafe(store.serve(call, *request), loop)

        steps = jsontext.loads(jsontext.encode(subject.steps)) if subject.steps else {}
        return cls(subject.key, call.attempt, subject.idempotency_key, call.error, steps, subject.input, link)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_link": None}

    @property
    def row(self) -> Row:
        return Row(jsontext.loads(self._input))

    def step(
        self, name: str, function: Callable[..., Any], /, *args: Any, idempotent: bool = True, **kwargs: Any
    ) -> Any:
        """Call `function` unless this row already has, and return its result as JSON gives it back.

        In async code, await it. With `idempotent=False`, a call that is cut off is never repeated.
        """
        name = str(name).encode(errors="backslashreplace").decode()  # SQLite holds no lone surrogate
        request = (
            "begin",
            name,
            _described([*args, *([kwargs] if kwargs else [])], strictly=not idempotent),
            idempotent,
        )
        work = functools.partial(function, *args, **kwargs)
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            return self._step_async(request, work)
        record, output = _answer(self._ask(*request).result())
        if output is None:
            try:
                value = work()
                output = storable(asyncio.run(value) if inspect.iscoroutine(value) else value)
            except Exception as error:
                self._ask("end", record, classify_exception(error, time.time())).result()
                raise
            self._ask("end", record, output).result()
        return jsontext.loads(output)

    async def _step_async(self, request: tuple[Any, ...], work: Callable[[], Any]) -> Any:
        record, output = _answer(await asyncio.wrap_future(self._ask(*request)))
        if output is None:
            try:
                value = work() if inspect.iscoroutinefunction(work) else await asyncio.to_thread(work)
                output = storable(await value if inspect.isawaitable(value) else value)
            except Exception as error:
                await asyncio.wrap_future(self._ask("end", record, classify_exception(error, time.time())))
                raise
            await asyncio.wrap_future(self._ask("end", record, output))
        return jsontext.loads(output)

    def _ask(self, *request: Any) -> Future[Any]:
        return (self._link or self.worker_link[0])(*request)


def _answer(reply: Any) -> Any:
    if isinstance(reply, Failure):
        raise reply
    return reply


def _described(arguments: list[Any], *, strictly: bool) -> str:
    """As JSON, which is what a step is known by. An action has to be known for certain."""

    def plain(value: Any) -> Any:
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            return jsontext.loads(jsontext.dumps(value))
        if isinstance(value, dict):
            return {ascii(name): plain(entry) for name, entry in value.items()}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        if isinstance(value, set | frozenset):
            return sorted(map(plain, value), key=jsontext.canonical)
        if isinstance(value, str | bytes | float):
            return f"<{type(value).__name__} {jsontext.digest(ascii(value))}>"
        if strictly:
            raise Failure(
                "Fatal",
                f"ctx.step cannot tell one {type(value).__name__} from another, so could act twice. "
                "Pass its id, or bind a client with functools.partial",
            )
        with contextlib.suppress(Exception):
            return f"<{type(value).__name__} {jsontext.digest(pickle.dumps(value))}>"
        return f"<{type(value).__name__}>"  # a client, or the like

    return jsontext.canonical(plain(arguments)).decode()
