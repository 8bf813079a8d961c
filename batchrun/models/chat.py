"""The Chat Completions protocol."""

from collections.abc import Sequence
from typing import Any, ClassVar

from .. import jsontext
from ..policy.classify import ENDINGS
from .prices import Usage
from .schemas import is_strict
from .wire import (
    Attachment,
    Json,
    Reply,
    Stream,
    ToolCall,
    ToolResult,
    ToolSpec,
    Wire,
    answer_text,
    count,
    refusal,
)

_BROKEN_OFF = {*ENDINGS, "error", "insufficient_system_resource", "aborted", "abort"}
# A stream sends these in pieces, and repeats or replaces anything else.
_JOINED = {"content", "refusal", "reasoning", "reasoning_content", "arguments", "text", "summary"}


class _Pieces(list[str]):
    """Joined once at the end, as adding to a long string again and again is quadratic."""


def _merge(whole: Json, delta: Json) -> bool:
    """Returns whether the delta added anything."""
    added = False
    for name, value in delta.items():
        if name == "tool_calls" or (name == "reasoning_details" and value):
            for entry in value or ():
                added |= _merge(_slot(whole.setdefault(name, []), entry), entry)
        elif isinstance(value, dict):
            whole[name] = whole.get(name) or {}
            added |= _merge(whole[name], value)
        elif name in _JOINED and isinstance(value, str):
            whole[name] = whole.get(name) or _Pieces()
            whole[name].append(value)
            added |= bool(value)
        elif value or name not in whole:
            added |= bool(value) and whole.get(name) != value
            whole[name] = value
    return added


def _slot(entries: list[Json], delta: Json) -> Json:
    """The entry that a delta goes on with. Gemini gives no index, or the same one to every call."""
    for entry in reversed(entries):
        if entry.get("index") == delta.get("index"):
            names_another = "index" not in delta and (delta.get("function") or {}).get("name")
            differs = any(entry.get(k) and delta.get(k) and entry[k] != delta[k] for k in ("id", "type"))
            if not (names_another or differs):
                return entry
            break
    entries.append({})
    return entries[-1]


def _joined(value: Any) -> Any:
    if isinstance(value, _Pieces):
        return "".join(value)
    if isinstance(value, dict):
        return {name: _joined(entry) for name, entry in value.items()}
    return list(map(_joined, value)) if isinstance(value, list) else value


class _ChatStream(Stream):
    def __init__(self) -> None:
        self._message: Json = {"role": "assistant", "content": None}
        self._choice: Json = {}
        self._body: Json = {}

    def feed(self, event: Json) -> bool:
        self._body |= {name: event[name] for name in ("usage", "error", "service_tier") if event.get(name)}
        self.is_over = "error" in self._body
        choice = (event.get("choices") or [{}])[0]
        ending = {name: choice[name] for name in ("finish_reason", "error") if choice.get(name)}
        return _merge(self._message, choice.get("delta") or {}) | _merge(self._choice, ending)

    def body(self) -> Json | None:
        if not (self._choice or self.is_over):
            return None
        message = _joined(self._message)
        for call in message.get("tool_calls", ()):
            call.pop("index", None)
            call.setdefault("type", "function")
        if not message.get("tool_calls"):
            message.pop("tool_calls", None)
        return {**self._body, "choices": [{**self._choice, "message": message}]}


class Chat(Wire):
    path = "/chat/completions"
    stream = _ChatStream
    stream_fields: ClassVar[Json] = {"stream": True, "stream_options": {"include_usage": True}}

    def token_cap(self, written: str) -> str:
        # Providers reject, or silently drop, the other name. An unknown server gets what the job says.
        endpoint, cap = self.endpoint, self.endpoint.provider.token_cap
        is_known = endpoint.provider_name and (
            endpoint.base_url == endpoint.provider.base_url or cap == "max_tokens"
        )
        return cap if is_known or written == "max_output_tokens" else written

    def hold_to(self, schema: Json) -> bool:
        is_object, support = schema.get("type") == "object", self.endpoint.provider.schemas
        if support == "object" and is_object:
            self.body["response_format"] = {"type": "json_object"}
        elif support == "grammar" or is_object:
            wanted = {"name": "output", "schema": schema, "strict": is_strict(schema)}
            self.body["response_format"] = {"type": "json_schema", "json_schema": wanted}
        return is_object

    def tool(self, spec: ToolSpec) -> Json:
        return {"type": "function", "function": spec._asdict()}

    def attachment(self, attachment: Attachment) -> Json:
        if attachment.is_pdf:
            return {"type": "file", "file": {"filename": attachment.name, "file_data": attachment.address}}
        return {"type": "image_url", "image_url": {"url": attachment.address}}

    def results(self, results: Sequence[ToolResult]) -> list[Json]:
        return [
            {"role": "tool", "tool_call_id": result.call_id, "content": result.text} for result in results
        ]

    def request(self, system: str, messages: list[Json], *, shares_system: bool) -> Json:
        return {
            **self.body,
            "messages": [{"role": "system", "content": system}, *messages] if system else messages,
        }

    def usage(self, usage: Json) -> Usage:
        prompt, output = count(usage, "prompt_tokens"), count(usage, "completion_tokens")
        details, billed = usage.get("prompt_tokens_details"), usage.get("cost")
        return Usage(
            prompt,
            # Gemini bills its thinking, but counts it only in the total.
            max(output, count(usage, "total_tokens") - prompt),
            count(details, "cached_tokens") or count(usage, "prompt_cache_hit_tokens"),
            count(details, "cache_write_tokens"),
            billed
            if self.endpoint.provider_name == "openrouter" and isinstance(billed, int | float)
            else None,
        )

    def read(self, body: Json, reply: Reply) -> bool:
        choice = body["choices"][0]
        if choice.get("finish_reason") in _BROKEN_OFF or choice.get("error"):
            return False
        message = choice["message"]
        reply.text, reply.messages = self.text_of([message]), [message]
        if message.get("refusal"):
            reply.failure = refusal(message["refusal"])
        elif calls := message.get("tool_calls"):
            reply.calls = [_call(call, number) for number, call in enumerate(calls)]
        return True

    def text_of(self, messages: Sequence[Json]) -> str:
        content = messages[0].get("content")
        if isinstance(content, list):
            content = "".join(part["text"] for part in content if part.get("type") == "text")
        return answer_text(content or "")


def _call(call: Json, number: int) -> ToolCall:
    """Mends only what a server would refuse to be sent back."""
    function = call["function"]
    call["id"] = call.get("id") or f"call_{jsontext.digest([function, number])}"
    arguments = jsontext.as_text(function.get("arguments"))
    try:
        jsontext.loads(arguments)
    except (ValueError, RecursionError):
        function["arguments"] = "{}"
    return ToolCall(call["id"], str(function["name"]), arguments)
