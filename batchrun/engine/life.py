"""One item's life: call, judge the error, wait, call again, fall back."""

import dataclasses
import time
from typing import Any

from .. import jsontext
from ..errors import REJECTED_TYPES, Failure
from ..files.suggestions import suggestion
from ..job.settings import FallbackSettings
from ..job.values import show_duration
from ..policy.gate import Ticket
from ..policy.rules import Rule, Tries, suggests_outage
from ..tasks.call import Call
from . import actions
from .floor import STUCK_GRACE, Withdrawn
from .item import Good, Item, Lost
from .routes import Route

# A row that keeps meeting outages may be their cause, so only this many of its calls are forgiven.
FORGIVEN_CALLS = 3
_ENDINGS = {"fail": "give up", "fallback": "give up", "skip": "skip the row", "stop": "stop the run"}


async def live(item: Item, ticket: Ticket | None) -> Good | Lost:
    """Raises Withdrawn if the run stops first."""
    plan = item.floor.plan
    ending = await Pursuit(item, plan.main).run(ticket)
    if isinstance(ending, Lost) and ending.then == "fallback" and plan.fallbacks:
        return await _fall_back(item, ending.failure, in_outage=False)
    return ending


async def _fall_back(item: Item, error: Failure, *, in_outage: bool) -> Good | Lost:
    """In an outage no constant is taken: the real answer is worth waiting for."""
    message = error.message
    for fallback in item.floor.plan.fallbacks:
        if isinstance(fallback, Route):
            ending = (
                Lost(fallback.broken, "fail")
                if fallback.broken
                else await Pursuit(item, fallback, error).run()
            )
        elif in_outage and fallback.kind == "value":
            continue
        else:
            ending = await _stand_in(item, fallback)
        if isinstance(ending, Good):
            item.note(
                "fallback", fallback.name, "gave the result", dataclasses.replace(error, traceback=None)
            )
            return ending
        if ending.then == "skip" or ending.failure.type == "InDoubt":
            return ending
        message += f"; fallback {fallback.name}: {ending.failure}"
    return Lost(dataclasses.replace(error, message=message), "fallback")


async def _stand_in(item: Item, fallback: FallbackSettings) -> Good | Lost:
    floor, value = item.floor, fallback.value
    try:
        if fallback.cached is not None:
            cached = floor.last_good(item.key, time.time() - fallback.cached)
            if cached is None:
                raise Failure(
                    "Empty", f"this key has no good result from the last {show_duration(fallback.cached)}"
                )
            value = jsontext.loads(cached)
        output = floor.plan.stored_acceptance.accept(value)
        call = Call(item, 1, None, floor.plan.main.settings.timeout, time.monotonic())
        await floor.timed(call, _check(floor.plan.main, call, output))
    except Failure as failure:
        item.note("failure", fallback.name, "give up", floor.plan.redactor.clean(failure))
        return Lost(failure, "fail")
    return Good(output, fallback.name, stands_in=True)


async def _check(route: Route, call: Call, output: str) -> None:
    if not route.check:
        return
    value = jsontext.loads(output)
    try:
        verdict = await (
            route.check(call, value, call.row()) if route.check.takes_extra else route.check(call, value)
        )
    except Failure as failure:
        if failure.type not in ("Skip", "Fatal", "Crash"):
            failure.type, failure.message, failure.uncertain = "Invalid", f"check: {failure.message}", False
        raise
    if verdict is False:
        raise Failure("Invalid", "check returned False")


