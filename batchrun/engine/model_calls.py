"""The model calls of one attempt at a function or a command, made with `ctx.ask` or through the gateway.

Each is a step of that attempt, so it is paced, retried, priced and stored as a prompt is. A call that
fails either goes back to the agent as an error, or sets `ending`, which cuts the attempt off.
"""

import asyncio
import itertools
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any

from .. import jsontext
from ..checkpoint.steps import StepRecord
from ..errors import REJECTED_TYPES, Failure
from ..executors.context import Ask
from ..limits.endpoints import STUCK_GRACE
from ..models.exchange import Exchange, WholeReply, error_reply
from ..models.receipts import Receipt
from ..policy.decide import Fail, FallBack
from ..tasks.call import Call
from ..tasks.metered.access import ModelAccess
from ..tasks.metered.relay import read_unchanged
from ..tasks.metered.transcript import turn_record
from ..tasks.prompt.replies import Question, request_digest, request_of
from ..tasks.prompt.task import Dialogue
from .outcome import GaveUp, StepGaveUp
from .recorded_steps import RecordedSteps, RunStep
from .step_run import StepRun, step_of

# These are about one request, and the agent may know what to do. Any other error ends its attempt.
_FOR_THE_AGENT = REJECTED_TYPES | {"BadRequest", "Permanent", "Refused", "TooLong", "Truncated"}
_OVER = "this attempt is over"


