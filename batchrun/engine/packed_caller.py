"""One row at a route whose requests are shared. It is the packer's `Sharer`."""

import random
from collections.abc import Mapping
from typing import TYPE_CHECKING

from .. import jsontext
from ..errors import SETUP_TYPES, Failure
from ..limits.pacer import Permit
from ..models.prices import Usage
from ..policy.rules import suggests_outage
from ..tasks.call import Call, StoredReply
from ..tasks.packer import Share, Terms
from .failed_call import FailedCall
from .replay import PromptCaller

if TYPE_CHECKING:
    from ..models.wire import Reply


class PackedCaller(PromptCaller):
    # Of its latest request.
    _share: Share | None = None

    async def _next_call(self) -> Call:
        """The request has ended by the time that this returns, and the call only judges the row's share."""
        if self.item.batch_reply:
            return await super()._next_call()
        assert self.way.prompt
        request, self._text = self.way.prompt.request(self.step_run.row(), self.step_run.outputs)
        call = await super()._next_call()
        assert self._share
        call.request, call.share, call.rejected = request, self._share.result, None
        return call

    async def _ask_for_permit(
        self, *, is_evidence: bool, waits_out_outage: bool, failed_at: Mapping[int, float]
    ) -> Permit:
        route, terms = self.way, Terms(is_evidence, waits_out_outage, failed_at)
        assert route.packer
        is_suspect = self._share is not None and self._share.is_suspect
        self._share = await route.packer.join(
            self, self._text, terms, route.endpoint, self.item.control, alone=is_suspect
        )
        return self._share.permit

    async def make(self, call: Call) -> jsontext.Stored:
        """The task has judged the vector. It is printed only for code that reads it, as that is slow."""
        output: jsontext.Stored = await self.way.task.run(call)
        if self.way.check:
            await self.way.check.apply(call, jsontext.of_stored(output))
        return output

    def _store(self, request: bytes, reply: StoredReply) -> None:
        assert reply.text
        self.item.run.journal.put_vector(request, self.step_run.asker, reply.text, self._receipt.as_json())

    def _is_probe(self, permit: Permit | None) -> bool:
        return self._share is not None and self._share.was_probe

    def _end_call(
        self, call: Call, failure: Failure | None, may_be_outage: bool, *, is_limit: bool = False
    ) -> None:
        if call.batch_reply:
            super()._end_call(call, failure, may_be_outage)
            return
        self._permit = None
        self.item.unrecorded_seconds += self.item.control.now() - call.started
        self.item.model_calls += 1

    # The rows of a failed request wait alike, so that they come back together and share one again.

    def failed(self, call: Call, failure: Failure) -> FailedCall:
        failed = super().failed(call, failure)
        return failed._replace(ended=self._share.ended) if self._share else failed

    def chance(self) -> float:
        return random.Random(self._share.ended).random() if self._share else super().chance()

    # For the packer

    def charge(self, usage: Usage) -> None:
        self._receipt.add(usage, None)
        self.item.charge(usage)

    def may_be_one_rows_fault(self, failure: Failure) -> bool:
        if failure.unsent or failure.type in SETUP_TYPES | {"RateLimit"}:
            return False
        is_down = self.way.endpoint.pacer.silence.says_down(failure)
        return not is_down and self.rule_for(failure).then not in ("pause", "stop")

    def count_request(self, reply: Reply | None, failure: Failure | None) -> None:
        self.item.run.meter.count_call(reply.usage if reply else None, failure)

    def release(self, permit: Permit, reply: Reply | None, failure: Failure | None) -> None:
        may_be_outage = is_limit = False
        if failure:
            rule = self.rule_for(failure)
            may_be_outage, is_limit = suggests_outage(failure, rule), rule.then == "pause"
        if reply:
            self._observe(permit, reply.usage, reply.allowances)
        self._release(permit, failure, may_be_outage, is_limit=is_limit)
        self.item.control.wake()
