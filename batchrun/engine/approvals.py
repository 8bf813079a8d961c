"""Stop before a route's call until a person has approved it. checkpoint/approvals.py has their answers."""

from collections.abc import Awaitable, Callable

from ..errors import Failure
from ..events import EventKind
from ..policy.decide import Fail, FallBack, Skip
from ..tasks.approval import Approval
from ..tasks.steps import Route
from . import actions
from .caller import Caller
from .doubts import open_doubt
from .outcome import GaveUp, Outcome

# In characters. A spreadsheet's cell holds no more than 32,767.
_LONGEST_QUESTION = 30_000


async def attempt_if_allowed(caller: Caller, attempts: Callable[[Caller], Awaitable[Outcome]]) -> Outcome:
    if isinstance(caller.way, Route) and (refusal := await _refusal(caller, caller.way)):
        caller.step_run.give_back_permit()
        return refusal
    return await attempts(caller)


async def _refusal(caller: Caller, route: Route) -> GaveUp | None:
    step_run, item = caller.step_run, caller.item
    # A denial stands even once the job no longer asks.
    if denial := item.actions.denial_of(actions.wanted_by(step_run, route)):
        return await open_doubt(caller, None) or _denied(caller, denial.reason)
    if not route.approval:
        return None
    try:
        await _check(caller, route, route.approval)
    except Failure as failure:
        return _give_up(caller, failure)
    return None


async def _check(caller: Caller, route: Route, approval: Approval) -> None:
    """Raises Failure unless the route may be called."""
    step_run, item = caller.step_run, caller.item
    call, remark = caller.new_call(item.control.now()), ""
    try:
        if not approval.is_needed(call):
            return
    except Exception as error:
        remark = f" (asked because `approve` cannot be worked out: {error})"
    description = approval.describe(call)
    files = await item.workspace.digest() if item.workspace else None
    step_run.approval_digest = approval.digest(call, description, files)
    wanted = actions.wanted_by(step_run, route)
    # An approved action that was cut off has its approval back once it is known not to have happened.
    await actions.settle_all(item, None)
    if item.actions.use_approval(wanted):
        return
    if not route.settings.idempotent and await actions.find_earlier(item, wanted, step_run.within, None):
        # It has been done, so its record will be replayed.
        return
    if item.run.is_rehearsal:
        raise Failure("Skip", f"needs approval, so not run; it would {description}{remark}")
    item.actions.ask(wanted)
    raise Failure("NeedsApproval", f"it would {description}{remark}", step=route.place.label)


def _give_up(caller: Caller, failure: Failure) -> GaveUp:
    whole = failure.message
    outcome = caller.give_up(failure)
    if failure.type == "NeedsApproval":
        # An error's message is cut short, but a person has to see all that they are asked to approve.
        failure.message = caller.item.run.plan.redactor.text(whole[: 2 * _LONGEST_QUESTION])
        if len(failure.message) > _LONGEST_QUESTION:
            failure.message = failure.message[:_LONGEST_QUESTION] + "... (`batchrun show` has all values)"
    # Nobody has been asked, so no rule may send it to a fallback.
    return GaveUp(failure, Fail()) if isinstance(outcome.decision, FallBack) else outcome


def _denied(caller: Caller, reason: str | None) -> GaveUp:
    """A model is told, and steps go on without an element or an optional step. Any other row is skipped."""
    message = f"denied by a person: {reason}" if reason else "denied by a person"
    caller.item.note(EventKind.APPROVAL, caller.way.place.label, "not done, as it is denied")
    if caller.step_run.step.is_optional or caller.step_run.step.for_each:
        return GaveUp(Failure("Denied", message), Fail())
    return GaveUp(Failure("Skip", message), Skip())
