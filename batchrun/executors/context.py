"""`ctx`: what a user's function may know of its call, its model, and steps of its own."""

import asyncio
import contextlib
import functools
import inspect
import math
import pickle
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from .. import jsontext
from ..errors import Failure
from ..job.code import label
from ..job.row import Row
from ..job.storable import storable
from ..policy.exceptions import classify_exception

# Carries a request to the run from any thread.
Link = Callable[..., Future[Any]]
# Yields a request to the run, or a function to call, and is sent the result.
_Moves = Generator[Future[Any] | Callable[[], Any], Any, Any]


class StepAsked(NamedTuple):
    name: str
    # The name of what it calls.
    function: str
    # JSON.
    arguments: str
    idempotent: bool
    has_confirm: bool


class BeginStep(NamedTuple):
    """The answer is Recorded, RunIt or ConfirmFirst."""

    step: StepAsked


class EndStep(NamedTuple):
    step: StepAsked
    # From RunIt.
    handle: Any
    # Its output as JSON, or its error.
    outcome: str | Failure


class Confirmed(NamedTuple):
    """What `confirm` has returned or raised, for an action that was cut off."""

    action: int
    answer: Any
    cause: Failure | None


class Ask(NamedTuple):
    """The answer is the output, as JSON."""

    prompt: str
    system: str
    # As `task.output` is written.
    output: Any


class Charge(NamedTuple):
    dollars: float


Request = BeginStep | EndStep | Confirmed | Ask | Charge


class GatewayKey(NamedTuple):
    # None where the gateway is on another machine.
    base_url: str | None
    api_key: str
    model: str


class Recorded(NamedTuple):
    """The run's answer where the step has been done."""

    output: str


class RunIt(NamedTuple):
    # What to call it when saying how it ended.
    handle: str | int


class ConfirmFirst(NamedTuple):
    """The run's answer where the action was cut off before."""

    action: int


