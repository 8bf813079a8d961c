"""One attempt at a route: get a permit from its endpoint, call its task, judge the output, and pay."""

from typing import Any

from .. import jsontext
from ..checkpoint.actions import ActionState
from ..errors import Failure
from ..events import EventKind
from ..job.settings import FallbackSettings
from ..job.storable import storable
from ..limits.outage_check import OutageCheck
from ..limits.pacer import Permit
from ..policy.decide import Decision, Fail, Health
from ..policy.rules import Rule, suggests_outage
from ..tasks.call import Call, Draft
from ..tasks.steps import Route
from . import actions
from .attempts import Attempts
from .item import calls_around, step_of
from .outcome import GaveUp, Outcome, Success


class RouteAttempts(Attempts):
    _way: Route
    # Of the call under way. It is None for a reply that a batch API has given.
    _permit: Permit | None = None
    # Made at the first error that an outage could have caused.
    _outage_check: OutageCheck | None = None
    _may_be_outage = False

    def _begin_at_once(self) -> Call | None:
        step_run, item = self._step_run, self._item
        if not step_run.permit or item.was_in_doubt or not item.run.plan.always_calls:
            return None
        self._permit, step_run.permit = step_run.permit, None
        return self._new_call(self._permit.started)

    async def _begin(self) -> Call | Outcome:
        step_run, item = self._step_run, self._item
        try:
            outcome = await self._outcome_without_call()
        except Failure as failure:
            step_run.give_back_permit()
            self._count_as_tried()
            return self._give_up(failure)
        if outcome:
            step_run.give_back_permit()
            self._count_as_tried()
            return outcome
        if item.batch_reply:
            call = self._new_call(item.control.now())
            call.batch_reply = item.batch_reply
            return call
        self._permit, step_run.permit = step_run.permit or await self._wait_for_permit(), None
        call = self._new_call(self._permit.started)
        call.rejected = self._rejected
        return call

    async def _outcome_without_call(self) -> Outcome | None:
        """Raises Failure for a doubt that cannot be settled, and for a row that has cost too much."""
        route, item = self._way, self._item
        if route.disabled_by:
            return GaveUp(route.disabled_by, Fail())
        if not route.settings.idempotent:
            return await self._finished_action(None)
        if item.was_in_doubt:
            await actions.settle_all(item, None)
        if route.endpoint.is_model and not item.batch_reply:
            self._check_item_cost()
        return None

    def _check_item_cost(self) -> None:
        item, most = self._item, self._item.run.plan.job.settings.task.max_item_cost
        spent = item.cost
        # `retry` gives a failed row a new allowance.
        if item.queued.work_status == "pending":
            spent += item.queued.cost_usd or 0
        if most and (spent >= most or spent + item.last_cost > most * (1 + 1e-9)):
            raise Failure("Limit", f"${spent:.4g} spent; another call would pass max_item_cost (${most:g})")

    async def _wait_for_permit(self) -> Permit:
        route, item = self._way, self._item
        breaker, began = route.endpoint.pacer.breaker, item.control.now()
        was_open, openings = breaker.is_open, breaker.openings
        permit = await route.endpoint.permit(
            item,
            is_evidence=item.is_evidence and not self._outage_check,
            waits_out_outage=route.place.is_required and self._step_run.waits_out_outage,
        )
        # Time spent in an outage does not count towards `retry.deadline`.
        if self._tries and (was_open or breaker.openings != openings):
            self._tries = self._tries._replace(started=self._tries.started + item.control.now() - began)
        return permit

    async def _produce(self, call: Call) -> str:
        route = self._way
        if route.settings.idempotent:
            value = await route.task.run(call)
        else:
            value = await actions.act(self._step_run, route, call)
        if type(value) is not Draft:
            return await self._accept(call, value) if route.check else route.acceptance.accept(value)
        if value.answer is None:
            return storable(value.record)
        return storable(value.record | {"output": jsontext.loads(await self._accept(call, value.answer))})

    async def _accept(self, call: Call, value: Any) -> str:
        output = self._way.acceptance.accept(value)
        if self._way.check:
            await self._way.check.apply(call, output)
        return output

    def _succeed(self, call: Call, output: str) -> Success:
        self._end_call(call, None, may_be_outage=False)
        version = call.batch_reply.version if call.batch_reply else None
        return Success(output, self._way.place.fallback, False, version)

    def _end_failed_call(self, call: Call, failure: Failure, rule: Rule) -> None:
        item, permit = self._item, self._permit
        self._may_be_outage = bool(permit) and suggests_outage(failure, rule)
        self._end_call(call, failure, self._may_be_outage)
        if permit and self._may_be_outage:
            if not self._outage_check:
                queued = item.queued
                self._outage_check = OutageCheck(self._way.endpoint, item, queued.row, queued.deferrals)
            self._outage_check.note_failure(failure, permit)

    def _abandon(self, call: Call) -> None:
        self._end_call(call, Failure("Timeout", "no result in time", uncertain=True), may_be_outage=True)
        super()._abandon(call)

    def _end_call(self, call: Call, failure: Failure | None, may_be_outage: bool) -> None:
        """Give the permit back, and count what the call has cost."""
        item, endpoint, usage = self._item, self._way.endpoint, call.usage
        permit, self._permit, now = self._permit, None, item.control.now()
        if call.batch_reply:
            item.batch_reply = None
            item.run.feed.reply_used(item.queued, call.batch_reply)
        elif permit and call.reached:
            if usage or call.allowances:
                endpoint.observe(permit, usage.input + usage.output if usage else 0, call.allowances)
            endpoint.release(permit, now, failure, may_be_outage)
        elif permit:
            endpoint.cancel(permit)
        item.unrecorded_seconds += now - call.started
        if endpoint.is_model and call.reached:
            item.run.meter.count_call(usage, failure)
            if usage:
                item.charge(usage)
        if call.abandoned:
            endpoint.keep_slot_until(call.abandoned, item.control)

    async def _health(self, rule: Rule) -> Health:
        item, check, is_required = self._item, self._outage_check, self._way.place.is_required
        if not (check and self._may_be_outage):
            return Health.UP
        if is_required and await check.fell_into_outage(is_evidence=item.is_evidence):
            return Health.DOWN
        # A job's own rule is obeyed, and a row that has failed before loses nothing by failing again.
        can_wait = rule.is_default and item.queued.work_status != "failed"
        return check.health_by_silence(rule.retry, can_wait=can_wait and is_required and self._is_only_way())

    def _is_only_way(self) -> bool:
        """A fallback's constant does not count: the real answer is worth waiting for."""
        step_runs = [self._step_run, *map(step_of, calls_around(self._step_run.within))]
        fallbacks = (fallback for step_run in step_runs for fallback in step_run.step.fallbacks)
        return all(isinstance(each, FallbackSettings) and each.kind == "value" for each in fallbacks)

    async def _await_endpoint(self) -> None:
        assert self._outage_check
        if self._outage_check.row_may_be_the_cause:
            self._item.may_have_caused_stop = True
        await self._outage_check.wait_to_probe()

    def _end(self, failure: Failure, decision: Decision) -> GaveUp:
        if self._may_be_outage and self._outage_check and self._outage_check.is_unproven:
            self._item.is_unproven, self._item.counts_in_failure_rate = True, False
        return super()._end(failure, decision)

    def _attempts_before_this_run(self) -> int:
        """Attempts from before a crash count. `retry` gives a failed row new ones."""
        queued = self._item.queued
        return queued.attempts if self._is_whole_row and queued.work_status == "pending" else 0

    async def _finished_action(self, cause: Failure | None) -> Success | None:
        step_run, item, route = self._step_run, self._item, self._way
        if route.settings.idempotent:
            return await super()._finished_action(cause)
        wanted = actions.wanted_by(step_run, route)
        if not (earlier := await actions.find_earlier(item, wanted, step_run.within, cause)):
            return None
        output = actions.replayed_output(step_run, earlier)
        if earlier.state is ActionState.DONE:
            action = "it has happened already; its recorded output is used"
            item.note(EventKind.REPLAY, route.place.label, action)
            call = self._new_call(item.control.now())
            call.attempt = max(self._made, 1)
            output = await step_run.timed(call, self._accept(call, jsontext.loads(output)))
        return Success(output, earlier.fallback)
