"""One row at one route or workflow: it makes the calls that the attempt loop asks for, and counts them.

What a call consists of is in route_caller.py and workflow_caller.py. This is what the two have in common.
"""

import random
import time

from ..errors import REJECTED_TYPES, Failure
from ..events import EventKind
from ..job.values import show_duration
from ..jsontext import Stored
from ..limits.control import RunStopped
from ..limits.endpoint import EndpointDown
from ..limits.pause import LimitCheck
from ..policy.decide import (
    AskPerson,
    Decision,
    Fail,
    Health,
    Pause,
    Reroute,
    Retry,
    Tries,
    WaitForEndpoint,
    give_up,
)
from ..policy.reset_times import seconds_to_reset
from ..policy.rules import Rule
from ..policy.stop import Stop, StopReason
from ..tasks.call import Call
from ..tasks.steps import Route, Workflow
from . import actions
from .failed_call import FailedCall, describe
from .outcome import EndpointIsDown, GaveUp, Outcome, Success
from .step_run import StepRun

# `try` shows no progress, and a person waits for it.
LONGEST_REHEARSED_PAUSE = 10.0


class Caller:
    # Made at the first failure that counts.
    _tries: Tries | None = None
    # Made at the first usage limit.
    _limit_check: LimitCheck | None = None

    def __init__(self, step_run: StepRun, way: Route | Workflow, error: Failure | None = None) -> None:
        """`error` is why a fallback is needed."""
        self.step_run, self.item, self.way = step_run, step_run.item, way
        step_run.label = self.item.latest_step = way.place.label
        self._error = error or (step_run.within.error if step_run.within else None)
        # The attempts at the job's own task are the row's, and so go on from earlier runs.
        self._is_whole_row = way.place.fallback_name is None and not step_run.within
        self._attempts = step_run.item.attempts if self._is_whole_row else 0

    # Making a call

    def begin_at_once(self) -> Call | None:
        """A short cut for the usual case, where `begin` would have nothing to look at or wait for."""
        return None

    async def begin(self) -> Call | Outcome:
        """The next call, once it may go, or the outcome where none is to be made."""
        if self.way.disabled_by:
            return GaveUp(self.way.disabled_by, Fail())
        try:
            if not (outcome := await self._result_without_call()):
                return await self._next_call()
        except EndpointDown as down:
            return self._pass_over(down.cause)
        except Failure as failure:
            self._end_without_call()
            return self.give_up(failure)
        self._end_without_call()
        return outcome

    async def _result_without_call(self) -> Success | None:
        """Raises Failure where no call may be made."""
        raise NotImplementedError

    async def _next_call(self) -> Call:
        """Raises EndpointDown and RunStopped."""
        raise NotImplementedError

    def new_call(self, now: float) -> Call:
        return Call(self.step_run, self._attempts + 1, self._error, self.way.settings.timeout, now)

    def _end_without_call(self) -> None:
        self.step_run.give_back_permit()
        if not self.step_run.within:
            self.item.attempts = max(self.item.attempts, 1)

    def _pass_over(self, cause: Failure) -> GaveUp:
        failure = Failure(cause.type, f"the endpoint is down: {cause.message}", cause.status)
        if not self.way.place.is_required:
            self.step_run.note(EventKind.FAILURE, self.way.place.label, "pass over", failure)
        self._undo_files()
        return GaveUp(failure, EndpointIsDown())

    async def make(self, call: Call) -> Stored:
        """Returns the accepted output. Raises Failure."""
        raise NotImplementedError

    # How a call ends

    def succeeded(self, call: Call, output: Stored) -> Success:
        self.count_attempt()
        return Success(output, self.way.place.fallback_name)

    def failed(self, call: Call, failure: Failure) -> FailedCall:
        # The frames that it came through refer to it, and the cycle would keep all that the call had in hand.
        failure.__traceback__ = None
        rule, records = self.rule_for(failure), self.item.records if call.inner_steps else None
        # A function's output is most likely its last step's, which would be replayed for ever.
        if (
            records is not None
            and failure.type in REJECTED_TYPES
            and (last := records.get(next(reversed(call.inner_steps))))
        ):
            records.forget(last)
        self._prepare_retry(failure, rule)
        return FailedCall(call, self.way.place.label, failure, rule, self.item.control.now())

    def _hold_for_limit(self, failed: FailedCall, *, was_probe: bool) -> None:
        endpoint = self.way.endpoint if isinstance(self.way, Route) else None
        check = self._limit_check = self._limit_check or LimitCheck(
            self.item.run.pause, endpoint, failed.label
        )
        seconds = failed.rule.pause_for(failed.failure)
        check.note_failure(failed.failure, seconds, failed.call.started, failed.ended, was_probe=was_probe)

    def _prepare_retry(self, failure: Failure, rule: Rule) -> None:
        """What the next call is told, and which files it finds."""
        was_rejected = self._error is not None and self._error.type in REJECTED_TYPES
        # After a wait for a limit, the call is made again as it was, with the feedback that it had.
        if was_rejected and not rule.uses_attempts:
            return
        # A fallback goes by why it is needed, unless it has work in a workspace to mend.
        if self.item.workspace or not self.way.place.is_fallback:
            self._error = failure
        if failure.type not in REJECTED_TYPES:
            self._undo_files()

    def _undo_files(self) -> None:
        if self.item.workspace and self.step_run.can_undo_files:
            self.item.workspace.undo_step()

    def end_with_inner_step(self, outcome: GaveUp) -> GaveUp:
        # A row that waits for approval has not failed, and goes on with the same attempt.
        if not isinstance(outcome.decision, EndpointIsDown) and outcome.failure.type != "NeedsApproval":
            self.count_attempt()
        self._undo_files()
        return outcome

    def abandon(self, call: Call) -> None:
        """The run is stopping, or the workflow around this call has run out of time."""
        if call.abandoned and self.step_run.within:
            self.step_run.within.abandoned = call.abandoned

    def count_attempt(self) -> None:
        """For `ctx.attempt` and the row's `attempts`. A fallback's calls are not among the row's."""
        self._attempts += 1
        if self.way.place.fallback_name is None:
            self.step_run.attempts += 1
        # A step's first attempt is part of the row's. Its retries add to the row's.
        if self._is_whole_row or (self._attempts > 1 and not self.way.place.is_fallback):
            self.item.attempts += 1

    # The facts for a decision

    def rule_for(self, failure: Failure) -> Rule:
        """The failure's text is cleared of keys on the way."""
        is_model = isinstance(self.way, Route) and bool(self.way.settings.model)
        # In a workspace, a rejected result is tried again with the reason, just as a model's is.
        is_model = is_model or self.item.workspace is not None
        rule = self.way.place.rules.match(failure, self.step_run.row(), is_model=is_model)
        if rule.then == "pause":
            failure.resets_in = seconds_to_reset(failure, time.time())
        self.item.run.plan.redactor.clean(failure)
        return rule

    async def endpoint_health(self, failed: FailedCall) -> Health:
        """The row may be held here until other calls show whether there is an outage."""
        return self._limit_check.health if self._limit_check and failed.rule.then == "pause" else Health.UP

    def tries_with(self, failed: FailedCall, health: Health) -> Tries:
        """The failures that the decision goes by, now with this one."""
        tries = self._tries or Tries(failed.call.started, self._attempts_before_this_run())
        if health not in (Health.DOWN, Health.PARTLY_DOWN) and failed.rule.then != "pause":
            tries = self._tries = tries.after(failed.rule)
        return tries

    def chance(self) -> float:
        """For the jitter of a wait."""
        return random.random()

    def _attempts_before_this_run(self) -> int:
        return 0

    # Carrying a decision out

    def record(self, failed: FailedCall, decision: Decision, *, still_runs: bool) -> None:
        uses_attempt = failed.rule.uses_attempts or failed.rule.then == "pause"
        if uses_attempt and not isinstance(decision, WaitForEndpoint | Reroute | Pause | Stop):
            self.count_attempt()
        failed.note_decision(decision, still_runs=still_runs)

    async def wait_for_endpoint(self) -> None:
        pass

    async def wait_out_limit(self, failure: Failure, seconds: float) -> None:
        assert self._limit_check
        if self.item.run.is_rehearsal and seconds > LONGEST_REHEARSED_PAUSE:
            message = f"{failure}\nA run would pause here for {show_duration(seconds)}."
            self.item.control.halt(Stop(StopReason.FATAL, message))
        began = self.item.control.now()
        await self._limit_check.wait(self.item)
        self._leave_out_of_deadline(began)

    def _leave_out_of_deadline(self, since: float) -> None:
        """Time spent in an outage or a pause does not count towards `retry.deadline`."""
        if self._tries:
            self._tries = self._tries._replace(started=self._tries.started + self.item.control.now() - since)

    def end(self, failure: Failure, decision: Decision) -> GaveUp:
        """For a decision that allows no further call. Raises RunStopped for `Stop`."""
        match decision:
            case Stop():
                self.item.control.halt(decision)
                self.item.may_have_caused_stop = True
                raise RunStopped
            case AskPerson(stop=Stop() as stop):
                self.item.control.halt(stop)
            case Fail(disables_fallback=True):
                self.way.disabled_by = failure
        assert not isinstance(decision, Retry | WaitForEndpoint | Reroute | Pause)
        self._undo_files()
        return GaveUp(failure, decision)

    def give_up(self, failure: Failure) -> GaveUp:
        """For a failure that is known without a call, and that no call can mend."""
        rule, place = self.rule_for(failure), self.way.place
        decision = give_up(failure, rule, is_fallback=place.is_fallback)
        kind, action, name = describe(decision, rule)
        self.step_run.note(kind, place.label, action, failure, rule=rule.name, decision=name)
        return self.end(failure, decision)

    async def finished_action(self, cause: Failure | None) -> Success | None:
        """Settle the row's actions. Returns a result where one of them has done this step. Raises Failure."""
        await actions.settle_all(self.item, cause)
        return None
