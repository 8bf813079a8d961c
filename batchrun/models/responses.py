"""OpenAI's Responses protocol, with nothing kept on the server."""

from collections.abc import Sequence
from typing import Any, ClassVar

from .prices import Usage
from .schemas import strict_formats
from .wire import (
    Attachment,
    Json,
    Reply,
    Stream,
    ToolCall,
    ToolResult,
    ToolSpec,
    Wire,
    count,
    refusal,
)


class _ResponseStream(Stream):
    """The last event holds the whole response."""

    _body: Json | None = None

    def feed(self, event: Json) -> bool:
        kind = str(event.get("type"))
        if kind in ("response.completed", "response.incomplete", "response.failed"):
            self._body = event["response"]
        elif kind == "error" or event.get("error"):
            self._body = {"error": event.get("error") or event}
        elif kind in ("response.output_item.added", "response.output_item.done"):
            self.is_thinking = kind.endswith(".added") and event.get("item", {}).get("type") == "reasoning"
        self.is_over = self._body is not None
        return bool(event.get("delta")) or kind.endswith((".added", ".done"))

    def body(self) -> Json | None:
        return self._body


class Responses(Wire):
    path = "/responses"
    stream = _ResponseStream
    conversation = "input"
    format_section = "text"
    batch_api = "openai"
    logprob_fields: ClassVar[Json] = {"include": ["message.output_text.logprobs"]}

    def token_cap(self, written: str) -> str:
        return "max_output_tokens"

    def set_param(self, name: str, value: Any) -> None:
        # A job that gains a tool changes protocol, and its parameters should still hold.
        moved = {
            "reasoning_effort": ("reasoning", {"effort": value}),
            "verbosity": ("text", {"verbosity": value}),
        }
        super().set_param(*moved.get(name, (name, value)))

    def hold_to(self, schema: Json) -> bool:
        if is_object := schema.get("type") == "object":
            known, sent = strict_formats(schema)
            self.body["text"] = {"format": {"type": "json_schema", **known}}
            # JSON mode is no step here: it is refused unless the input itself mentions JSON.
            self.formats = [{"type": "json_schema", **sent}, None]
        return is_object

    def with_instruction(self, request: Json, text: str) -> Json:
        return request | {"instructions": f"{request.get('instructions', '')}\n\n{text}".lstrip()}

    def image_address(self, part: Json) -> str | None:
        return part.get("image_url")

    def tool(self, spec: ToolSpec) -> Json:
        # Left unsaid, strict mode would make every optional argument required.
        return {"type": "function", **spec._asdict(), "strict": False}

    def text_part(self, text: str) -> Json:
        return {"type": "input_text", "text": text}

    def attachment(self, attachment: Attachment) -> Json:
        if not attachment.is_pdf:
            return {"type": "input_image", "image_url": attachment.address, "detail": "auto"}
        if attachment.url:
            return {"type": "input_file", "file_url": attachment.url}
        return {"type": "input_file", "filename": attachment.name, "file_data": attachment.address}

    def results(self, results: Sequence[ToolResult]) -> list[Json]:
        return [
            {"type": "function_call_output", "call_id": result.call_id, "output": result.text}
            for result in results
        ]

    def request(self, system: str, messages: list[Json], *, shares_system: bool) -> Json:
        body = {"store": False, "include": ["reasoning.encrypted_content"], **self.body, "input": messages}
        return body | {"instructions": system} if system else body

    def usage(self, usage: Json, body: Json) -> Usage:
        kinds = [item.get("type") for item in body.get("output") or ()]
        details = usage.get("input_tokens_details")
        return Usage(
            count(usage, "input_tokens"),
            count(usage, "output_tokens"),
            count(details, "cached_tokens"),
            count(details, "cache_write_tokens"),
            web_searches=kinds.count("web_search_call"),
            file_searches=kinds.count("file_search_call"),
        )

    def read(self, body: Json, reply: Reply) -> bool:
        if body["status"] != "completed":
            return False
        items = reply.messages = body["output"]
        reply.text = self.text_of(items)
        reply.logprobs = [token for part in _answer_parts(items) for token in part.get("logprobs") or ()]
        refusals = (refusal(part["refusal"]) for part in _answer_parts(items) if part["type"] == "refusal")
        reply.failure = next(refusals, None)
        reply.calls = [
            ToolCall(item["call_id"], item["name"], item["arguments"])
            for item in items
            if item["type"] == "function_call"
        ]
        return True

    def text_of(self, messages: Sequence[Json]) -> str:
        parts = _answer_parts(messages)
        return "".join(part["text"] for part in parts if part["type"] == "output_text")


def _answer_parts(items: Sequence[Json]) -> list[Json]:
    said = [item for item in items if item["type"] == "message"]
    # What a model says on the way is no part of its answer.
    said = [item for item in said if item.get("phase") != "commentary"] or said
    return [part for item in said for part in item["content"]]
