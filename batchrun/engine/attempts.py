"""The attempt loop: call, and after each failure carry out what policy/decide.py decides.

It is the same for a row, a named step, a model turn and a tool. What one attempt consists of is in
route_attempts.py for a call to an endpoint, and in workflow_attempts.py for a sequence or an agent.
"""

import asyncio
import random

from ..errors import REJECTED_TYPES, Failure
from ..events import EventKind
from ..limits.control import RunStopped
from ..limits.endpoint import EndpointDown
from ..limits.endpoints import STUCK_GRACE
from ..policy.decide import AskPerson, Decision, Fail, Health, Retry, Tries, WaitForEndpoint, decide, give_up
from ..policy.rules import Rule
from ..policy.stop import Stop
from ..tasks.call import Call
from ..tasks.steps import Route, Workflow
from . import actions
from .decision_events import note_decision, note_failure
from .item import StepRun
from .outcome import GaveUp, Outcome, StepGaveUp, Success


class Attempts:
    """One row's attempts at one route or workflow."""

    # Made at the first failure that counts.
    _tries: Tries | None = None
    # The model's last answer and why it was turned down, for the next call to tell it.
    _rejected: tuple[str, str] | None = None

    def __init__(self, step_run: StepRun, way: Route | Workflow, error: Failure | None = None) -> None:
        """`error` is why a fallback is needed."""
        self._step_run, self._item, self._way = step_run, step_run.item, way
        self._error = error or (step_run.within.error if step_run.within else None)
        # The attempts at the job's own task are the row's, and so go on from earlier runs.
        self._is_whole_row = way.place.fallback is None and not step_run.within
        self._made = step_run.item.attempts if self._is_whole_row else 0

    async def run(self) -> Outcome:
        """Raises RunStopped if the run stops first."""
        result = await self._attempt()
        return await self._call_again(result) if isinstance(result, Retry) else result

    async def _call_again(self, retry: Retry) -> Outcome:
        # Most rows succeed at once, so tenacity takes over only from the first failure.
        import tenacity

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_result(lambda result: isinstance(result, Retry)),
            wait=lambda state: state.outcome.result().wait,  # type: ignore[union-attr]
            sleep=self._item.sleep,
        )
        result: Outcome | Retry = retry
        async for attempt in retrying:
            # Its first attempt is the one that has failed already.
            if attempt.retry_state.attempt_number > 1:
                result = await self._attempt()
            attempt.retry_state.set_result(result)
        assert not isinstance(result, Retry)
        return result

    async def _attempt(self) -> Outcome | Retry:
        try:
            call = self._begin_at_once() or await self._begin()
        except EndpointDown as down:
            return self._pass_over(down.cause)
        except Failure as failure:
            return self._give_up(failure)
        if not isinstance(call, Call):
            return call
        try:
            output = await self._step_run.timed(call, self._produce(call))
        except Failure as failure:
            return await self._recover(call, failure)
        except StepGaveUp as inner:
            if not isinstance(inner.outcome.decision, WaitForEndpoint):
                self._count_attempt()
            return inner.outcome
        except (RunStopped, asyncio.CancelledError):
            self._abandon(call)
            raise
        self._count_attempt()
        success = self._succeed(call, output)
        if call.inner_steps or self._item.has_actions:
            return await self.last_doubt(None) or self._with_fallbacks_named(call, success)
        return success

    async def _recover(self, call: Call, failure: Failure) -> Outcome | Retry:
        """Find out what a decision needs, have it made, and carry it out."""
        item, label, rule = self._item, self._way.place.label, self.match(failure)
        self._end_failed_call(call, failure, rule)
        failed_at = item.control.now()
        seconds = failed_at - call.started
        if failure.type in REJECTED_TYPES:
            self._note_rejection(call, failure)
        try:
            if item.has_actions and (
                outcome := await self._account_for_actions(call, failure, rule, seconds)
            ):
                self._count_attempt()
                return outcome
            health = await self._health(rule)
            still_runs = await self._still_runs(call, rule, health)
        except RunStopped:
            note_failure(item, label, "left for the next run", call, failure, rule, seconds)
            raise
        decision = self._decide(call, failure, rule, health, still_runs)
        if rule.uses_attempts and not isinstance(decision, WaitForEndpoint | Stop):
            self._count_attempt()
        note_decision(item, label, decision, failure, rule, call, seconds, still_runs=still_runs)
        match decision:
            case Retry(wait):
                # The time that it has taken to decide is part of the wait.
                return Retry(max(failed_at + wait - item.control.now(), 0))
            case WaitForEndpoint():
                await self._await_endpoint()
                return Retry(0)
            case _:
                return self._end(failure, decision)

    def _decide(self, call: Call, failure: Failure, rule: Rule, health: Health, still_runs: bool) -> Decision:
        is_fallback = self._way.place.is_fallback
        if still_runs:
            return give_up(failure, rule, is_fallback=is_fallback)
        tries = self._tries or Tries(call.started, self._attempts_before_this_run())
        if health is not Health.DOWN:
            tries = self._tries = tries.after(rule)
        now, chance = self._item.control.now(), random.random()
        return decide(failure, rule, tries, health, now=now, chance=chance, is_fallback=is_fallback)

    def _end(self, failure: Failure, decision: Decision) -> GaveUp:
        """Carry out a decision that allows no further call."""
        match decision:
            case Stop():
                self._item.control.halt(decision)
                self._item.may_have_caused_stop = True
                raise RunStopped
            case AskPerson(stop=Stop() as stop):
                self._item.control.halt(stop)
            case Fail(disables_fallback=True):
                self._way.disabled_by = failure
        assert not isinstance(decision, Retry)
        return GaveUp(failure, decision)

    def _give_up(self, failure: Failure) -> GaveUp:
        """For a failure that no call can mend."""
        rule, place = self.match(failure), self._way.place
        decision = give_up(failure, rule, is_fallback=place.is_fallback)
        note_decision(self._item, place.label, decision, failure, rule)
        return self._end(failure, decision)

    def _pass_over(self, cause: Failure) -> GaveUp:
        failure = Failure(cause.type, f"the endpoint is down: {cause.message}", cause.status)
        if not self._way.place.is_required:
            self._item.note(EventKind.FAILURE, self._way.place.label, "pass over", failure)
        return GaveUp(failure, WaitForEndpoint())

    def match(self, failure: Failure) -> Rule:
        """The rule that it falls under. Its text is cleared of keys on the way."""
        is_model = isinstance(self._way, Route) and self._way.endpoint.is_model
        rule = self._way.place.rules.match(failure, self._item.row(), is_model=is_model)
        self._item.run.plan.redactor.clean(failure)
        return rule

    def _new_call(self, now: float) -> Call:
        return Call(self._step_run, self._made + 1, self._error, self._way.settings.timeout, now)

    def _count_attempt(self) -> None:
        self._made += 1
        if self._way.place.fallback is None:
            self._step_run.attempts += 1
        # A step's first attempt is part of the row's. Its retries add to the row's.
        if self._is_whole_row or (self._made > 1 and not self._way.place.is_fallback):
            self._item.attempts += 1

    def _count_as_tried(self) -> None:
        """A row that has ended with no call has still had its attempt."""
        if not self._step_run.within:
            self._item.attempts = max(self._item.attempts, 1)

    def _note_rejection(self, call: Call, failure: Failure) -> None:
        if call.answer is not None:
            self._rejected = call.answer, failure.message
        # A function's output is most likely its last step's, which would be replayed for ever.
        if call.inner_steps and (record := self._item.records.get(next(reversed(call.inner_steps)))):
            self._item.records.forget(record)

    async def _still_runs(self, call: Call, rule: Rule, health: Health) -> bool:
        """A thread cannot be killed, and the same row must never run twice at once."""
        if not call.abandoned or not (rule.repeats or health is not Health.UP):
            return False
        # In an outage every call hangs, and that must not fail the rows.
        grace = self._item.run.plan.job.settings.breaker.give_up if health is Health.DOWN else STUCK_GRACE
        if not call.abandoned.done():
            await self._item.sleep(grace, or_until=call.abandoned)
        return not call.abandoned.done()

    def _with_fallbacks_named(self, call: Call, success: Success) -> Success:
        """A result says so if any of its steps fell back."""
        records = filter(None, map(self._item.records.get, call.inner_steps))
        names = filter(None, [success.fallback, *self._item.fallbacks_behind(call)])
        return Success(success.output, ", ".join(names) or None, any(each.provisional for each in records))

    async def _account_for_actions(
        self, call: Call, failure: Failure, rule: Rule, seconds: float
    ) -> Outcome | None:
        """Returns None only if nothing that the failed call may have done stands in the way of another."""
        item = self._item
        if item.actions.repeat:
            return self._give_up(item.actions.repeat)
        if not actions.cut_off(item):
            return None
        note_failure(
            item, self._way.place.label, "find out whether it happened", call, failure, rule, seconds
        )
        try:
            return await self._finished_action(failure)
        except Failure as doubt:
            return self._give_up(doubt)

    async def last_doubt(self, cause: Failure | None) -> GaveUp | None:
        """A doubt about an action outranks any other ending, and no fallback may hide it."""
        if self._item.has_actions or self._item.was_in_doubt:
            try:
                await actions.settle_all(self._item, cause, leaving=self._step_run.name)
            except Failure as doubt:
                return self._give_up(doubt)
        return None

    # The rest is what differs between a route and a workflow.

    def _begin_at_once(self) -> Call | None:
        """A short cut for the usual case, where `_begin` would have nothing to look at or wait for."""
        return None

    async def _begin(self) -> Call | Outcome:
        """The next call, or the outcome where none is needed. Raises Failure and EndpointDown."""
        raise NotImplementedError

    async def _produce(self, call: Call) -> str:
        """Make the call. Returns its accepted output as JSON, or raises Failure."""
        raise NotImplementedError

    def _succeed(self, call: Call, output: str) -> Success:
        return Success(output, self._way.place.fallback)

    def _end_failed_call(self, call: Call, failure: Failure, rule: Rule) -> None:
        pass

    def _abandon(self, call: Call) -> None:
        """The run is stopping, or the workflow around this call has run out of time."""
        if call.abandoned and self._step_run.within:
            self._step_run.within.abandoned = call.abandoned

    async def _finished_action(self, cause: Failure | None) -> Success | None:
        """Settle the row's actions. Returns a result where one of them has done this step. Raises Failure."""
        await actions.settle_all(self._item, cause)
        return None

    async def _health(self, rule: Rule) -> Health:
        """What the endpoint says about the call that has just failed."""
        return Health.UP

    async def _await_endpoint(self) -> None:
        pass

    def _attempts_before_this_run(self) -> int:
        return 0
