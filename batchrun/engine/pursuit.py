"""The attempts on one route: wait for a turn, call, judge the error, wait, call again."""

import asyncio
import time
from collections.abc import Awaitable
from typing import Any

from .. import jsontext
from ..checkpoint.actions import ActionState
from ..checkpoint.calls import StoredCall
from ..errors import PERSON_TYPES, REJECTED_TYPES, Failure
from ..job.storable import storable
from ..job.values import show_duration
from ..limits.pacer import Permit
from ..policy.rules import Rule, Tries, suggests_outage
from ..policy.suggestions import suggestion
from ..tasks.call import Call, Draft, StoredReply
from ..tasks.python import UserFunction
from . import actions
from .floor import STUCK_GRACE, Withdrawn
from .item import Good, Lost, Piece
from .probing import Probing
from .replaying import replay_or_call, store_reply
from .routes import Route

# A row that keeps meeting outages may be their cause, so only this many of its calls are forgiven.
FORGIVEN_CALLS = 3
_ENDINGS = {"fail": "give up", "fallback": "give up", "skip": "skip the row", "stop": "stop the run"}


async def check(function: UserFunction, call: Call, output: str) -> None:
    value = jsontext.loads(output)
    try:
        verdict = await (function(call, value, call.row()) if function.takes_extra else function(call, value))
    except Failure as failure:
        if failure.type not in ("Skip", "Fatal", "Crash"):
            failure.type, failure.message, failure.uncertain = "Invalid", f"check: {failure.message}", False
        raise
    if verdict is False:
        raise Failure("Invalid", "check returned False")


