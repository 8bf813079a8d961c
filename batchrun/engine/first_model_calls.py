"""Asking a cascade's cheaper model for its guesses.

Its calls are paced, retried, priced and stored as any others, but they give a row no outcome.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

from .. import jsontext
from ..checkpoint.journal import Spent
from ..checkpoint.queue import QueuedItem
from ..errors import SETUP_TYPES, TRANSIENT_TYPES, Failure
from ..feeds.cascade.guess import Guess
from ..limits.control import RunStopped
from ..models.logprobs import confidence
from ..policy.decide import Decision
from ..policy.rules import Rule
from ..policy.stop import Stop
from ..tasks.call import Call, StoredReply
from ..tasks.prompt.first_model import FirstModel
from .attempts import attempt_until_settled
from .intake import RUNNING_PER_SLOT
from .item import Item
from .outcome import GaveUp
from .replay import PromptCaller, replay_or_attempt
from .run import Run
from .step_run import StepRun

# What is stored of a reply: its `answer` and `confidence`, or the type and message of its `error`.
Record = dict[str, Any]
# The errors that say something of the server or the account. Any other is about the row.
_NOT_ABOUT_THE_ROW = TRANSIENT_TYPES | SETUP_TYPES


async def ask_first_model(run: Run, rows: Sequence[QueuedItem]) -> list[Guess | None]:
    """None for a row that it gave no usable answer or no logprobs for. Raises RunStopped."""
    first, control = run.plan.first_model, run.control
    assert first
    asked: dict[int, asyncio.Task[Guess | None]] = {}
    running: set[asyncio.Task[Guess | None]] = set()
    one_has_ended = asyncio.Event()

    def ended(task: asyncio.Task[Guess | None]) -> None:
        running.remove(task)
        one_has_ended.set()

    # On a stop, the group waits for the calls in flight, which are then stored.
    async with asyncio.TaskGroup() as group:
        for queued in rows:
            while running and len(running) >= _most_at_once(first):
                one_has_ended.clear()
                await one_has_ended.wait()
            if control.stop or first.is_useless or not _most_at_once(first):
                break
            task = asked[queued.row] = group.create_task(_ask(run, first, queued))
            running.add(task)
            task.add_done_callback(ended)
    if (first.trial_rows_left <= 0 or not first.has_guessed) and (stop := first.stop_for_no_logprobs()):
        control.halt(stop)
    await control.committed()
    if control.stop:
        raise RunStopped
    return [asked[queued.row].result() if queued.row in asked else None for queued in rows]


def _most_at_once(first: FirstModel) -> int:
    return (
        RUNNING_PER_SLOT * first.endpoint.pacer.concurrency if first.has_logprobs else first.trial_rows_left
    )


async def _ask(run: Run, first: FirstModel, queued: QueuedItem) -> Guess | None:
    item = _Item(queued, run)
    caller = _GuessCaller(item, first)
    try:
        outcome = await (replay_or_attempt(caller) if caller.may_replay else attempt_until_settled(caller))
    except RunStopped:
        return None
    finally:
        item.record_progress()
        run.control.wake()
    if isinstance(outcome, GaveUp):
        # A server may refuse the parameter without naming it.
        if outcome.failure.type == "BadRequest" and not first.has_guessed:
            first.note_no_logprobs(f"it refuses the request. {outcome.failure}")
        elif outcome.failure.type != "BadRow":
            first.note_no_answer(outcome.failure)
    return caller.guess


class _Item(Item):
    def spent(self) -> Spent:
        """The row pays for its guess, but keeps all its attempts for the job's model."""
        return self.queued.attempts, *super().spent()[1:]


class _GuessCaller(PromptCaller):
    """A reply that is of no use counts as a success with no guess, so it is stored and never asked again."""

    guess: Guess | None = None

    def __init__(self, item: Item, first: FirstModel) -> None:
        step_run = StepRun(item, first.step)
        step_run.name, item.attempts = first.step.name, 0
        super().__init__(step_run, first.step.main)
        self._first = first

    async def make(self, call: Call) -> str:
        if call.stored_reply:
            record = jsontext.loads(call.stored_reply.turn or "")
        else:
            record = await self._call_model(call)
            self._first.note_usage(call.usage)
        if "error" in record:
            self._first.note_no_answer(Failure(*record["error"]))
        elif record["confidence"] is not None:
            self.guess = Guess(self.way.acceptance.accept(record["answer"]), record["confidence"])
            self._first.has_guessed = True
        return "null"

    async def _call_model(self, call: Call) -> Record:
        first, route = self._first, self.way
        try:
            answer = await route.task.run(call)
            output = route.acceptance.accept(answer)
        except Failure as failure:
            self.item.run.plan.redactor.clean(failure)
            if call.answer is None or failure.type in _NOT_ABOUT_THE_ROW:
                raise
            record: Record = {"error": [failure.type, failure.message]}
        else:
            chance = confidence(call.logprobs, answer, jsontext.loads(output), route.settings.output or {})
            record = {"answer": answer, "confidence": chance}
            if chance is not None:
                first.has_logprobs = True
            elif not first.has_logprobs:
                first.note_no_logprobs("its replies have none for the answer's values.")
                # It is not stored, so that the row is asked again once the server gives them.
                call.reply = None
                return record
        call.reply = StoredReply(None, jsontext.dumps(record))
        return record

    def rule_for(self, failure: Failure) -> Rule:
        rule, first = super().rule_for(failure), self._first
        is_refusal = failure.type not in TRANSIENT_TYPES and "logprob" in failure.message.lower()
        if is_refusal and failure.status and not first.has_logprobs:
            self.item.control.halt(first.stop(failure.message))
        if failure.type not in _NOT_ABOUT_THE_ROW:
            # The job's rules for a row are for its own model, which is still to see it.
            return self.way.place.rules.merge(failure.type, is_model=False)
        failure.message = f"{first.name}: {failure.message}"
        return rule

    def end(self, failure: Failure, decision: Decision) -> GaveUp:
        if isinstance(decision, Stop) and failure.type == "ModelNotFound":
            decision = decision._replace(message=f"{failure}\nCheck its name and its base_url.")
        return super().end(failure, decision)

    def _attempts_before_this_run(self) -> int:
        return 0

    def _is_only_way(self) -> bool:
        """A few rows that get no answer go to the job's model, and do not hold up the run."""
        return False
