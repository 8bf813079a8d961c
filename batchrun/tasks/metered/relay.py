"""A request from an agent, passed on to the job's provider as it is."""

import copy
import functools
import time
from collections.abc import Mapping
from typing import Any

from ... import jsontext
from ...errors import SETUP_TYPES, TRANSIENT_TYPES, Failure
from ...models.exchange import Exchange, PassedOn, WholeReply
from ...models.model import Model
from ...models.wire import Reply
from ...policy.classify import classify_reply
from ..call import Call
from ..task import Task


def read_unchanged(model: Model, body: Any, headers: Mapping[str, str]) -> Reply:
    """Reading mends a broken tool call in place, and the agent must get what the model wrote."""
    return model.read(copy.deepcopy(body), headers)


class RelayTask(Task):
    """Its step's `arguments` are the Exchange, which is left holding the reply."""

    def __init__(self, model: Model, *, idle_timeout: float, needs_price: bool) -> None:
        self._idle_timeout, self._needs_price = idle_timeout, needs_price
        self._speaking = [functools.lru_cache(32)(member.speaking) for member in model.members]

    def model_for(self, exchange: Exchange, member: int = 0) -> Model:
        """An agent may ask for any of the provider's models, in any protocol."""
        return self._speaking[member](exchange.protocol, str(exchange.request.get("model") or ""))

    async def run(self, call: Call) -> Any:
        exchange: Exchange = call.step.arguments
        model, exchange.error = self.model_for(exchange, call.member), None
        if self._needs_price and not model.pricing.is_known:
            call.reached = False
            raise Failure(
                "Fatal",
                f"the agent asks for {model.deployment.model!r}, whose price is unknown, so the budget "
                "cannot be kept. Give task.price, or have it use the job's model",
            )
        try:
            await self._post(call, model, exchange)
        except Failure:
            exchange.call_failed()
            raise
        return True

    async def _post(self, call: Call, model: Model, exchange: Exchange) -> None:
        wire, transport = model.wire, model.transport
        stream = PassedOn(wire.stream(), exchange) if exchange.is_streamed and wire.stream else None
        status, headers, body = await transport.post(
            exchange.as_sent(), stream, self._idle_timeout, transport.url_for(wire.path), exchange.headers
        )
        if status == 200:
            reply = read_unchanged(model, body, headers)
            call.usage, call.allowances = reply.usage, reply.allowances
            failure = reply.failure
            # What to make of a reply that was cut short or refused is for the agent to say.
            if not (failure and (failure.status or failure.type in TRANSIENT_TYPES | SETUP_TYPES)):
                exchange.reply = body
                return
        else:
            failure = classify_reply(status, headers, body, time.time())
        exchange.error = WholeReply(
            failure.status or 400, body if isinstance(body, bytes) else jsontext.encode(body)
        )
        raise failure