class Pursuit:
    _tries: Tries | None = None
    _rejected: tuple[str, str] | None = None
    _forgiven = 0
    # Made at its first failure that may be an outage's.
    _probing: Probing | None = None

    def __init__(self, piece: Piece, route: Route, error: Failure | None = None) -> None:
        """`error` is why a fallback is needed."""
        self._piece, self._item, self._route = piece, piece.item, route
        self._error = error or (piece.within.error if piece.within else None)
        self._floor = piece.item.floor
        self._is_the_item = route.name is None and not piece.within
        self._attempts = piece.item.attempts if self._is_the_item else 0

    def run(self, ticket: Permit | None = None) -> Awaitable[Good | Lost]:
        item = self._item
        if (
            self._floor.replays.may_find
            and self._route.prompt
            and not (item.mailed or item.wants_fresh_answers)
        ):
            return replay_or_call(self._piece, self._route, ticket, self._replay, self._call)
        return self._call(ticket)

    async def _replay(self, stored: StoredCall) -> Good | Lost | None:
        """Returns None if today's schema or `check` rejects the reply."""
        item, route, asker = self._item, self._route, self._piece.asker
        call = Call(self._piece, self._attempts + 1, self._error, route.settings.timeout, time.monotonic())
        call.replayed = StoredReply(stored.text, stored.turn)
        try:
            output = await self._floor.timed(call, self._produce(call))
        except Failure as failure:
            if failure.type not in REJECTED_TYPES:
                return self._give_up(failure)
            cause = self._floor.plan.redactor.clean(failure)
            item.note("replay", route.label, "ask afresh, as the stored reply no longer passes", cause)
            return None
        if stored.key == asker.key or not self._floor.replays.dedupes:
            self._floor.journal.reuse_call(stored.id, asker)
        self._floor.replayed += 1
        self._use_attempt()
        return await self._last_doubt(None) or Good(output, route.name)

    async def _call(self, ticket: Permit | None) -> Good | Lost:
        route, item = self._route, self._item
        while True:
            if (route.needs_look_back or item.was_in_doubt) and (ending := await self._look_back()):
                if ticket:
                    route.lane.gate.withdraw(ticket)
                return ending
            if item.mailed:
                ticket = Permit(time.monotonic(), 0, 0, 0, probe=False)
            elif not (ticket := ticket or await self._take_turn()):
                if cause := route.lane.gate.breaker.cause:
                    return self._meet_outage(cause)
                continue
            call = Call(self._piece, self._attempts + 1, self._error, route.settings.timeout, ticket.started)
            mailed = item.mailed
            call.rejected, call.mailed = self._rejected, mailed and mailed[:2]
            try:
                output = await self._floor.timed(call, self._produce(call))
            except Failure as failure:
                if ending := await self._recover(failure, call, ticket):
                    return ending
                ticket = None
            except (Withdrawn, asyncio.CancelledError):
                self._abandon(ticket, call)
                raise
            else:
                self._leave(ticket, call)
                self._use_attempt()
                if route.prompt:
                    store_reply(self._piece, route, call, mailed)
                if call.taken or item.has_actions:
                    return await self._last_doubt(None) or self._with_marks(call, output)
                return Good(output, route.name, version=mailed.version if mailed else None)

    async def _produce(self, call: Call) -> str:
        route = self._route
        value = await (
            route.task.run(call) if route.settings.idempotent else actions.act(self._piece, route, call)
        )
        if type(value) is Draft:
            judged = (
                {}
                if value.answer is None
                else {"output": jsontext.loads(await self._accept(call, value.answer))}
            )
            return storable(value.record | judged)
        return await self._accept(call, value)

    async def _accept(self, call: Call, value: Any) -> str:
        output = self._route.acceptance.accept(value)
        if self._route.check:
            await check(self._route.check, call, output)
        return output

    def _with_marks(self, call: Call, output: str) -> Good:
        """A result says so if any of its steps fell back."""
        steps = [step for name in call.taken if (step := self._item.records.get(name))]
        marks = filter(None, [self._route.name, *self._item.marks(call)])
        return Good(output, ", ".join(marks) or None, any(step.provisional for step in steps))

    async def _look_back(self) -> Good | Lost | None:
        """Whether what has happened already leaves no call to make."""
        route, item = self._route, self._item
        if route.broken:
            return Lost(route.broken, "fail")
        for cause in filter(None, (lane.gate.breaker.cause for lane in route.shared_lanes)):
            return self._meet_outage(cause)
        if not route.settings.idempotent:
            ending = await self._recall(None)
        else:
            ending = await self._settle(None) if route.has_parts or item.was_in_doubt else None
            if not ending and route.is_model and not item.mailed:
                ending = self._over_budget()
        if ending and not self._piece.within:
            item.attempts = max(item.attempts, 1)
        return ending

    def _over_budget(self) -> Lost | None:
        item, most = self._item, self._floor.plan.job.settings.task.max_item_cost
        # `retry` gives a failed item a new allowance.
        spent = item.cost + (item.queued.cost_usd or 0) * (item.queued.work_status == "pending")
        if not most or (spent < most and spent + item.last_cost <= most * (1 + 1e-9)):
            return None
        return self._give_up(
            Failure("Limit", f"${spent:.4g} spent; another call would pass max_item_cost (${most:g})")
        )

    async def _take_turn(self) -> Permit | None:
        route, breaker = self._route, self._route.lane.gate.breaker
        if route.has_parts and not self._floor.stop:
            return route.lane.gate.enter(time.monotonic(), counted=False)
        began, openings = time.monotonic(), breaker.openings - breaker.is_open
        counted, patient = (
            self._item.is_witness and not self._probing,
            route.is_vital and self._piece.is_patient,
        )
        ticket = await self._floor.turn(self._item, route.lane, counted=counted, patient=patient)
        if self._tries and breaker.openings != openings:  # an outage does not eat into the deadline
            self._tries.started += time.monotonic() - began
        return ticket

    def _meet_outage(self, cause: Failure) -> Lost:
        failure = Failure(cause.type, f"the endpoint is down: {cause.message}", cause.status)
        if not self._route.is_vital:
            self._item.note("failure", self._route.label, "pass over", failure)
        return Lost(failure, "outage")

    def _leave(
        self, ticket: Permit, call: Call, failure: Failure | None = None, outage: bool = False
    ) -> None:
        lane, now = self._route.lane, time.monotonic()
        if mailed := self._item.mailed:
            self._item.mailed = None
            self._floor.purse.spent -= mailed.estimate_usd
            self._floor.journal.judged(self._item.queued.work_id)
        else:
            # The errors of a task's parts have been told to their own lanes.
            lane.leave(ticket, call, now, None if self._route.has_parts else failure, outage)
        if not self._route.has_parts:
            self._item.unrecorded_seconds += now - ticket.started
        if lane.is_model and call.reached:
            self._floor.pay(call.usage, failure)
            if call.usage:
                self._item.charge(call.usage)
        if call.abandoned:

            def free_slot(_: object) -> None:
                lane.stuck -= 1
                self._floor.wake()

            lane.stuck += 1
            call.abandoned.add_done_callback(free_slot)

    def _abandon(self, ticket: Permit, call: Call) -> None:
        """The run is stopping, or the task around this one has run out of time."""
        failure = Failure("Timeout", "no result in time", uncertain=True)
        self._leave(ticket, call, failure, outage=not self._route.has_parts)
        if call.abandoned and self._piece.within:
            self._piece.within.abandoned = call.abandoned

    def _use_attempt(self) -> None:
        self._attempts += 1
        self._piece.attempts += self._route.name is None
        # A step's first attempt is part of the item's; its retries add to them.
        self._item.attempts += self._is_the_item or (self._attempts > 1 and not self._route.is_spare)

    def match(self, failure: Failure) -> Rule:
        rule = self._piece.chain.rules.match(failure, self._item.row(), is_model=self._route.is_model)
        self._floor.plan.redactor.clean(failure)
        return rule

    async def _recover(self, failure: Failure, call: Call, ticket: Permit) -> Good | Lost | None:
        """Decide what follows a failed call. Returns None once it is time for another."""
        item, route, failed_at = self._item, self._route, time.monotonic()
        if failure.ending and route.has_parts:
            self._leave(ticket, call)
            if failure.ending != "outage":
                self._use_attempt()
            then, failure.ending = failure.ending, None
            return Lost(failure, then)
        rule = self.match(failure)
        may_be_outage = suggests_outage(failure, rule) and not (route.has_parts or call.mailed)
        self._leave(ticket, call, failure, may_be_outage)
        if may_be_outage:
            self._probing = self._probing or Probing(self._piece, route)
            self._probing.note_failure(failure, ticket.started)
        if failure.type in REJECTED_TYPES:
            self._reject(call, failure)

        def note(kind: str, action: str, wait: float | None = None) -> None:
            seconds = round(failed_at - ticket.started, 4)
            item.note(
                kind,
                route.label,
                action,
                failure,
                attempt=call.attempt,
                rule=rule.name,
                seconds=seconds,
                wait=wait,
            )
            item.record_progress()

        try:
            if item.has_actions and item.actions.repeat:
                self._use_attempt()
                return self._give_up(item.actions.repeat)
            if item.has_actions and actions.cut_off(item):
                note("failure", "find out whether it happened")
                if ending := await (self._settle if route.settings.idempotent else self._recall)(failure):
                    self._use_attempt()
                    return ending
            if may_be_outage and await self._is_forgiven(failure, ticket):
                note("outage", "wait for the endpoint; no attempt used")
                return None
            still_running = rule.repeats and not await self._has_ended(call)
        except Withdrawn:
            note("failure", "left for the next run")
            raise
        if self._tries is None:
            # Attempts from before a crash count; `retry` gives a failed item new ones.
            resumed = self._is_the_item and item.queued.work_status == "pending" and not route.has_parts
            self._tries = Tries(ticket.started, item.queued.attempts if resumed else 0)
        wait = None if still_running else self._tries.next_wait(failure, rule, time.monotonic())
        probing = self._probing if may_be_outage and not still_running else None
        if wait is None and probing and probing.should_go_on(failure, rule):
            note("outage", "wait for the endpoint; no attempt used")
            await probing.wait()
            return None
        if rule.uses_attempts and (wait is not None or rule.then != "stop"):
            self._use_attempt()
        if wait is None:
            note(
                "skip" if rule.then == "skip" else "failure",
                _ENDINGS[rule.then] + still_running * ": the call still runs",
            )
            return self._end(failure, rule)
        note(
            "retry" if rule.uses_attempts else "throttle",
            f"try again in {show_duration(wait)}",
            round(wait, 4),
        )
        await self._floor.sleep(item, failed_at + wait - time.monotonic())
        return None

    def _reject(self, call: Call, failure: Failure) -> None:
        if call.answer is not None:
            self._rejected = call.answer, failure.message
        # A function's output is most likely its last step's, which would be replayed for ever.
        if call.taken and (step := self._item.records.get(next(reversed(call.taken)))):
            self._item.records.forget(step)

    async def _is_forgiven(self, failure: Failure, ticket: Permit) -> bool:
        """Whether the call fell into an outage, and so costs no attempt."""
        lane = self._route.lane
        breaker = lane.gate.breaker
        if not self._route.is_vital:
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

    async def _settle(self, cause: Failure | None, leaving: str | None = None) -> Lost | None:
        try:
            await actions.settle_all(self._item, cause, leaving)
        except Failure as failure:
            return self._give_up(failure)
        return None

    async def last_doubt(self, lost: Lost) -> Lost | None:
        """A doubt outranks any other ending, and no fallback may hide it."""
        return None if lost.failure.type in PERSON_TYPES else await self._last_doubt(lost.failure)

    async def _last_doubt(self, cause: Failure | None) -> Lost | None:
        if not (self._item.has_actions or self._item.was_in_doubt):
            return None
        return await self._settle(cause, leaving=self._piece.name)

    async def _recall(self, cause: Failure | None) -> Good | Lost | None:
        """Returns None only if the action is known not to have happened."""
        item, piece, route = self._item, self._piece, self._route
        call = Call(piece, max(self._attempts, 1), self._error, route.settings.timeout, time.monotonic())
        try:
            wanted = actions.wanted_by(piece, route)
            if not (earlier := await actions.find_earlier(item, wanted, piece.within, cause)):
                return None
            output = actions.replayed_output(piece, earlier)
            if earlier.state is ActionState.DONE:
                item.note("replay", route.label, "it has happened already; its recorded output is used")
                output = await self._floor.timed(call, self._accept(call, jsontext.loads(output)))
        except Failure as failure:
            return self._give_up(failure)
        return Good(output, earlier.fallback)

    def _give_up(self, failure: Failure) -> Lost:
        rule = self.match(failure)
        self._item.note("failure", self._route.label, _ENDINGS[rule.then], failure, rule=rule.name)
        return self._end(failure, rule)

    def _end(self, failure: Failure, rule: Rule) -> Lost:
        if rule.then != "stop":
            return Lost(failure, rule.then)
        if self._route.is_spare and rule.name == "default" and failure.type != "Fatal":
            # A backup's dead key is no reason to stop the rows that do not need it.
            self._route.broken = failure
            return Lost(failure, "fail")
        advice = (
            suggestion(failure.type)
            if rule.name == "default"
            else f"The job's rule {rule.name} stops on this."
        )
        self._floor.halt("fatal", f"{failure}\n{advice}")
        if failure.type in PERSON_TYPES:
            return Lost(failure, "fail")
        self._item.suspected = True
        raise Withdrawn
