"""An item in a run: who it is, what it has spent, and what is written about it."""

import asyncio
import time
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from .. import jsontext
from ..checkpoint.calls import Asker
from ..checkpoint.journal import Event, Spent
from ..checkpoint.keys import step_idempotency_key
from ..checkpoint.queue import QueuedItem
from ..checkpoint.submissions import Mailed
from ..errors import Failure
from ..job.row import Row
from ..models.prices import Usage
from ..tasks.call import Call, StepStore
from .records import Records
from .replay import Lookup, Question
from .routes import Chain, Route
from .row_actions import RowActions

if TYPE_CHECKING:
    from .floor import Floor

# An item in flight at this many deaths runs in a child process, whose death is then its own.
DEATHS_BEFORE_ISOLATION = 2


@dataclass(slots=True)
class Good:
    output: str
    fallback: str | None = None
    # It rests on a value, a cached output or a guess made in an outage, so later batches do not reuse it.
    stands_in: bool = False
    # The task that gave it, if that may not be today's.
    version: str | None = None


@dataclass(slots=True)
class Lost:
    failure: Failure
    # fail, fallback, skip, or outage for an endpoint that was not waited for
    then: str


class Item:
    # Its place among the items that the failure rate judges, or 0.
    number = 0
    # The run stopped over it, or over an outage that it may have been the cause of.
    suspected = False
    # Its failure says nothing about the health of this run.
    excused = False
    # It has failed while its endpoint answered nobody, so the next run tries it again.
    is_unproven = False
    # How many things it is doing at once, and the waits among them.
    strands = 1
    waits: Collection[asyncio.Future[Any]] = ()
    # Whether `records` and `actions` have been read.
    has_records = has_actions = False
    # It has started over, and so replays nothing.
    wants_fresh_answers = False
    # Its reply from a batch API, until that is judged.
    mailed: Mailed | None = None
    # In this run.
    cost = last_cost = 0.0
    _unrecorded: Usage | None = None
    unrecorded_seconds = 0.0

    def __init__(self, queued: QueuedItem, floor: "Floor") -> None:
        self.queued, self.floor = queued, floor
        self.key, self.input, self.attempts = queued.key, queued.input, queued.attempts
        # One that has failed before is no evidence of an outage.
        self.is_witness = queued.work_status != "failed" and not queued.deferrals
        self.was_in_doubt = queued.row in floor.rows_in_doubt

    @property
    def is_waiting(self) -> bool:
        """An item that only waits cannot be what kills the process."""
        return bool(self.waits) and sum(not wait.done() for wait in self.waits) >= self.strands

    @cached_property
    def idempotency_key(self) -> str:
        rules = self.floor.action_rules
        return (
            self.actions.idempotency_key if rules.store.knows_rows else rules.new_idempotency_key(self.queued)
        )

    @cached_property
    def actions(self) -> RowActions:
        self.has_actions = True
        return RowActions(self.floor.action_rules, self.queued)

    @cached_property
    def records(self) -> Records:
        self.has_records = True
        return Records(self.floor.journal, self.queued)

    def marks(self, call: Call) -> list[str]:
        """The fallbacks that the call's steps owe something to."""
        acted = {action.name: action.rests_on for action in self.actions.standing() if action.kind == "step"}
        owed = []
        for name in call.taken:
            step = self.records.get(name)
            owed += [step and step.fallback, acted.get(name)]
        return list(dict.fromkeys(mark for marks in owed if marks for mark in marks.split(", ")))

    @cached_property
    def broken_streams(self) -> set[object]:
        return set()

    def row(self) -> Row:
        return Row(jsontext.loads(self.input))

    def charge(self, usage: Usage) -> None:
        self.last_cost = usage.cost or 0.0
        self.cost += self.last_cost
        if self._unrecorded:
            self._unrecorded.add(usage)
        else:
            self._unrecorded = usage

    def spent(self) -> Spent:
        """Each token and each second is handed out once."""
        seconds, self.unrecorded_seconds = self.unrecorded_seconds or None, 0.0
        if not (usage := self._unrecorded):
            return self.attempts, 0, 0, 0, None, seconds
        self._unrecorded = None
        return self.attempts, usage.input, usage.output, usage.cached, usage.cost, seconds

    def record_progress(self) -> None:
        self.floor.journal.progress(self.queued.work_id, self.spent())

    def note(self, kind: str, step: str, action: str, failure: Failure | None = None, **details: Any) -> None:
        if failure:
            details |= {
                "error_type": failure.type,
                "message": failure.message,
                "traceback": failure.traceback,
            }
        self.floor.journal.event(
            Event(kind, step, action, time.time(), self.queued.work_id, self.key, **details)
        )


class Piece:
    """What one chain is asked for: a whole item, or one of its steps."""

    name = "task"
    arguments: Any = None
    steps: dict[str, Any] | None = None
    # The call that it is a step of.
    within: Call | None = None
    # Its fallbacks have been tried in this outage.
    tried_fallbacks = False
    # The attempts of its main route.
    attempts = 0
    # The idempotency key of the action that it has begun, or is asked to confirm.
    action_key: str | None = None
    # What the scheduler has found in the call store for its main route.
    lookup: Lookup | None = None

    def __init__(self, item: Item, chain: Chain) -> None:
        self.item, self.chain = item, chain
        self.key, self.input = item.key, item.input
        self.isolated = item.queued.deaths >= DEATHS_BEFORE_ISOLATION

    @property
    def idempotency_key(self) -> str:
        return self.action_key or step_idempotency_key(self.item.idempotency_key, self.name)

    @property
    def store(self) -> StepStore:
        return self.item.floor.plan.store

    @property
    def asker(self) -> Asker:
        queued = self.item.queued
        return Asker(queued.key, self.name, queued.row, queued.work_id)

    def question(self, route: Route) -> Question:
        assert route.prompt
        return Question(route.prompt, self.steps, self.arguments)

    def look_up(self, route: Route) -> Lookup:
        done = self.item.records if self.within else ()
        return self.item.floor.replays.look_up(self.question(route), self.asker, self.input, done)

    @property
    def broken_streams(self) -> set[object]:
        return self.item.broken_streams

    @property
    def is_patient(self) -> bool:
        """Whether it waits out an outage, as nothing else is left to try."""
        if self.chain.fallbacks and not self.tried_fallbacks:
            return False
        return self.chain.main.is_vital and (not self.within or piece_of(self.within).is_patient)


def piece_of(call: Call) -> Piece:
    assert isinstance(call.subject, Piece)
    return call.subject


def calls_around(call: Call | None) -> list[Call]:
    """This call, and those that it is a step of."""
    return [call, *calls_around(piece_of(call).within)] if call else []
