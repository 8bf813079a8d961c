"""One model turn as each protocol sends it, whole and streamed. The official SDKs check these."""

import json
import math
import re
from dataclasses import dataclass, field

PROTOCOLS = ("chat", "messages", "responses")


@dataclass
class Say:
    text: str = ""
    # Each is a name and its arguments; text stands for arguments that are not JSON.
    calls: list = field(default_factory=list)
    thought: str = ""
    is_cut: bool = False
    # Of the input, the output, and the part of the input that was cached.
    tokens: tuple = (10, 2, 0)
    # Each is a token, as text or bytes, and its logprob. They are sent only to a request that asks for them.
    logprobs: list = field(default_factory=list)


def sure(output, chance, **more):
    """An output as JSON, with logprobs by which its values together have this chance."""
    values = list(output.values()) if isinstance(output, dict) else [output]
    text, share = json.dumps(output), math.log(chance) / len(values)
    pieces = re.findall(r'"[^"]*": |\w[^",}]*|.', text)
    # A model that is held to a schema is often surprised by the punctuation.
    logprobs = [(piece, share if re.match(r"\w", piece) else -0.7) for piece in pieces]
    return Say(text, logprobs=logprobs, **more)


def _logprobs(say):
    raw = [
        (token if isinstance(token, bytes) else token.encode(), logprob) for token, logprob in say.logprobs
    ]
    return [
        {
            "token": token.decode(errors="replace"),
            "bytes": list(token),
            "logprob": logprob,
            "top_logprobs": [],
        }
        for token, logprob in raw
    ]


def use(name, **arguments):
    return Say(calls=[(name, arguments)])


def _arguments(given):
    return given if isinstance(given, str) else json.dumps(given)


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def chat(say, turn):
    message = {"role": "assistant", "content": say.text or None}
    if say.thought:
        message["reasoning_content"] = say.thought
    if say.calls:
        message["tool_calls"] = [
            {
                "id": f"call_{turn}_{n}",
                "type": "function",
                "function": {"name": name, "arguments": _arguments(given)},
            }
            for n, (name, given) in enumerate(say.calls)
        ]
    ending = "length" if say.is_cut else "tool_calls" if say.calls else "stop"
    logprobs = {"logprobs": {"content": _logprobs(say), "refusal": None}} if say.logprobs else {}
    prompt, output, cached = say.tokens
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 1,
        "model": "m",
        "choices": [{"index": 0, "finish_reason": ending, "message": message, **logprobs}],
        "usage": {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": cached},
        },
    }