@dataclass(frozen=True)
class Context:
    """The second argument of a function that takes `(row, ctx)`, and a tool's argument `ctx`."""

    key: str
    # Counts from 1.
    attempt: int
    # The same across retries, resumes, batches, and edits of a row that has a key.
    # Each step and tool call has its own.
    idempotency_key: str
    # Why the last attempt failed. In a fallback, why the task did.
    error: Failure | None
    _steps: bytes = field(repr=False)
    _input: str = field(repr=False)
    _link: Link | None = field(repr=False)
    # The row's own folder, with `task.workspace`.
    workspace: Path | None = None
    _gateway: GatewayKey | None = field(default=None, repr=False)
    # The element that a step with `for_each` is running for.
    item: Any = None
    # In a worker process, the way back to the run.
    worker_link: ClassVar[list[Link]] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_link": None}

    @functools.cached_property
    def steps(self) -> dict[str, Any]:
        """The outputs of the named steps before this one."""
        return dict(jsontext.loads(self._steps))

    @property
    def row(self) -> Row:
        return Row(jsontext.loads(self._input))

    @property
    def model(self) -> str:
        """The task's model, as its provider calls it."""
        return self._metered("ctx.model").model

    @property
    def base_url(self) -> str:
        """The gateway's address, for any SDK."""
        if url := self._metered("ctx.base_url").base_url:
            return url
        raise Failure(
            "Fatal",
            "ctx.base_url cannot be reached from a cluster's nodes. Use ctx.ask, or `executor: process`",
        )

    @property
    def api_key(self) -> str:
        """A key for the gateway, which works until this attempt ends."""
        return self._metered("ctx.api_key").api_key

    def _metered(self, wanted: str) -> GatewayKey:
        if self._gateway:
            return self._gateway
        raise Failure(
            "Fatal", f"{wanted} needs a model. Add `model: PROVIDER/MODEL` beside this function's `python`"
        )

    def ask(self, prompt: str, output: Any = None, *, system: str = "") -> Any:
        """The answer of the task's model: text, or what `output` describes. In async code, await it."""
        self._metered("ctx.ask")
        if not (isinstance(prompt, str) and isinstance(system, str)):
            wrong = system if isinstance(prompt, str) else prompt
            raise TypeError(f"ctx.ask takes text, and was given a {type(wrong).__name__}")
        if not prompt.strip():
            raise Failure("Skip", "ctx.ask was given a blank prompt")

        def moves() -> _Moves:
            answer = yield self._ask(Ask(prompt, system, output))
            return (
                output.model_validate_json(answer)
                if hasattr(output, "model_validate_json")
                else jsontext.loads(answer)
            )

        return _carry_out(moves())

    def charge(self, usd: float) -> Any:
        """Count spending that batchrun cannot see. In async code, awaiting it is optional."""
        dollars = math.nan
        with contextlib.suppress(TypeError, ValueError):
            dollars = float(usd)
        if not 0 <= dollars < math.inf:
            raise ValueError(f"ctx.charge takes US dollars, zero or more, and was given {usd!r}")
        counted = self._ask(Charge(dollars))
        counted.result()
        return asyncio.wrap_future(counted) if _is_in_async_code() else None

    def step(
        self,
        name: str,
        function: Callable[..., Any],
        /,
        *args: Any,
        idempotent: bool = True,
        confirm: Callable[..., Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Call `function` unless this row already has, and return its result as JSON gives it back.

        In async code, await it. With `idempotent=False`, a call that is cut off is never repeated, unless
        `confirm`, which gets the same arguments, returns False.
        """
        name = str(name).encode(errors="backslashreplace").decode()  # SQLite holds no lone surrogate
        if confirm is not None and (idempotent or not callable(confirm)):
            raise Failure(
                "Fatal",
                f"ctx.step({name!r}) takes `confirm` only as a function, with idempotent=False. To pass "
                "your own function an argument of that name, use functools.partial",
            )
        arguments = _described([*args, *([kwargs] if kwargs else [])], strictly=not idempotent)
        asked = StepAsked(name, label(function), arguments, idempotent, confirm is not None)
        moves = self._moves(
            asked,
            functools.partial(function, *args, **kwargs),
            functools.partial(confirm, *args, **kwargs) if confirm else None,
        )
        return _carry_out(moves)

    def _moves(self, asked: StepAsked, work: Callable[[], Any], confirm: Callable[[], Any] | None) -> _Moves:
        """One step, for sync and async code alike: it yields what is to be waited for or called."""
        reply = yield self._ask(BeginStep(asked))
        if isinstance(reply, ConfirmFirst):
            yield from self._confirm(reply.action, confirm, None)
            reply = yield self._ask(BeginStep(asked))
        if isinstance(reply, Recorded):
            return jsontext.loads(reply.output)
        try:
            output = storable((yield work))
        except Exception as error:
            failure = classify_exception(error, time.time())
            yield self._ask(EndStep(asked, reply.handle, failure))
            if not (confirm and failure.uncertain):
                raise
            if (yield from self._confirm(reply.handle, confirm, failure)) is False:
                raise
            return jsontext.loads((yield self._ask(BeginStep(asked))).output)
        yield self._ask(EndStep(asked, reply.handle, output))
        return jsontext.loads(output)

    def _confirm(self, action: Any, confirm: Any, cause: Failure | None) -> _Moves:
        """Returns what it said. Raises InDoubt if it could not tell."""
        try:
            answer = jsontext.loads(storable((yield confirm)))
        except Exception as error:
            answer = classify_exception(error, time.time())
        yield self._ask(Confirmed(action, answer, cause))
        return answer

    def _ask(self, request: Request) -> Future[Any]:
        return (self._link or self.worker_link[0])(request)


def _is_in_async_code() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _carry_out(moves: _Moves) -> Any:
    return _follow_async(moves) if _is_in_async_code() else _follow(moves)


def _follow(moves: _Moves) -> Any:
    resume: Callable[[Any], Any] = moves.send
    result = None
    while True:
        try:
            move = resume(result)
        except StopIteration as end:
            return end.value
        try:
            result = _answer(move.result()) if isinstance(move, Future) else move()
            resume, result = moves.send, asyncio.run(result) if inspect.iscoroutine(result) else result
        except Exception as error:
            resume, result = moves.throw, error


async def _follow_async(moves: _Moves) -> Any:
    resume: Callable[[Any], Any] = moves.send
    result = None
    while True:
        try:
            move = resume(result)
        except StopIteration as end:
            return end.value
        try:
            if isinstance(move, Future):
                result = _answer(await asyncio.wrap_future(move))
            else:
                result = move() if inspect.iscoroutinefunction(move) else await asyncio.to_thread(move)
            resume, result = moves.send, await result if inspect.isawaitable(result) else result
        except Exception as error:
            resume, result = moves.throw, error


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
