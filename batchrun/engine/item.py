"""A row while it runs: what it has spent, and what is on record for it."""

import time
from functools import cached_property
from typing import Any

from ..checkpoint.calls import StoredCall
from ..checkpoint.journal import Spent
from ..checkpoint.queue import QueuedItem
from ..checkpoint.steps import MODEL_KINDS, StepRecord
from ..checkpoint.submissions import BatchReply
from ..errors import Failure
from ..events import Event, EventKind
from ..limits.control import Waiter
from ..models.prices import Pricing, Usage
from ..tasks.call import Call
from .records import Records
from .row_actions import RowActions
from .row_workspace import RowWorkspace
from .run import Run


class Item(Waiter):
    # Class-level defaults keep the usual row cheap to make.
    # Its place among the rows that the failure rate judges, or 0.
    number = 0
    counts_in_failure_rate = True
    # If the run stops for an outage or a fatal error, the next one does this row last.
    may_have_caused_stop = False
    # It has failed while its endpoint answered nobody, so the next run tries it again.
    is_unproven = False
    # Whether `records` and `actions` have been read.
    has_records = has_actions = False
    # It has started over, and so replays nothing.
    wants_fresh_answers = False
    # The reply that the feed has brought for it, until that is used.
    batch_reply: BatchReply | None = None
    workspace: RowWorkspace | None = None
    # In this run.
    started_at = 0.0
    # The label of the step or fallback that it has last begun.
    latest_step = "task"
    cost = last_cost = 0.0
    model_calls = 0
    _unrecorded_usage: Usage | None = None
    unrecorded_seconds = 0.0

    def __init__(self, queued: QueuedItem, run: Run) -> None:
        self.queued, self.run, self.control = queued, run, run.control
        self.key, self.attempts = queued.key, queued.attempts
        self.was_in_doubt = queued.row in run.rows_in_doubt
        # The errors of a row that has failed before are no evidence of an outage.
        self.is_evidence = queued.work_status != "failed" and not queued.deferrals

    @cached_property
    def idempotency_key(self) -> str:
        rules = self.run.action_rules
        if rules.store.knows_rows:
            return self.actions.idempotency_key
        return rules.new_idempotency_key(self.queued)

    @cached_property
    def actions(self) -> RowActions:
        self.has_actions = True
        return RowActions(self.run.action_rules, self.queued)

    @cached_property
    def records(self) -> Records:
        self.has_records = True
        return Records(self.run.journal, self.queued)

    @cached_property
    def broken_streams(self) -> set[object]:
        return set()

    def fallbacks_behind(self, call: Call) -> list[str]:
        """The fallbacks that the call's steps owe something to."""
        acted = {action.name: action.rests_on for action in self.actions.standing() if action.kind == "step"}
        owed = []
        for name in call.inner_steps:
            record = self.records.get(name)
            owed += [record.fallback if record else None, acted.get(name)]
        return list(dict.fromkeys(name for names in owed if names for name in names.split(", ")))

    def charge(self, usage: Usage) -> None:
        self.last_cost = usage.cost or 0.0
        self.cost += self.last_cost
        if self._unrecorded_usage:
            self._unrecorded_usage.add(usage)
        else:
            self._unrecorded_usage = usage

    def count_replay(self, stored: StoredCall, pricing: Pricing) -> None:
        self.run.meter.replayed += 1
        usage, seconds = self.run.kept_calls.cost_of_replay(stored, pricing, self.queued.work_id)
        if usage:
            self.charge(usage)
        self.unrecorded_seconds += seconds

    def spent(self) -> Spent:
        """Each token and each second is handed out once."""
        seconds, self.unrecorded_seconds = self.unrecorded_seconds or None, 0.0
        if not (usage := self._unrecorded_usage):
            return self.attempts, 0, 0, 0, None, seconds
        self._unrecorded_usage = None
        return self.attempts, usage.input, usage.output, usage.cached, usage.cost, seconds

    def record_progress(self) -> None:
        self.run.journal.progress(self.queued.work_id, self.spent())

    async def record_step(self, record: StepRecord) -> None:
        """Returns once it is committed, so that nothing builds on a step that a kill could lose."""
        if self.workspace:
            self.workspace.record_step(has_changed_files=record.kind not in MODEL_KINDS)
        self.records.put(record)
        self.record_progress()
        await self.control.committed()

    def note(
        self, kind: EventKind, step: str, action: str, failure: Failure | None = None, **details: Any
    ) -> None:
        if failure:
            details.update(error_type=failure.type, message=failure.message, traceback=failure.traceback)
            details.update(answer=failure.answer)
        self.run.journal.event(
            Event(kind, step, action, time.time(), self.queued.work_id, self.key, **details)
        )