class Pursuit:
    """One item's attempts on one route."""

    _tries: Tries | None = None
    _rejected: tuple[str, str] | None = None
    _has_failed = _tried_fallbacks = False
    _forgiven = 0

    def __init__(self, item: Item, route: Route, error: Failure | None = None) -> None:
        self._item, self._route, self._error = item, route, error
        self._floor = item.floor
        self._is_main = route.name is None
        self._attempts = item.attempts if self._is_main else 0

    async def run(self, ticket: Ticket | None = None) -> Good | Lost:
        route, lane = self._route, self._route.lane
        while True:
            if not route.settings.idempotent and actions.has_record(self._item):
                if ticket:
                    lane.gate.withdraw(ticket)
                    ticket = None
                if ending := await self._recall(None):
                    return ending
            if not (ticket := ticket or await self._take_turn()):
                if ending := await self._meet_outage():
                    return ending
                continue
            call = Call(self._item, self._attempts + 1, self._error, route.settings.timeout, ticket.started)
            call.rejected = self._rejected
            try:
                output = await self._floor.timed(call, self._produce(call))
            except Failure as failure:
                if ending := await self._recover(failure, call, ticket):
                    return ending
                ticket = None
            else:
                self._leave(ticket, call)
                self._use_attempt()
                return Good(output, route.name)

    async def _produce(self, call: Call) -> str:
        route = self._route
        value = await (
            route.task.run(call) if route.settings.idempotent else actions.act(self._item, route, call)
        )
        return await self._accept(call, value)

    async def _accept(self, call: Call, value: Any) -> str:
        output = self._route.acceptance.accept(value)
        if self._route.check:
            await _check(self._route, call, output)
        return output

    def _leave(
        self, ticket: Ticket, call: Call, failure: Failure | None = None, outage: bool = False
    ) -> None:
        lane = self._route.lane
        lane.leave(ticket, call, time.monotonic(), failure, outage)
        self._item.input_tokens += call.input_tokens
        self._item.output_tokens += call.output_tokens
        if call.abandoned:

            def free_slot(_: object) -> None:
                lane.stuck -= 1
                self._floor.wake()

            lane.stuck += 1
            call.abandoned.add_done_callback(free_slot)

    def _use_attempt(self) -> None:
        self._attempts += 1
        self._item.attempts += self._is_main

    async def _take_turn(self) -> Ticket | None:
        breaker = self._route.lane.gate.breaker
        began, openings = time.monotonic(), breaker.openings - breaker.is_open
        patient = self._is_main and (self._tried_fallbacks or not self._floor.plan.fallbacks)
        counted = self._item.is_witness and not self._has_failed
        ticket = await self._floor.turn(self._item, self._route.lane, counted=counted, patient=patient)
        if self._tries and breaker.openings != openings:  # an outage does not eat into the deadline
            self._tries.started += time.monotonic() - began
        return ticket

    async def _meet_outage(self) -> Good | Lost | None:
        """The endpoint is down. Returns None to wait for it."""
        if not (cause := self._route.lane.gate.breaker.cause):
            return None
        cause = Failure(cause.type, f"the endpoint is down: {cause.message}", cause.status)
        if not self._is_main:
            self._item.note("failure", self._route.name, "pass over", cause)
            return Lost(cause, "fail")
        self._tried_fallbacks = True
        if self._match(cause).then != "fallback":
            return None
        ending = await _fall_back(self._item, cause, in_outage=True)
        return None if isinstance(ending, Lost) and ending.then == "fallback" else ending

    def _match(self, failure: Failure) -> Rule:
        plan = self._floor.plan
        rule = plan.rules.match(failure, self._item.row(), is_model=self._route.is_model)
        plan.redactor.clean(failure)
        return rule

    async def _recover(self, failure: Failure, call: Call, ticket: Ticket) -> Good | Lost | None:
        """Decide what follows a failed call. Returns None once it is time for another."""
        item, route, failed_at = self._item, self._route, time.monotonic()
        rule = self._match(failure)
        may_be_outage = suggests_outage(failure, rule)
        self._leave(ticket, call, failure, may_be_outage)
        self._has_failed |= may_be_outage
        if failure.type in REJECTED_TYPES and call.answer is not None:
            self._rejected = call.answer, failure.message

        def note(kind: str, action: str, wait: float | None = None) -> None:
            seconds = round(failed_at - ticket.started, 4)
            item.note(
                kind,
                route.name,
                action,
                failure,
                attempt=call.attempt,
                rule=rule.name,
                seconds=seconds,
                wait=wait,
            )
            self._floor.journal.progress(item.queued.work_id, item.spent())

        try:
            if failure.uncertain and not route.settings.idempotent and actions.has_record(item):
                self._use_attempt()
                note("failure", "find out whether it happened")
                if ending := await self._recall(call, failure):
                    return ending
                self._attempts -= 1
                item.attempts -= self._is_main
            if may_be_outage and await self._is_forgiven(failure, ticket):
                note("outage", "wait for the endpoint; no attempt used")
                return None
            still_running = rule.repeats and not await self._has_ended(call)
        except Withdrawn:
            note("failure", "left for the next run")
            raise
        if self._tries is None:
            # Attempts from before a crash count; `retry` gives a failed item new ones.
            resumed = self._is_main and item.queued.work_status == "pending"
            self._tries = Tries(ticket.started, item.queued.attempts if resumed else 0)
        wait = None if still_running else self._tries.next_wait(failure, rule, time.monotonic())
        if rule.uses_attempts and (wait is not None or rule.then != "stop"):
            self._use_attempt()
        if wait is None:
            note(
                "skip" if rule.then == "skip" else "failure",
                _ENDINGS[rule.then] + still_running * ": its thread still runs",
            )
            return self._end(failure, rule)
        note(
            "retry" if rule.uses_attempts else "throttle",
            f"try again in {show_duration(wait)}",
            round(wait, 4),
        )
        await self._floor.sleep(item, failed_at + wait - time.monotonic())
        return None

    async def _is_forgiven(self, failure: Failure, ticket: Ticket) -> bool:
        """Whether the call fell into an outage, and so costs no attempt."""
        lane = self._route.lane
        breaker = lane.gate.breaker
        if not self._is_main:
            return False
        if ticket.probe or (failure.unsent and breaker.is_open):
            return True
        if self._forgiven >= FORGIVEN_CALLS:
            return False
        overlapped = breaker.is_open or (breaker.openings > 0 and breaker.opened_at >= ticket.started)
        if overlapped or (self._item.is_witness and await self._floor.is_outage(self._item, lane)):
            self._forgiven += 1
            self._item.suspected = True
            return True
        return False

    async def _has_ended(self, call: Call) -> bool:
        """A thread cannot be killed, and the same row must never run twice at once."""
        if call.abandoned and not call.abandoned.done():
            await self._floor.sleep(self._item, STUCK_GRACE, or_until=call.abandoned)
        return not call.abandoned or call.abandoned.done()

    async def _recall(self, cut_off: Call | None, cause: Failure | None = None) -> Good | Lost | None:
        """An action is on record. Returns None only if it is known not to have happened."""
        item, route = self._item, self._route
        still_running = cut_off is not None and not await self._has_ended(cut_off)
        call = Call(item, max(self._attempts, 1), self._error, route.settings.timeout, time.monotonic())
        try:
            step = await actions.settle(item, route, call, cause, still_running=still_running)
            if step is None:
                return None
            item.attempts = max(item.attempts, 1)
            if step.state == "confirmed":
                return Good(step.output or "null", step.fallback)
            item.note("replay", route.name, "it has happened already; its recorded output is used")
            return Good(
                await self._floor.timed(call, self._accept(call, actions.output_of(step))), step.fallback
            )
        except Failure as failure:
            rule = self._match(failure)
            item.note("failure", route.name, _ENDINGS[rule.then], failure, rule=rule.name)
            return self._end(failure, rule)

    def _end(self, failure: Failure, rule: Rule) -> Lost:
        if rule.then != "stop":
            return Lost(failure, rule.then)
        if not self._is_main and rule.name == "default" and failure.type != "Fatal":
            # A backup's dead key is no reason to stop the rows that do not need it.
            self._route.broken = failure
            return Lost(failure, "fail")
        advice = (
            suggestion(failure.type)
            if rule.name == "default"
            else f"The job's rule {rule.name} stops on this."
        )
        self._floor.halt("fatal", f"{failure}\n{advice}")
        if failure.type == "InDoubt":
            return Lost(failure, "fail")
        self._item.suspected = True
        raise Withdrawn
