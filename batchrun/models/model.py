"""One model at one address, whatever protocol it speaks. In a pool, one of them stands for all."""

import copy
import dataclasses
import enum
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import jsontext
from ..errors import Failure, UsageError
from ..job.task_settings import TaskSettings
from ..plugin_guard import guard_of
from ..policy.classify import classify_reply
from ..policy.rate_headers import allowances
from . import ollama
from .chat import Chat
from .credentials import Credentials
from .forms import Form, in_form, next_form
from .prices import Pricing, Service
from .providers import PROTOCOLS, find_deployment, leading_member, pool_members
from .transport import Response, Transport
from .wire import Json, Reply, Stream, ToolSpec, Wire


class _OllamaApi(enum.Enum):
    UNKNOWN = enum.auto()
    IN_USE = enum.auto()
    ABSENT = enum.auto()


class Model:
    def __init__(self, settings: TaskSettings, folder: Path, where: str) -> None:
        self._settings = settings
        # A call goes to the one of these that its permit names. Requests are built with this one's `wire`.
        self.members = [self]
        # In a pool, the member that its requests are built by, where that is another.
        self._leader: Model | None = None
        self.deployment = find_deployment(settings, where)
        self.pricing = Pricing(self.deployment, settings.price)
        self.offer([])
        self.credentials = Credentials(settings, self.wire, folder, where)
        self.transport = Transport(self.deployment.base_url, self.wire.path, self.credentials)
        self._ollama_api = _OllamaApi.UNKNOWN
        if not isinstance(self.wire, Chat):
            self._ollama_api = _OllamaApi.ABSENT
        elif self.deployment.provider_name == "ollama":
            self._ollama_api = _OllamaApi.IN_USE

    @classmethod
    def of(cls, settings: TaskSettings, folder: Path, where: str) -> Model:
        refuse_wasted_params(settings.params or {}, f"{where}.params")
        model = (cls._pool if settings.endpoints else cls)(settings, folder, where)
        _refuse_unsupported(settings, model.wire, where)
        return model

    @classmethod
    def _pool(cls, settings: TaskSettings, folder: Path, where: str) -> Model:
        written = enumerate(pool_members(settings, where))
        members = [cls(each, folder, f"{where}.endpoints.{number}") for number, each in written]
        leader = members[leading_member(settings)]
        leader.members = members
        for member in members:
            member._leader = None if member is leader else leader
        return leader

    def hide_keys_with(self, hide: Callable[[str], None]) -> None:
        for member in self.members:
            member.credentials.hide_with(hide)

    async def close(self) -> None:
        for member in self.members:
            await member.transport.close()

    def offer(self, tools: Sequence[ToolSpec]) -> None:
        for member in self.members:
            member._make_wire(tools)

    def _make_wire(self, tools: Sequence[ToolSpec]) -> None:
        settings = self._settings
        protocol = PROTOCOLS.load(self.deployment.protocol)
        if self.deployment.protocol not in PROTOCOLS.built_in and protocol.stream:
            protocol.stream = guard_of(protocol).subclass(protocol.stream, Stream)
        self.wire: Wire = protocol(self.deployment, settings.params or {}, settings.output, tools)
        self.form = Form()

    def with_settings(self, settings: TaskSettings) -> Model:
        """A copy, on the same connections, whose requests are built from these."""
        copies = list(map(copy.copy, self.members))
        leader = copies[self.members.index(self)]
        leader.members = copies
        for member in copies:
            member._settings, member._leader = settings, None if member is leader else leader
        leader.offer([])
        return leader

    def speaking(self, protocol: str, name: str) -> Model:
        """A copy that reads and prices the replies of this model, at the same provider, in this protocol."""
        other = copy.copy(self)
        other.deployment = dataclasses.replace(
            self.deployment, protocol=protocol, model=name or self.deployment.model
        )
        other.pricing = Pricing(other.deployment, self._settings.price)
        other._make_wire([])
        return other

    def as_sent(self, request: Json) -> Json:
        """The request in the form that the server is known to take. Raises Failure."""
        return in_form(self.wire, request, self.form)

    async def ask(self, request: Json, *, streamed: bool) -> Reply:
        form = known = self.form
        if self._leader and (theirs := self._leader.wire.body).keys() != self.wire.body.keys():
            # A provider's own address may want another name for a parameter than other servers do.
            request = {name: value for name, value in request.items() if name not in theirs} | self.wire.body
        if streamed:
            request = request | self.wire.stream_fields
        while True:
            status, headers, body = await self._post(in_form(self.wire, request, form), streamed)
            if status == 200 and not (isinstance(body, dict) and body.get("error")):
                # A form is kept only once it has worked, so one row's error cannot change it for the rest.
                if form is not known:
                    self.form = form._replace(second_guess=False)
                return self.read(body, headers)
            failure = classify_reply(status, headers, body, time.time())
            error = body.decode(errors="replace") if isinstance(body, bytes) else jsontext.as_text(body)
            if plainer := next_form(self.wire, request, form, failure, error):
                form = plainer
            elif status == 200:
                return self.read(body, headers)
            else:
                raise self._explained(failure)

    async def _post(self, request: Json, streamed: bool) -> Response:
        idle_timeout = self._settings.idle_timeout
        if self._ollama_api is _OllamaApi.IN_USE:
            if response := await ollama.post(self.transport, request, idle_timeout):
                return response
            self._ollama_api = _OllamaApi.ABSENT
        stream = self.wire.stream() if streamed and self.wire.stream else None
        response = await self.transport.post(request, stream, idle_timeout)
        if self._ollama_api is not _OllamaApi.ABSENT and ollama.is_from_ollama(response):
            # That answer may have been made from part of the prompt.
            self._ollama_api = _OllamaApi.IN_USE
            if checked := await ollama.post(self.transport, request, idle_timeout):
                return checked
            self._ollama_api = _OllamaApi.ABSENT
        return response

    def _explained(self, failure: Failure) -> Failure:
        written, deployment = self._settings.model, self.deployment
        if failure.type == "ModelNotFound" and deployment.provider_name and self._settings.base_url:
            failure.message = (
                f"{failure.message.rstrip('.')}. The name was sent as {deployment.model!r}. "
                f"If this server calls it {written!r}, write `model: {deployment.provider_name}/{written}`"
            )
        return failure

    def read_batched(self, status: int, body: Any) -> Reply:
        if status != 200:
            raise classify_reply(status, {}, body, time.time())
        return self.read(body, {}, is_batched=True)

    def read(self, body: Any, headers: Mapping[str, str], *, is_batched: bool = False) -> Reply:
        wire, reply = self.wire, Reply(allowances=allowances(headers, time.time()))
        try:
            if counted := body.get(wire.usage_field):
                usage = reply.usage = wire.usage(counted, body)
                usage.tier = str(body.get("service_tier") or "")
                # A plug-in's protocol may count in any form.
                if isinstance(counted, dict):
                    usage.speed = str(counted.get("speed") or "")
                if self.pricing.has_prices or usage.billed is not None:
                    usage.cost = self.pricing.cost(usage, Service(usage.tier, usage.speed, is_batched))
            if not body.get("error") and wire.read(body, reply):
                return reply
        except Failure as failure:
            reply.failure = failure
            return reply
        except AttributeError, LookupError, TypeError, ValueError:
            pass
        reply.failure = classify_reply(200, headers, body, time.time())
        return reply


def _refuse_unsupported(settings: TaskSettings, wire: Wire, where: str) -> None:
    name = wire.deployment.protocol
    if settings.stream and not wire.stream:
        raise UsageError(f"{where}.stream is set, but the protocol {name!r} has no streaming. Remove it.")
    if settings.via == "batch" and not wire.batch_api:
        raise UsageError(f"{where}.via is batch, but the protocol {name!r} has no batch API. Remove it.")


def refuse_wasted_params(params: Json, where: str) -> None:
    """Only the text of one answer is kept, so nothing more may be asked for."""
    for name, value in params.items():
        if name in ("n", "candidate_count", "num_return_sequences") and value not in (None, 1):
            raise UsageError(
                f"{where}.{name} is {value!r}, but a row keeps one answer, and all would be paid for. "
                "Remove it, and repeat the row to get several."
            )
        asks_for_odds = name.endswith("logprobs") or (name == "include" and "logprobs" in str(value))
        if value and (asks_for_odds or name == "audio"):
            raise UsageError(
                f"{where}.{name} is {value!r}, but only a reply's text is kept. "
                "Remove it, or call the model from a `python` task."
            )
