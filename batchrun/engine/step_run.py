"""One step of one row, while it runs."""

import dataclasses
from collections.abc import Awaitable, Coroutine
from typing import Any

from ..checkpoint.calls import Asker
from ..checkpoint.keys import step_idempotency_key
from ..checkpoint.steps import MODEL_KINDS
from ..errors import Failure
from ..events import EventKind
from ..job.row import Row
from ..job.step_outputs import element_of, fresh_row
from ..limits.pacer import Permit
from ..models.prices import Usage
from ..tasks.call import Call
from ..tasks.prompt.replies import Lookup, Question
from ..tasks.steps import Route, Step
from .item import Item
from .row_workspace import RowWorkspace

# A row that was in flight when this many runs died runs in a child process, whose death is then its own.
DEATHS_BEFORE_ISOLATION = 2


class StepRun:
    """One step, for one row. A task sees this as `call.step`."""

    name = "task"
    # What events call the way that it is on: its main one, or a fallback.
    label = "task"
    arguments: Any = None
    outputs: dict[str, Any] | None = None
    # The workflow's call that it is part of; None for the job's own task.
    within: Call | None = None
    # The attempts at its main way.
    attempts = 0
    last_call_seconds = 0.0
    has_tried_fallbacks_in_outage = False
    # The idempotency key of the action that it has begun, or is asked to confirm.
    action_key: str | None = None
    # Of what a person has to approve, or has approved, for it.
    approval_digest: str | None = None
    # What the scheduler hands to a row that it starts: a permit for the first call, or a stored reply.
    permit: Permit | None = None
    lookup: Lookup | None = None

    def __init__(self, item: Item, step: Step) -> None:
        self.item, self.step = item, step
        self.key, self.input = item.key, item.queued.input
        self.isolated = item.queued.deaths >= DEATHS_BEFORE_ISOLATION

    def row(self) -> Row:
        return fresh_row(self.input, self.outputs)

    def note(self, kind: EventKind, label: str, action: str, failure: Failure, **details: Any) -> None:
        """Record an event. Under `for_each`, its message begins with the element."""
        runs = [self, *map(step_of, calls_around(self.within))]
        if element := next(filter(None, (element_of(run.outputs) for run in runs)), None):
            named = self.item.run.plan.redactor.text(str(element))
            failure = dataclasses.replace(failure, message=f"{named}: {failure.message}")
        self.item.note(kind, label, action, failure, **details)

    @property
    def idempotency_key(self) -> str:
        return self.action_key or step_idempotency_key(self.item.idempotency_key, self.name)

    @property
    def broken_streams(self) -> set[object]:
        return self.item.broken_streams

    async def serve(self, call: Call, request: Any) -> Any:
        return await self.item.run.serve(call, request)

    def charge(self, call: Call, dollars: float) -> None:
        call.charged += dollars
        self.item.charge(Usage(cost=dollars))
        self.item.record_progress()
        self.item.run.meter.charge(dollars, call.charged)

    def cost_is_unknown(self, why: str) -> None:
        self.item.run.meter.cost_is_unknown(f"{why} for row {self.key}")

    @property
    def workspace(self) -> RowWorkspace | None:
        return self.item.workspace

    @property
    def can_undo_files(self) -> bool:
        """A tool's are not undone: other tools may be at work, and the model is told of its failure."""
        return self.step.kind in ("task", "step")

    def timed[T](self, call: Call, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        if (workspace := self.item.workspace) and self.step.kind not in MODEL_KINDS:
            work = workspace.around(call, work, can_undo=self.can_undo_files)
        return self.item.run.deadlines.within(call, work, self.item, self.within)

    async def check(self, output: str) -> None:
        """Apply the step's `check`, if any, to an output that no call has given. Raises Failure."""
        if self.step.check:
            call = Call(self, 1, None, self.step.main.settings.timeout, self.item.control.now())
            await self.timed(call, self.step.check.apply(call, output))

    def give_back_permit(self) -> None:
        """For when no call follows at once."""
        if self.permit and isinstance(self.step.main, Route):
            self.step.main.endpoint.cancel(self.permit)
            self.permit = None

    @property
    def waits_out_outage(self) -> bool:
        """It does once nothing else is left to try, for it and for the steps around it."""
        if self.step.fallbacks and not self.has_tried_fallbacks_in_outage:
            return False
        return self.step.main.place.is_required and (not self.within or step_of(self.within).waits_out_outage)

    @property
    def asker(self) -> Asker:
        queued = self.item.queued
        return Asker(queued.key, self.name, queued.row, queued.work_id)

    def question(self, route: Route) -> Question:
        assert route.prompt
        return Question(route.prompt, self.outputs, self.arguments, self.step.sample)

    def look_up(self, route: Route) -> Lookup:
        done = self.item.records if self.within else ()
        return self.item.run.replies.look_up(self.question(route), self.asker, self.input, done)

    def look_up_main(self) -> Lookup:
        """The stored reply for its main way, if that is a prompt. It is kept for the first attempt."""
        main = self.step.main
        if not (self.lookup or self.item.run.replies.is_empty) and isinstance(main, Route) and main.prompt:
            self.lookup = self.look_up(main)
        return self.lookup or Lookup()


def step_of(call: Call) -> StepRun:
    assert isinstance(call.step, StepRun)
    return call.step


def calls_around(call: Call | None) -> list[Call]:
    """This call, and those that it is a step of."""
    return [call, *calls_around(step_of(call).within)] if call else []
