"""The attempts at a prompt: a stored reply comes before any call, and a new reply is stored."""

from functools import cached_property

from ..checkpoint.calls import StoredCall
from ..errors import REJECTED_TYPES, Failure
from ..events import EventKind
from ..jsontext import Stored
from ..models.receipts import Receipt
from ..policy.decide import Retry
from ..tasks.call import Call, StoredReply
from ..tasks.prompt.replies import request_digest, request_of
from .attempts import attempt_until_settled, recover
from .doubts import open_doubt
from .failed_call import FailedCall
from .outcome import Outcome, Success
from .route_caller import RouteCaller


class PromptCaller(RouteCaller):
    @cached_property
    def _receipt(self) -> Receipt:
        return Receipt()

    def _add_to_receipt(self, call: Call) -> None:
        self._receipt.add(call.usage, None if call.batch_reply else self.item.control.now() - call.started)

    def failed(self, call: Call, failure: Failure) -> FailedCall:
        if call.usage:
            self._add_to_receipt(call)
        return super().failed(call, failure)

    @property
    def may_replay(self) -> bool:
        item = self.item
        return not (item.run.replies.is_empty or item.batch_reply or item.wants_fresh_answers)

    def succeeded(self, call: Call, output: Stored) -> Success:
        step_run, run, prompt = self.step_run, self.item.run, self.way.prompt
        assert prompt
        if call.batch_reply:
            request = call.batch_reply.request
        elif call.request and not call.rejected:
            request = request_digest(run.replies.scope, prompt, call.request, step_run.step.sample)
        else:
            # It answers the first request, so that a replay need not pay for the rejected reply again.
            request = request_of(run.replies.scope, step_run.question(self.way), step_run.input)
        if request and call.reply:
            self._add_to_receipt(call)
            self._store(request, call.reply)
        return super().succeeded(call, output)

    def _store(self, request: bytes, reply: StoredReply) -> None:
        self.item.run.journal.put_call(request, self.step_run.asker, *reply, self._receipt.as_json())


async def replay_or_attempt(caller: PromptCaller) -> Outcome:
    step_run, item, replies = caller.step_run, caller.item, caller.item.run.replies
    # With `dedupe`, another row may have stored the reply since the scheduler looked.
    lookup = step_run.lookup if step_run.lookup and not replies.dedupes else step_run.look_up(caller.way)
    step_run.lookup = None
    while lookup.stored or lookup.request in replies.in_flight:
        step_run.give_back_permit()
        if not lookup.stored:
            await item.sleep(or_until=replies.in_flight[lookup.request])
        elif outcome := await _replay(caller, lookup.stored):
            return outcome
        elif replies.dedupes:
            replies.rejected.add(lookup.stored.id)
        else:
            break
        lookup = step_run.look_up(caller.way)
    if not (replies.dedupes and lookup.request):
        return await attempt_until_settled(caller)
    with replies.asking(lookup.request):
        outcome = await attempt_until_settled(caller)
        # The rows that wait for this reply read it from the checkpoint.
        await item.control.committed()
    return outcome


async def _replay(caller: PromptCaller, stored: StoredCall) -> Outcome | None:
    """Returns None if today's schema or `check` rejects the reply."""
    step_run, run, place = caller.step_run, caller.item.run, caller.way.place
    while True:
        call = caller.new_call(run.control.now())
        call.stored_reply = StoredReply(stored.text, stored.turn)
        try:
            output = await step_run.timed(call, caller.make(call))
            break
        except Failure as failure:
            if caller.rule_for(failure).then == "pause":
                # It is `check` that has met a usage limit, so the reply is judged again after the pause.
                if not isinstance(outcome := await recover(caller, caller.failed(call, failure)), Retry):
                    return outcome
            elif failure.type in REJECTED_TYPES:
                action = "ask afresh, as the stored reply no longer passes"
                step_run.note(EventKind.REPLAY, place.label, action, failure)
                return None
            else:
                return caller.give_up(failure)
    if stored.key == step_run.key or not run.replies.dedupes:
        run.journal.reuse_call(stored.id, step_run.asker)
    assert caller.way.prompt
    caller.item.count_replay(stored, caller.way.prompt.model.pricing)
    caller.count_attempt()
    return await open_doubt(caller, None) or Success(output, place.fallback_name)
