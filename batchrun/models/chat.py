"""The Chat Completions protocol."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar

from .. import jsontext
from ..errors import Failure
from ..policy.classify import ENDINGS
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
    replaced,
)

# Any other ending is a failure. Some servers name none.
_WHOLE = {
    *("", "stop", "stop_sequence", "eos", "eos_token", "end", "end_turn", "complete", "completed"),
    *("tool_calls", "tool_call", "tool_use", "function_call"),
}
_FILTERED = re.compile("filter|safety|recitation|blocklist|prohibited|spii|sensitive|guardrail|moderat")
_JSON_MODE = {"type": "json_object"}
_KEPT_FROM_EVENTS = ("id", "created", "model", "usage", "error", "service_tier", "system_fingerprint")
# A stream sends these in pieces, and repeats or replaces anything else.
_JOINED = {"content", "refusal", "reasoning", "reasoning_content", "arguments", "input", "text", "summary"}


class _Pieces(list[str]):
    """Joined once at the end, as adding to a long string again and again is quadratic."""


def _merge(whole: Json, delta: Json) -> bool:
    """Returns whether the delta added anything."""
    additions = []
    for name, value in delta.items():
        if name == "tool_calls" or (name == "reasoning_details" and value):
            for entry in value or ():
                additions.append(_merge(_slot(whole.setdefault(name, []), entry), entry))
        elif isinstance(value, dict):
            whole[name] = whole.get(name) or {}
            additions.append(_merge(whole[name], value))
        elif name in _JOINED and isinstance(value, str):
            whole[name] = whole.get(name) or _Pieces()
            whole[name].append(value)
            additions.append(bool(value))
        elif value or name not in whole:
            additions.append(bool(value) and whole.get(name) != value)
            whole[name] = value
    return any(additions)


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


class ChatStream(Stream):
    def __init__(self) -> None:
        self._message: Json = {"role": "assistant", "content": None}
        self._choice: Json = {}
        self._body: Json = {}
        # Mistral sends content as a list of parts while it reasons, and then as text.
        self._other_parts: list[Json] = []

    def feed(self, event: Json) -> bool:
        self._body |= {name: event[name] for name in _KEPT_FROM_EVENTS if event.get(name)}
        self.is_over = "error" in self._body
        choice = (event.get("choices") or [{}])[0]
        ending = {
            name: choice[name]
            for name in ("finish_reason", "native_finish_reason", "error")
            if choice.get(name)
        }
        delta = choice.get("delta") or {}
        parts = delta.get("content")
        if has_parts := isinstance(parts, list) and bool(parts):
            self._keep_other_parts(delta["content"])
            delta = delta | {"content": _text_in(delta["content"])}
        return any([_merge(self._message, delta), _merge(self._choice, ending), has_parts])

    def _keep_other_parts(self, parts: list[Json]) -> None:
        for part in parts:
            match self._other_parts[-1:], part:
                case [{"thinking": list(earlier)}], {"thinking": list(more)}:
                    earlier += more
                case _ if part.get("type") != "text":
                    self._other_parts.append(part)

    def body(self) -> Json | None:
        if not (self._choice or self.is_over):
            return None
        message = _joined(self._message)
        if self._other_parts:
            message["content"] = [*self._other_parts, {"type": "text", "text": message["content"] or ""}]
        for call in message.get("tool_calls", ()):
            call.pop("index", None)
            call.setdefault("type", "function")
        if not message.get("tool_calls"):
            message.pop("tool_calls", None)
        return {**self._body, "choices": [{**self._choice, "message": message}]}


class Chat(Wire):
    path = "/chat/completions"
    stream = ChatStream
    batch_api = "openai"
    stream_fields: ClassVar[Json] = {"stream": True, "stream_options": {"include_usage": True}}
    logprob_fields: ClassVar[Json] = {"logprobs": True}

    def token_cap(self, written: str) -> str:
        # Providers reject, or silently drop, the other name. An unknown server gets what the job says.
        deployment, cap = self.deployment, self.deployment.provider.token_cap
        is_known = deployment.provider_name and (
            deployment.base_url == deployment.provider.base_url or cap == "max_tokens"
        )
        return cap if is_known or written == "max_output_tokens" else written

    def hold_to(self, schema: Json) -> bool:
        is_object, support = schema.get("type") == "object", self.deployment.provider.schemas
        if support == "object" and is_object:
            self.body["response_format"] = _JSON_MODE
            self.formats = [_JSON_MODE, None]
        elif support == "grammar" or is_object:
            known, sent = strict_formats(schema)
            self.body["response_format"] = {"type": "json_schema", "json_schema": known}
            plainer = [_JSON_MODE, None] if is_object else [None]
            self.formats = [{"type": "json_schema", "json_schema": sent}, *plainer]
        return is_object

    def names_format(self, params: Json) -> bool:
        return "response_format" in params

    def with_format(self, request: Json, wanted: Json | None) -> Json:
        return replaced(request, "response_format", wanted)

    def with_instruction(self, request: Json, text: str) -> Json:
        messages = request["messages"]
        if messages[0]["role"] == "system":
            text, messages = f"{messages[0]['content']}\n\n{text}", messages[1:]
        return request | {"messages": [{"role": "system", "content": text}, *messages]}

    def image_address(self, part: Json) -> str | None:
        return part["image_url"]["url"] if part["type"] == "image_url" else None

    @property
    def takes_pdf_addresses(self) -> bool:
        return self.deployment.is_served_by("openrouter")

    def fit_part(self, part: Json) -> Json:
        if part["type"] != "file":
            return part
        address = part["file"]["file_data"]
        if self.deployment.is_served_by("gemini"):
            return {"type": "image_url", "image_url": {"url": address}}
        if address.startswith("data:") or self.takes_pdf_addresses:
            return part
        raise Failure(
            "BadRow",
            f"Chat Completions takes no PDF by its web address, such as {address.partition('?')[0]}; "
            "attach it as a file, or set `protocol: responses`",
            unsent=True,
        )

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

    def usage(self, usage: Json, body: Json) -> Usage:
        prompt, output = count(usage, "prompt_tokens"), count(usage, "completion_tokens")
        details = usage.get("prompt_tokens_details")
        return Usage(
            prompt,
            # Gemini bills its thinking, but counts it only in the total.
            max(output, count(usage, "total_tokens") - prompt),
            count(details, "cached_tokens") or count(usage, "prompt_cache_hit_tokens"),
            count(details, "cache_write_tokens"),
            # A reply does not count its searches, and a call that asks for them is charged for one.
            web_searches=1 if "web_search_options" in self.body else 0,
            billed=_billed(usage) if "cost" in usage and self.deployment.is_served_by("openrouter") else None,
        )

    def read(self, body: Json, reply: Reply) -> bool:
        choice = body["choices"][0]
        if choice.get("error"):
            return False
        # OpenRouter may report a plain stop, and pass on the provider's own word beside it.
        ending, native = choice.get("finish_reason") or "", choice.get("native_finish_reason")
        if native or ending != "stop":
            reply.failure = _known_bad_ending(ending) or _known_bad_ending(native or "")
            if reply.failure or ending.lower() not in _WHOLE:
                return reply.failure is not None
        message = choice["message"]
        reply.text, reply.messages = self.text_of([message]), [message]
        reply.logprobs = choice.get("logprobs")
        if message.get("refusal"):
            reply.failure = refusal(message["refusal"])
        elif calls := message.get("tool_calls"):
            reply.calls = [_call(call, number) for number, call in enumerate(calls)]
        return True

    def text_of(self, messages: Sequence[Json]) -> str:
        content = messages[0].get("content")
        return _text_in(content) if isinstance(content, list) else (content or "").strip()


def _text_in(parts: list[Json]) -> str:
    return "".join(part["text"] for part in parts if part.get("type") == "text")


def _known_bad_ending(ending: str) -> Failure | None:
    word = ending.lower()
    if word in _WHOLE:
        return None
    kind = "Refused" if _FILTERED.search(word) else ENDINGS.get(word)
    return Failure(kind, f"the reply ended with {ending}") if kind else None


def _billed(usage: Json) -> float | None:
    """With one's own provider key, OpenRouter's `cost` is only its fee, and the provider bills the rest."""
    match usage:
        case {
            "cost": int(fee) | float(fee),
            "cost_details": {"upstream_inference_cost": int(rest) | float(rest)},
        }:
            # Without one's own key, the second figure only repeats the first.
            return fee + rest if usage.get("is_byok", fee != rest) else fee
        case {"cost": int(cost) | float(cost)} if not usage.get("is_byok"):
            return cost
    return None


def _call(call: Json, number: int) -> ToolCall:
    """Mends only what a server would refuse to be sent back."""
    if call.get("type") == "custom":
        # Only an agent behind the gateway offers such a tool, which takes free text.
        return ToolCall(call["id"], call["custom"]["name"], call["custom"]["input"])
    function = call["function"]
    call["id"] = call.get("id") or f"call_{jsontext.digest([function, number])}"
    arguments = jsontext.as_text(function.get("arguments"))
    try:
        jsontext.loads(arguments)
    except ValueError, RecursionError:
        function["arguments"] = "{}"
    return ToolCall(call["id"], str(function["name"]), arguments)
