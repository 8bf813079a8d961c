"""The events that tell of a failed call, and of what was decided after it."""

from ..errors import Failure
from ..events import DecisionName, EventKind
from ..job.values import show_duration
from ..policy.decide import AskPerson, Decision, Fail, FallBack, Retry, Skip, WaitForEndpoint
from ..policy.rules import Rule
from ..policy.stop import Stop
from ..tasks.call import Call
from .item import Item

_TOLD: dict[type, tuple[DecisionName, EventKind, str]] = {
    WaitForEndpoint: ("wait", EventKind.OUTAGE, "wait for the endpoint; no attempt used"),
    FallBack: ("fall back", EventKind.FAILURE, "give up"),
    Fail: ("fail", EventKind.FAILURE, "give up"),
    AskPerson: ("ask", EventKind.FAILURE, "give up"),
    Skip: ("skip", EventKind.SKIP, "skip the row"),
    Stop: ("stop", EventKind.FAILURE, "stop the run"),
}


def note_decision(
    item: Item,
    label: str,
    decision: Decision,
    failure: Failure,
    rule: Rule,
    call: Call | None = None,
    seconds: float | None = None,
    *,
    still_runs: bool = False,
) -> None:
    """`call` is None where the failure was known without one."""
    name: DecisionName
    wait = None
    if isinstance(decision, Retry):
        name, kind = "retry", EventKind.RETRY if rule.uses_attempts else EventKind.THROTTLE
        action, wait = f"try again in {show_duration(decision.wait)}", round(decision.wait, 4)
    else:
        name, kind, action = _TOLD[type(decision)]
    if still_runs:
        action += ": the call still runs"
    item.note(kind, label, action, failure, rule=rule.name, wait=wait, decision=name, **_about(call, seconds))
    if call:
        item.record_progress()


def note_failure(
    item: Item, label: str, action: str, call: Call, failure: Failure, rule: Rule, seconds: float
) -> None:
    """For a failed call that nothing is decided on yet."""
    item.note(EventKind.FAILURE, label, action, failure, rule=rule.name, **_about(call, seconds))
    item.record_progress()


def _about(call: Call | None, seconds: float | None) -> dict[str, float]:
    return {"attempt": call.attempt, "seconds": round(seconds or 0, 4)} if call else {}
