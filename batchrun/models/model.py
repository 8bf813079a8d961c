"""One model at one address, whatever protocol it speaks."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from ..job.settings import TaskSettings
from ..policy.classify import classify_reply
from ..policy.headers import allowances
from .chat import Chat
from .messages import Messages
from .prices import BATCH_RATE, Pricing
from .providers import find_endpoint
from .responses import Responses
from .transport import Transport
from .wire import Json, Reply, ToolSpec, Wire

WIRES: dict[str, type[Wire]] = {"chat": Chat, "messages": Messages, "responses": Responses}


class Model:
    def __init__(self, settings: TaskSettings, where: str) -> None:
        self._settings = settings
        self.endpoint = find_endpoint(settings, where)
        self.pricing = Pricing(self.endpoint, settings.price)
        self.offer([])
        self.transport = Transport(
            self.endpoint.base_url, self.wire.path, self.wire.headers(self.endpoint.key())
        )

    def offer(self, tools: Sequence[ToolSpec]) -> None:
        settings = self._settings
        self.wire = WIRES[self.endpoint.protocol](
            self.endpoint, settings.params or {}, settings.output, tools
        )

    async def ask(self, request: Json, *, streamed: bool) -> Reply:
        wire = self.wire
        body, headers = await (
            self.transport.post(request | wire.stream_fields, wire.stream(), self._settings.idle_timeout)
            if streamed
            else self.transport.post(request)
        )
        return self.read(body, headers)

    def read_batched(self, status: int, body: Any) -> Reply:
        if status != 200:
            raise classify_reply(status, {}, body, time.time())
        reply = self.read(body, {})
        if reply.usage and reply.usage.cost:
            reply.usage.cost *= BATCH_RATE
        return reply

    def read(self, body: Any, headers: Mapping[str, str]) -> Reply:
        wire, reply = self.wire, Reply(allowances=allowances(headers, time.time()))
        try:
            if counted := body.get("usage"):
                usage = reply.usage = wire.usage(counted)
                if usage.cost is None:
                    usage.cost = self.pricing.cost(usage, body.get("service_tier"), counted.get("speed"))
            if not body.get("error") and wire.read(body, reply):
                return reply
        except (AttributeError, LookupError, TypeError, ValueError):
            pass
        reply.failure = classify_reply(200, headers, body, time.time())
        return reply