class ModelCalls:
    def __init__(
        self, call: Call, access: ModelAccess, run_step: RunStep, cut_off: Callable[[], None]
    ) -> None:
        """`cut_off` ends the attempt, which then has to raise `ending`."""
        self._call, self._access, self._run_step, self._cut_off = call, access, run_step, cut_off
        self._item = step_of(call).item
        self._running: set[asyncio.Task[None]] = set()
        # Done once the attempt is closed.
        self._over: asyncio.Future[None] = self._item.control.loop.create_future()
        # How often `ctx.ask` has been given each prompt.
        self._asked = Counter[str]()
        # By name, the gateway's requests that are under way, and those whose reply has reached the agent.
        self._open: dict[str, tuple[Exchange, asyncio.Task[None]]] = {}
        self._delivered: set[str] = set()
        # The request that the agent sent last, unless it has used `ctx.ask` since.
        self._last_sent: Exchange | None = None
        # Why the attempt must end, whatever the agent would make of it.
        self.ending: Exception | None = None
        # How the latest call failed, where the agent was told.
        self.last_error: GaveUp | None = None
        # The request of each step whose reply it has used.
        self._used: dict[str, bytes | None] = {}
        self._calls_before = self._item.model_calls

    async def ask(self, asked: Ask) -> str | Failure:
        """The output as JSON."""
        answer: asyncio.Future[str | Failure] = self._item.control.loop.create_future()
        self._last_sent = None
        self._start(self._ask(asked, answer))
        either: list[asyncio.Future[Any]] = [answer, self._over]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        return answer.result() if answer.done() else Failure("Timeout", _OVER)

    async def _ask(self, asked: Ask, answer: asyncio.Future[str | Failure]) -> None:
        step, texts = self._access.ask_step(asked.output), {"prompt": asked.prompt, "system": asked.system}
        stem = f"{self._call.step.name}/ask:{jsontext.digest([texts, step.main.settings.output])}"
        self._asked[stem] += 1
        name = f"{stem}:{self._asked[stem]}"
        try:
            result = await RecordedSteps(self._call, self._run_step).run(
                step, name, Dialogue(""), outputs=texts
            )
        except StepGaveUp as error:
            answer.set_result(self._for_the_agent(error.outcome))
        else:
            assert step.prompt
            question = Question(step.prompt, texts)
            self._used[name] = request_of(self._item.run.replies.scope, question, self._item.queued.input)
            self.last_error = None
            answer.set_result(jsontext.dumps(result.value["output"]))

    def take(self, exchange: Exchange) -> None:
        """A request has come through the gateway."""
        self._last_sent = exchange
        request = request_digest(
            self._item.run.replies.scope, self._access.prompt, {exchange.protocol: exchange.identity}
        )
        # Equal requests are separate calls, unless the agent asks again because it has hung up on the first.
        names = (f"{self._call.step.name}/call:{request.hex()}:{number}" for number in itertools.count(1))
        name = next(name for name in names if self._is_free(name))
        earlier = self._open[name][1] if name in self._open else None
        task = self._start(self._relay(exchange, name, request, earlier))
        if task:
            self._open[name] = exchange, task
        else:
            self._over.add_done_callback(lambda _: exchange.send_error(error_reply(400, _OVER)))

    def _is_free(self, name: str) -> bool:
        return self._open[name][0].is_dropped if name in self._open else name not in self._delivered

    async def _relay(
        self, exchange: Exchange, name: str, request: bytes, earlier: asyncio.Task[None] | None
    ) -> None:
        """`earlier` relays the same request, which the agent hung up on. Its reply will be stored by then."""
        if earlier:
            await asyncio.wait([earlier])
        try:
            reply = await self._reply_to(exchange, name, request)
        except StepGaveUp as error:
            if exchange.is_broken:
                raise
            failure = exchange.failure = self._for_the_agent(error.outcome)
            status, body = exchange.error or error_reply(400, failure.message)
            # A server may quote the key that it was sent.
            body = self._item.run.plan.redactor.text(body.decode(errors="replace")).encode()
            exchange.send_error(WholeReply(status, body))
        else:
            if exchange.is_broken:
                # The reply is stored, so the next attempt replays its way to it.
                raise Failure(
                    "Transient", "a stream broke off after the agent had read part of it", uncertain=True
                )
            exchange.send_reply(reply)
            if not exchange.is_dropped:
                self._delivered.add(name)
        if self._open[name][0] is exchange:
            del self._open[name]

    async def _reply_to(self, exchange: Exchange, name: str, request: bytes) -> Any:
        """A stored one, or else the provider's. Returns once it is committed. Raises StepGaveUp."""
        item, run, step = self._item, self._item.run, self._access.relay_step
        step_run = StepRun(item, step)
        step_run.name, step_run.within, step_run.arguments = name, self._call, exchange
        model = self._access.relay.model_for(exchange)
        if stored := run.replies.reply_of_step(request, step_run.asker):
            reply = jsontext.loads(stored.turn or "")
            run.journal.reuse_call(stored.id, step_run.asker)
            item.count_replay(stored, model.pricing)
        elif isinstance(outcome := await self._run_step(step_run), GaveUp):
            raise StepGaveUp(outcome)
        else:
            reply = exchange.reply
        self._used[name], self.last_error = request, None
        read = read_unchanged(model, reply, {})
        if not stored and exchange.can_be_stored:
            receipt = Receipt()
            receipt.add(read.usage, step_run.last_call_seconds)
            run.journal.put_call(request, step_run.asker, None, jsontext.as_text(reply), receipt.as_json())
        if read.failure and not (read.failure.type == "Truncated" and exchange.asks_for_a_label):
            exchange.failure = read.failure
        turn = turn_record(model.wire, exchange.request, read)
        await item.record_step(StepRecord(name, "turn", step.name, "done", output=jsontext.as_text(turn)))
        return reply

    def _for_the_agent(self, outcome: GaveUp) -> Failure:
        """The error to tell the agent of. Raises StepGaveUp for one that ends the attempt instead."""
        if outcome.failure.type not in _FOR_THE_AGENT or not isinstance(outcome.decision, Fail | FallBack):
            raise StepGaveUp(outcome)
        self.last_error = outcome
        return outcome.failure

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None] | None:
        """Returns None if the attempt is ending, and makes no more calls."""
        self._item.run.meter.has_heard_from_agent = True
        if self.ending or self._over.done():
            work.close()
            return None
        if self._running:
            self._item.branches += 1
        self._running.add(task := asyncio.create_task(work))
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._running.remove(task)
        if self._running:
            self._item.branches -= 1
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self.ending = self.ending or error
        # Its other calls are paid for, so they are left to finish and be stored.
        if self.ending and not self._running and not self._over.done():
            self._cut_off()

    async def finish(self) -> None:
        """The agent has given a result. Raises Failure if that can only be an apology or half an answer."""
        # An agent may exit once it has a stream's text, a moment before the call ends and has its price.
        if self._running:
            with self._call.deadline_paused():
                await asyncio.wait(self._running, timeout=STUCK_GRACE)
        if self._last_sent and self._last_sent.failure:
            raise self._last_sent.failure

    async def close(self) -> None:
        """Only now does the agent hear that a call was ended, when it can no longer make a result of that."""
        self._over.set_result(None)
        for exchange, _ in self._open.values():
            exchange.send_error(error_reply(400, _OVER))
        for task in self._running:
            task.cancel()
        if self._running:
            await asyncio.wait(self._running)

    def discard_replies(self) -> None:
        """So that another attempt does not replay its way to the same end."""
        item = self._item
        for name, request in self._used.items():
            item.run.journal.drop_call(request, item.key, name)
            if record := item.records.get(name):
                item.records.forget(record)
            self._call.inner_steps.pop(name, None)

    @property
    def has_only_replayed(self) -> bool:
        return bool(self._used) and self._item.model_calls == self._calls_before
