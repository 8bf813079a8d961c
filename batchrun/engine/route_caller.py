"""A call of a route: get a permit from its endpoint, call its task, judge the output, and pay."""

import dataclasses
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any

from .. import jsontext
from ..checkpoint.actions import ActionState
from ..errors import REJECTED_TYPES, Failure
from ..events import EventKind
from ..job.storable import storable
from ..job.task_settings import FallbackSettings
from ..jsontext import Stored
from ..limits.endpoint import NO_FAILURES
from ..limits.outage_check import OutageCheck
from ..limits.pacer import Permit
from ..limits.pool import Pool
from ..limits.rerouting import Rerouting
from ..models.prices import Usage
from ..policy.decide import Decision, Health
from ..policy.rate_headers import Allowance
from ..policy.rules import suggests_outage
from ..tasks.call import Call, Draft
from ..tasks.steps import Route
from . import actions
from .caller import Caller
from .failed_call import FailedCall
from .outcome import GaveUp, Success
from .step_run import calls_around, step_of


def _as_text(output: Any) -> str | None:
    """None for what is no JSON, and then the error says what it is."""
    try:
        return output if isinstance(output, str) else storable(output)
    except Failure:
        return None


class RouteCaller(Caller):
    way: Route
    # Of the call under way. It is None for a reply that a batch API has given.
    _permit: Permit | None = None
    # Made at the first error that an outage could have caused.
    _outage_check: OutageCheck | None = None
    _may_be_outage = False
    # Made at the first failure in a pool.
    _rerouting: Rerouting | None = None
    _goes_elsewhere = False
    # The model's last answer and why it was turned down, for the next call to tell it.
    _rejected: tuple[str, str] | None = None

    def begin_at_once(self) -> Call | None:
        step_run, item = self.step_run, self.item
        if not step_run.permit or item.was_in_doubt or not item.run.plan.always_calls:
            return None
        return self._call_with(step_run.permit)

    def _call_with(self, permit: Permit) -> Call:
        self._permit, self.step_run.permit = permit, None
        call = self.new_call(permit.started)
        call.member = permit.member
        return call

    async def _result_without_call(self) -> Success | None:
        route, item = self.way, self.item
        if not route.settings.idempotent:
            return await self.finished_action(None)
        if item.was_in_doubt:
            await actions.settle_all(item, None)
        if route.endpoint.is_paid and not item.batch_reply:
            self._check_item_cost()
        return None

    async def _next_call(self) -> Call:
        step_run, item = self.step_run, self.item
        if item.batch_reply:
            call = self.new_call(item.control.now())
            call.batch_reply = item.batch_reply
            return call
        call = self._call_with(step_run.permit or await self._wait_for_permit())
        call.rejected = self._rejected
        return call

    def _check_item_cost(self) -> None:
        item, most = self.item, self.item.run.plan.job.settings.task.max_item_cost
        spent = item.cost
        # `retry` gives a failed row a new allowance.
        if item.queued.work_status == "pending":
            spent += item.queued.cost_usd or 0
        if most and (spent >= most or spent + item.last_cost > most * (1 + 1e-9)):
            raise Failure("Limit", f"${spent:.4g} spent; another call would pass max_item_cost (${most:g})")

    async def _wait_for_permit(self) -> Permit:
        route, item = self.way, self.item
        breaker, began = route.endpoint.pacer.breaker, item.control.now()
        was_open, openings = breaker.is_open, breaker.openings
        permit = await self._ask_for_permit(
            is_evidence=item.is_evidence and not self._outage_check,
            waits_out_outage=route.place.is_required and self.step_run.waits_out_outage,
            failed_at=self._rerouting.failed_at if self._rerouting else NO_FAILURES,
        )
        if was_open or breaker.openings != openings or item.run.pause.until > began:
            self._leave_out_of_deadline(began)
        return permit

    def _ask_for_permit(
        self, *, is_evidence: bool, waits_out_outage: bool, failed_at: Mapping[int, float]
    ) -> Awaitable[Permit]:
        return self.way.endpoint.permit(
            self.item, is_evidence=is_evidence, waits_out_outage=waits_out_outage, failed_at=failed_at
        )

    async def make(self, call: Call) -> Stored:
        route = self.way
        if route.settings.idempotent:
            value = await route.task.run(call)
        else:
            value = await actions.act(self.step_run, route, call)
        if type(value) is not Draft:
            try:
                return await self._accept(call, value) if route.check else route.acceptance.accept(value)
            except Failure as failure:
                if failure.type in REJECTED_TYPES:
                    failure.answer = _as_text(value)
                raise
        if value.answer is None:
            return storable(value.record)
        return storable(value.record | {"output": jsontext.loads(await self._accept(call, value.answer))})

    async def _accept(self, call: Call, value: Any) -> str:
        output = self.way.acceptance.accept(value)
        if self.way.check:
            await self.way.check.apply(call, output)
        return output

    def succeeded(self, call: Call, output: Stored) -> Success:
        self._end_call(call, None, may_be_outage=False)
        self.count_attempt()
        version = call.batch_reply.version if call.batch_reply else None
        return Success(output, self.way.place.fallback_name, False, version)

    def failed(self, call: Call, failure: Failure) -> FailedCall:
        if failure.type in REJECTED_TYPES and failure.answer is None:
            failure.answer = call.answer
        failed, queued, permit = super().failed(call, failure), self.item.queued, self._permit
        self._may_be_outage = bool(permit) and suggests_outage(failure, failed.rule)
        is_limit, was_probe = failed.rule.then == "pause", self._is_probe(permit)
        self._end_call(call, failure, self._may_be_outage, is_limit=is_limit)
        self._goes_elsewhere = False
        if permit and call.reached and isinstance(self.way.endpoint, Pool):
            self._rerouting = self._rerouting or Rerouting(self.way.endpoint)
            self._goes_elsewhere = self._rerouting.goes_elsewhere(failure, failed.rule, permit, failed.ended)
        if is_limit and not self._goes_elsewhere:
            self._hold_for_limit(failed, was_probe=was_probe)
        if permit and self._may_be_outage and not self._goes_elsewhere:
            if not self._outage_check:
                self._outage_check = OutageCheck(self.way.endpoint, self.item, queued.row, queued.deferrals)
            self._outage_check.note_failure(failure, permit)
        if failure.type in REJECTED_TYPES and call.answer is not None:
            self._rejected = call.answer, failure.message
        return failed

    def _is_probe(self, permit: Permit | None) -> bool:
        """Of a usage limit."""
        return bool(permit) and permit is self.way.endpoint.probe

    def abandon(self, call: Call) -> None:
        self._end_call(call, Failure("Timeout", "no result in time", uncertain=True), may_be_outage=True)
        super().abandon(call)

    def _end_call(
        self, call: Call, failure: Failure | None, may_be_outage: bool, *, is_limit: bool = False
    ) -> None:
        """Give the permit back, and count what the call has cost."""
        item, endpoint, usage = self.item, self.way.endpoint, call.usage
        permit, self._permit, now = self._permit, None, item.control.now()
        if call.batch_reply:
            item.batch_reply = None
            item.run.feed.reply_used(item.queued, call.batch_reply)
        elif permit and call.reached:
            if usage or call.allowances:
                self._observe(permit, usage, call.allowances)
            if failure or permit is endpoint.probe:
                self._release(permit, failure, may_be_outage, is_limit=is_limit)
            else:
                endpoint.release(permit, now, None, may_be_outage)
        elif permit:
            endpoint.cancel(permit)
        # The time of a function or a command includes that of the model calls which it makes.
        if not (self.step_run.within and self.step_run.within.metering):
            item.unrecorded_seconds += now - call.started
        self.step_run.last_call_seconds = now - call.started
        if endpoint.is_model and call.reached:
            item.model_calls += 1
            item.run.meter.count_call(usage, failure)
            if usage:
                item.charge(usage)
        elif endpoint.is_paid and call.reached:
            item.run.meter.count_paid_code(call.charged, failure)
        if call.abandoned:
            endpoint.keep_slot_until(call.abandoned, item.control)

    def _observe(self, permit: Permit, usage: Usage | None, allowances: Sequence[Allowance]) -> None:
        self.way.endpoint.observe(permit, usage.input + usage.output if usage else 0, allowances)

    def _release(
        self, permit: Permit, failure: Failure | None, may_be_outage: bool, *, is_limit: bool
    ) -> None:
        endpoint = self.way.endpoint
        if failure and is_limit:
            # Even as a 429, a usage limit says nothing about the pace that the endpoint allows.
            failure = dataclasses.replace(failure, type="Quota")
        elif permit is endpoint.probe:
            self.item.run.pause.probe_got_through(endpoint, has_succeeded=not failure)
        endpoint.release(permit, self.item.control.now(), failure, may_be_outage)

    async def endpoint_health(self, failed: FailedCall) -> Health:
        item, check, is_required = self.item, self._outage_check, self.way.place.is_required
        if self._goes_elsewhere:
            return Health.PARTLY_DOWN
        if not (check and self._may_be_outage):
            return await super().endpoint_health(failed)
        if is_required and await check.fell_into_outage(is_evidence=item.is_evidence):
            return Health.DOWN
        # A job's own rule is obeyed, and a row that has failed before loses nothing by failing again.
        can_wait = failed.rule.is_default and item.queued.work_status != "failed"
        return check.health_by_silence(
            failed.rule.retry, can_wait=can_wait and is_required and self._is_only_way()
        )

    def _is_only_way(self) -> bool:
        """A fallback's constant does not count: the real answer is worth waiting for."""
        step_runs = [self.step_run, *map(step_of, calls_around(self.step_run.within))]
        fallbacks = (fallback for step_run in step_runs for fallback in step_run.step.fallbacks)
        return all(isinstance(each, FallbackSettings) and each.kind == "value" for each in fallbacks)

    async def wait_for_endpoint(self) -> None:
        assert self._outage_check
        if self._outage_check.row_may_be_the_cause:
            self.item.may_have_caused_stop = True
        await self._outage_check.wait_to_probe()

    def end(self, failure: Failure, decision: Decision) -> GaveUp:
        if self._may_be_outage and self._outage_check and self._outage_check.is_unproven:
            self.item.is_unproven, self.item.counts_in_failure_rate = True, False
        return super().end(failure, decision)

    def _attempts_before_this_run(self) -> int:
        """Attempts from before a crash count. `retry` gives a failed row new ones."""
        queued = self.item.queued
        return queued.attempts if self._is_whole_row and queued.work_status == "pending" else 0

    async def finished_action(self, cause: Failure | None) -> Success | None:
        step_run, item, route = self.step_run, self.item, self.way
        if route.settings.idempotent:
            return await super().finished_action(cause)
        wanted = actions.wanted_by(step_run, route)
        if not (earlier := await actions.find_earlier(item, wanted, step_run.within, cause)):
            return None
        output = actions.replayed_output(step_run, earlier)
        if earlier.state is ActionState.DONE:
            action = "it has happened already; its recorded output is used"
            item.note(EventKind.REPLAY, route.place.label, action)
            call = self.new_call(item.control.now())
            call.attempt = max(self._attempts, 1)
            output = await step_run.timed(call, self._accept(call, jsontext.loads(output)))
        return Success(output, earlier.fallback)
