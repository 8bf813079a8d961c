"""One request that an agent has sent to the gateway, and the way back to that agent."""

import asyncio
from collections.abc import Iterable
from typing import Any, NamedTuple

from .. import jsontext
from ..errors import Failure
from .reply_events import events_of
from .wire import Json, Stream

# These say how a reply is delivered, or name a session. They do not shape it.
_NO_PART_OF_IDENTITY = {
    "stream",
    "stream_options",
    "metadata",
    "client_metadata",
    "user",
    "safety_identifier",
    "prompt_cache_key",
}
_TOKEN_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
# The lowest cap that Responses takes. Whoever sets one so low wants a label, and means it to be reached.
_TOKENS_OF_A_LABEL = 16


class WholeReply(NamedTuple):
    status: int
    body: bytes


class StreamEvents(NamedTuple):
    data: bytes
    is_last: bool


def error_reply(status: int, message: str) -> WholeReply:
    """In a form that both OpenAI's and Anthropic's SDKs read."""
    error = {"type": "invalid_request_error", "message": f"batchrun's gateway: {message}."}
    return WholeReply(status, jsontext.encode({"type": "error", "error": error}))


class Exchange:
    def __init__(self, protocol: str, request: Json, headers: dict[str, str]) -> None:
        self.protocol, self.request, self.headers = protocol, request, headers
        self.is_streamed = bool(request.get("stream"))
        # What is to be sent to the agent.
        self.parts: asyncio.Queue[WholeReply | StreamEvents] = asyncio.Queue()
        # The provider's latest reply, if it was a good one or an error.
        self.reply: Json | None = None
        self.error: WholeReply | None = None
        # What was wrong with the answer that the agent got: an error, or a reply that was cut off or refused.
        self.failure: Failure | None = None
        # The agent has hung up.
        self.is_dropped = False
        # The agent has had events of a stream that then failed, so no other reply can be sent to it.
        self.is_broken = False
        self._has_begun = False
        # The events that have come and have not been sent on.
        self._held: list[Json] = []
        options = request.get("stream_options")
        self._wants_usage = isinstance(options, dict) and bool(options.get("include_usage"))

    @property
    def identity(self) -> Json:
        """What two requests must share for one's reply to do for the other."""
        identity = {name: value for name, value in self.request.items() if name not in _NO_PART_OF_IDENTITY}
        if isinstance(items := identity.get("input"), list):
            identity["input"] = list(map(_without_own_id, items))
        return identity

    @property
    def asks_for_a_label(self) -> bool:
        caps = map(self.request.get, _TOKEN_CAPS)
        return any(isinstance(cap, int) and 0 < cap <= _TOKENS_OF_A_LABEL for cap in caps)

    @property
    def can_be_stored(self) -> bool:
        """Of a stream, only the first choice's message is put together."""
        return not self.is_streamed or (
            self.request.get("n") in (None, 1) and not self.request.get("logprobs")
        )

    def as_sent(self) -> Json:
        """A Chat stream counts its tokens only when asked to."""
        if self.protocol != "chat" or not self.is_streamed or self._wants_usage:
            return self.request
        options = self.request.get("stream_options")
        options = options if isinstance(options, dict) else {}
        return self.request | {"stream_options": options | {"include_usage": True}}

    def take_event(self, event: Json, *, may_send: bool) -> None:
        self._held.append(event)
        if may_send and not self.is_broken:
            self._has_begun = True
            self.parts.put_nowait(StreamEvents(self._framed(self._held), is_last=False))
            self._held = []

    def call_failed(self) -> None:
        self.is_broken, self._held = self._has_begun, []

    def send_reply(self, reply: Json) -> None:
        """Where its stream has begun, only the events that were held back are left to send."""
        if not self.is_streamed:
            self.parts.put_nowait(WholeReply(200, jsontext.encode(reply)))
            return
        events = self._held if self._has_begun else events_of(self.protocol, reply)
        ending = b"data: [DONE]\n\n" if self.protocol == "chat" else b""
        self.parts.put_nowait(StreamEvents(self._framed(events) + ending, is_last=True))

    def send_error(self, error: WholeReply) -> None:
        self.parts.put_nowait(error)

    def _framed(self, events: Iterable[Json]) -> bytes:
        if self.protocol != "chat":
            names = ((" ".join(str(event.get("type")).split()).encode(), event) for event in events)
            return b"".join(
                b"event: %s\ndata: %s\n\n" % (name, jsontext.encode(event)) for name, event in names
            )
        # An agent that has not asked for the usage does not expect its event, which has no choices.
        wanted = (
            event for event in events if self._wants_usage or event.get("choices") or not event.get("usage")
        )
        return b"".join(b"data: %s\n\n" % jsontext.encode(event) for event in wanted)


def _without_own_id(item: Any) -> Any:
    """Some agents give each message a random id. Only an item with no content is known by its id."""
    if isinstance(item, dict) and (item.get("content") or item.get("output")):
        return {name: value for name, value in item.items() if name != "id"}
    return item


class PassedOn(Stream):
    """Puts a stream together, and passes each event on to the agent as it comes."""

    def __init__(self, stream: Stream, exchange: Exchange) -> None:
        self._stream, self._exchange, self._has_progressed = stream, exchange, False

    def feed(self, event: Json) -> bool:
        is_progress = self._stream.feed(event)
        self.is_over, self.is_thinking = self._stream.is_over, self._stream.is_thinking
        self._has_progressed = self._has_progressed or is_progress
        # Before the first progress, the call can still be retried unseen. The last event waits until the
        # reply is stored, so that the agent builds on nothing that a kill could lose.
        self._exchange.take_event(event, may_send=self._has_progressed and not self.is_over)
        return is_progress

    def body(self) -> Json | None:
        return self._stream.body()