def chat_events(body):
    head = {"id": body["id"], "object": "chat.completion.chunk", "created": 1, "model": "m"}
    choice = body["choices"][0]
    deltas = [{"role": "assistant"}]
    for name in ("reasoning_content", "content"):
        deltas += [{name: piece} for piece in _halves(choice["message"].get(name) or "") if piece]
    for index, call in enumerate(choice["message"].get("tool_calls", ())):
        deltas.append(
            {"tool_calls": [{**call, "index": index, "function": {**call["function"], "arguments": ""}}]}
        )
        for piece in _halves(call["function"]["arguments"]):
            deltas.append({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    yield from (
        {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas
    )
    yield {**head, "choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    yield {**head, "choices": [], "usage": body["usage"]}
    yield "[DONE]"


def messages(say, turn):
    blocks = [{"type": "thinking", "thinking": say.thought, "signature": "c2ln"}] * bool(say.thought)
    blocks += [{"type": "text", "text": say.text}] * bool(say.text)
    blocks += [
        {"type": "tool_use", "id": f"toolu_{turn}_{n}", "name": name, "input": given}
        for n, (name, given) in enumerate(say.calls)
    ]
    prompt, output, cached = say.tokens
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": blocks,
        "stop_reason": "max_tokens" if say.is_cut else "tool_use" if say.calls else "end_turn",
        "stop_sequence": None,
        "usage": {
            "input_tokens": prompt - cached,
            "output_tokens": output,
            "cache_read_input_tokens": cached,
        },
    }


def messages_events(body):
    opening = {**body, "content": [], "stop_reason": None, "usage": {**body["usage"], "output_tokens": 1}}
    yield {"type": "message_start", "message": opening}
    for index, block in enumerate(body["content"]):
        kind = block["type"]
        if kind == "tool_use":
            empty = {**block, "input": {}}
            deltas = [
                {"type": "input_json_delta", "partial_json": p} for p in _halves(json.dumps(block["input"]))
            ]
        else:
            empty = dict.fromkeys(block, "") | {"type": kind}
            deltas = [{"type": f"{kind}_delta", kind: piece} for piece in _halves(block[kind])]
            deltas += [{"type": "signature_delta", "signature": block.get("signature")}] * (
                kind == "thinking"
            )
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    ending = {"stop_reason": body["stop_reason"], "stop_sequence": None}
    yield {
        "type": "message_delta",
        "delta": ending,
        "usage": {"output_tokens": body["usage"]["output_tokens"]},
    }
    yield {"type": "message_stop"}


def responses(say, turn):
    thought = {"type": "reasoning", "id": f"rs_{turn}", "summary": [], "encrypted_content": say.thought}
    part = {"type": "output_text", "text": say.text, "annotations": []}
    if say.logprobs:
        part["logprobs"] = _logprobs(say)
    said = {
        "type": "message",
        "id": f"msg_{turn}",
        "role": "assistant",
        "status": "completed",
        "content": [part],
    }
    calls = [
        {"type": "function_call", "id": f"fc_{turn}_{n}", "call_id": f"call_{turn}_{n}", "name": name}
        | {"arguments": _arguments(given)}
        for n, (name, given) in enumerate(say.calls)
    ]
    prompt, output, cached = say.tokens
    return {
        "id": "resp_1",
        "object": "response",
        "created_at": 1,
        "model": "m",
        "status": "incomplete" if say.is_cut else "completed",
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if say.is_cut else None,
        "output": [thought] * bool(say.thought) + [said] * bool(say.text) + calls,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": prompt,
            "output_tokens": output,
            "total_tokens": prompt + output,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }


def responses_events(body):
    events = [
        {
            "type": "response.created",
            "response": {**body, "status": "in_progress", "output": [], "usage": None},
        }
    ]
    for index, item in enumerate(body["output"]):
        is_text, place = item["type"] == "message", {"output_index": index}
        events.append(
            {
                "type": "response.output_item.added",
                **place,
                "item": item | ({"content": []} if is_text else {}),
            }
        )
        for part in item.get("content", ()):
            within = {**place, "item_id": item["id"], "content_index": 0}
            events.append({"type": "response.content_part.added", **within, "part": {**part, "text": ""}})
            for piece in _halves(part["text"]):
                events.append(
                    {"type": "response.output_text.delta", **within, "delta": piece, "logprobs": []}
                )
        events.append({"type": "response.output_item.done", **place, "item": item})
    events.append({"type": f"response.{body['status']}", "response": body})
    return [{**event, "sequence_number": number} for number, event in enumerate(events)]


def ollama(say, turn):
    """Ollama's own /api/chat."""
    message = {"role": "assistant", "content": say.text}
    if say.thought:
        message["thinking"] = say.thought
    if say.calls:
        message["tool_calls"] = [
            {"id": f"call_{turn}_{n}", "function": {"index": n, "name": name, "arguments": given}}
            for n, (name, given) in enumerate(say.calls)
        ]
    return {
        "model": "m",
        "message": message,
        "done": True,
        "done_reason": "length" if say.is_cut else "stop",
        "prompt_eval_count": say.tokens[0],
        "eval_count": say.tokens[1],
        **({"logprobs": _logprobs(say)} if say.logprobs else {}),
    }


def ollama_events(body):
    message = body["message"]
    first, second = _halves(message["content"])
    yield {"model": "m", "message": message | {"content": first}, "done": False}
    yield body | {"message": {"role": "assistant", "content": second}}


WHOLE = {"chat": chat, "messages": messages, "responses": responses, "ollama": ollama}
EVENTS = {
    "chat": chat_events,
    "messages": messages_events,
    "responses": responses_events,
    "ollama": ollama_events,
}


def framed(event):
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event, ensure_ascii=False)}\n\n".encode()
