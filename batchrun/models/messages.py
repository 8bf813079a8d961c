"""Anthropic's Messages protocol."""

from collections import defaultdict
from collections.abc import Sequence
from typing import ClassVar

from .. import jsontext
from .prices import Usage
from .schemas import without_bounds
from .wire import Attachment, Json, Reply, Stream, ToolCall, ToolResult, ToolSpec, Wire, count

# The protocol needs a cap, and thinking counts towards it.
TOKEN_CAP = 16_000
_WHOLE = ("end_turn", "stop_sequence", "tool_use")
_CACHED = {"cache_control": {"type": "ephemeral"}}


class _MessageStream(Stream):
    def __init__(self) -> None:
        self._body: Json = {"usage": {}}
        self._blocks: dict[int, Json] = {}
        self._pieces: defaultdict[tuple[int, str], list[str]] = defaultdict(list)

    def feed(self, event: Json) -> bool:
        match event.get("type"):
            case "message_start":
                # These are copies, as the event may still be passed on to an agent.
                self._body |= event["message"] | {"usage": dict(event["message"].get("usage", {}))}
            case "content_block_start":
                self._blocks[event["index"]] = dict(event["content_block"])
                self.is_thinking = event["content_block"].get("type") in ("thinking", "redacted_thinking")
            case "content_block_stop":
                self.is_thinking = False
            case "content_block_delta" if citation := event["delta"].get("citation"):
                block = self._blocks[event["index"]]
                block["citations"] = [*(block.get("citations") or ()), citation]
            case "content_block_delta":
                delta = {name: piece for name, piece in event["delta"].items() if isinstance(piece, str)}
                for name in delta.keys() - {"type"}:
                    self._pieces[event["index"], name].append(delta[name])
                return any(piece for name, piece in delta.items() if name != "type")
            case "message_delta":
                self._body |= event["delta"]
                self._body["usage"] |= {
                    name: n for name, n in event.get("usage", {}).items() if n is not None
                }
            case "message_stop":
                self.is_over = True
            case "error":
                self._body["error"], self.is_over = event["error"], True
            case _:
                return False
        return True

    def body(self) -> Json | None:
        if not self.is_over:
            return None
        if "error" in self._body:
            return self._body
        for (index, name), pieces in self._pieces.items():
            block, text = self._blocks[index], "".join(pieces)
            if name != "partial_json":
                block[name] = (block.get(name) or "") + text
            elif text and self._body.get("stop_reason") in _WHOLE:
                block["input"] = jsontext.loads_reply(text.encode())
        return {**self._body, "content": list(self._blocks.values())}


class Messages(Wire):
    path = "/v1/messages"
    stream = _MessageStream
    format_section = "output_config"
    batch_api = "anthropic"
    key_header = "x-api-key"
    # Later versions refuse `temperature` on every model.
    headers: ClassVar[dict[str, str]] = {"anthropic-version": "2023-06-01"}

    @property
    def shows_schema(self) -> bool:
        # Anthropic refuses to go on with a conversation whose system prompt has changed. So nothing is added
        # to one that may be half done, even behind a gateway.
        return self.deployment.provider.shows_schema

    def token_cap(self, written: str) -> str:
        return "max_tokens"

    def hold_to(self, schema: Json) -> bool:
        sent = without_bounds(schema) if schema.get("type") == "object" else None
        if sent:
            self.body["output_config"] = {"format": {"type": "json_schema", "schema": sent}}
            self.formats = [self.body["output_config"]["format"], None]
        # Other servers that speak this protocol may ignore the format.
        return sent == schema and self.deployment.provider_name == "anthropic"

    def with_instruction(self, request: Json, text: str) -> Json:
        return request | {"system": [*request.get("system", ()), self.text_part(text)]}

    def image_address(self, part: Json) -> str | None:
        return part["source"].get("url") if part["type"] == "image" else None

    def tool(self, spec: ToolSpec) -> Json:
        return {"name": spec.name, "description": spec.description, "input_schema": spec.parameters}

    def attachment(self, attachment: Attachment) -> Json:
        inline = {"type": "base64", "media_type": attachment.media_type, "data": attachment.data}
        source = {"type": "url", "url": attachment.url} if attachment.url else inline
        return {"type": "document" if attachment.is_pdf else "image", "source": source}

    def results(self, results: Sequence[ToolResult]) -> list[Json]:
        blocks = [
            {
                "type": "tool_result",
                "tool_use_id": result.call_id,
                "content": result.text,
                "is_error": result.is_error,
            }
            for result in results
        ]
        return [{"role": "user", "content": blocks}]

    def request(self, system: str, messages: list[Json], *, shares_system: bool) -> Json:
        body = {"max_tokens": TOKEN_CAP, **self.body, "messages": messages}
        # Writing to the cache costs extra, so only what will be read again is marked.
        if system:
            body["system"] = [{"type": "text", "text": system, **(_CACHED if shares_system else {})}]
        if tools := body.get("tools"):
            if not (system and shares_system):
                body["tools"] = [*tools[:-1], tools[-1] | _CACHED]
            if len(messages) > 1:
                body = _CACHED | body
        return body

    def usage(self, usage: Json, body: Json) -> Usage:
        read, written = count(usage, "cache_read_input_tokens"), count(usage, "cache_creation_input_tokens")
        return Usage(
            count(usage, "input_tokens") + read + written,
            count(usage, "output_tokens"),
            read,
            written,
            cache_written_for_an_hour=count(usage.get("cache_creation"), "ephemeral_1h_input_tokens"),
            web_searches=count(usage.get("server_tool_use"), "web_search_requests"),
        )

    def read(self, body: Json, reply: Reply) -> bool:
        if body["stop_reason"] not in _WHOLE:
            return False
        blocks = body["content"]
        reply.messages = [{"role": "assistant", "content": blocks}]
        reply.text = self.text_of(reply.messages)
        reply.calls = [
            ToolCall(block["id"], block["name"], jsontext.dumps(block["input"]))
            for block in blocks
            if block["type"] == "tool_use"
        ]
        return True

    def text_of(self, messages: Sequence[Json]) -> str:
        return "".join(block["text"] for block in messages[0]["content"] if block["type"] == "text")
