"""A call that has failed, and the events that tell of it."""

from typing import Any, NamedTuple

from ..errors import Failure
from ..events import DecisionName, EventKind
from ..job.values import show_duration
from ..limits.endpoints import STUCK_GRACE
from ..policy.decide import (
    AskPerson,
    Decision,
    Fail,
    FallBack,
    Health,
    Pause,
    Reroute,
    Retry,
    Skip,
    WaitForEndpoint,
)
from ..policy.rules import Rule
from ..policy.stop import Stop
from ..tasks.call import Call
from .step_run import step_of

_TOLD: dict[type, tuple[EventKind, str, DecisionName]] = {
    WaitForEndpoint: (EventKind.OUTAGE, "wait for the endpoint; no attempt used", "wait"),
    Reroute: (EventKind.REROUTE, "go to another endpoint; no attempt used", "reroute"),
    FallBack: (EventKind.FAILURE, "give up", "fall back"),
    Fail: (EventKind.FAILURE, "give up", "fail"),
    AskPerson: (EventKind.FAILURE, "give up", "ask"),
    Skip: (EventKind.SKIP, "skip the row", "skip"),
    Stop: (EventKind.FAILURE, "stop the run", "stop"),
}


class FailedCall(NamedTuple):
    call: Call
    # What events call its route or workflow.
    label: str
    failure: Failure
    rule: Rule
    ended: float

    def note(self, action: str, kind: EventKind = EventKind.FAILURE, **details: Any) -> None:
        step_run, seconds = step_of(self.call), round(self.ended - self.call.started, 4)
        details.update(attempt=self.call.attempt, rule=self.rule.name, seconds=seconds)
        step_run.note(kind, self.label, action, self.failure, **details)
        step_run.item.record_progress()

    def note_decision(self, decision: Decision, *, still_runs: bool) -> None:
        kind, action, name = describe(decision, self.rule)
        wait = round(decision.wait, 4) if isinstance(decision, Retry | Pause) else None
        self.note(f"{action}: the call still runs" if still_runs else action, kind, decision=name, wait=wait)

    async def still_runs(self, health: Health) -> bool:
        """Whether a call that timed out goes on, as a thread cannot be killed. It is given time to end."""
        thread = self.call.abandoned
        if not thread or not (self.rule.repeats or health is not Health.UP):
            return False
        item = step_of(self.call).item
        # In an outage every call hangs, and that must not fail the rows.
        grace = item.run.plan.job.settings.breaker.give_up if health is Health.DOWN else STUCK_GRACE
        if not thread.done():
            await item.sleep(grace, or_until=thread)
        return not thread.done()


def describe(decision: Decision, rule: Rule) -> tuple[EventKind, str, DecisionName]:
    """As an event has it: its kind, its words, and the name that programs go by."""
    if isinstance(decision, Pause):
        return EventKind.THROTTLE, f"pause for {show_duration(decision.wait)}; no attempt used", "pause"
    if not isinstance(decision, Retry):
        return _TOLD[type(decision)]
    kind = EventKind.RETRY if rule.uses_attempts else EventKind.THROTTLE
    return kind, f"try again in {show_duration(decision.wait)}", "retry"
