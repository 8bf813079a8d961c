"""A whole reply as the events of a stream, for an agent that streams a request whose reply is stored."""

from collections.abc import Iterator

from .. import jsontext
from .wire import Json


def events_of(protocol: str, reply: Json) -> list[Json]:
    return list({"chat": _chat, "messages": _messages, "responses": _responses}[protocol](reply))


def _chat(reply: Json) -> Iterator[Json]:
    chunk = {**reply, "object": "chat.completion.chunk", "usage": None}
    for index, choice in enumerate(reply["choices"]):
        delta = dict(choice["message"])
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [{**call, "index": number} for number, call in enumerate(calls)]
        yield chunk | {"choices": [{"index": index, "delta": delta, "finish_reason": None}]}
        ending = {name: value for name, value in choice.items() if name != "message"}
        yield chunk | {"choices": [{**ending, "index": index, "delta": {}}]}
    if reply.get("usage"):
        yield chunk | {"choices": [], "usage": reply["usage"]}


def _messages(reply: Json) -> Iterator[Json]:
    yield {"type": "message_start", "message": {**reply, "content": [], "stop_reason": None}}
    for index, block in enumerate(reply["content"]):
        # Some clients take a block's content only from its deltas.
        texts = [name for name in ("text", "thinking", "signature") if isinstance(block.get(name), str)]
        empty: Json = dict.fromkeys(texts, "")
        deltas = [{"type": f"{name}_delta", name: block[name]} for name in texts]
        if "input" in block:
            empty["input"] = {}
            deltas.append({"type": "input_json_delta", "partial_json": jsontext.as_text(block["input"])})
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    ending = {name: value for name, value in reply.items() if name.startswith("stop_")}
    yield {"type": "message_delta", "delta": ending, "usage": reply.get("usage", {})}
    yield {"type": "message_stop"}


def _responses(reply: Json) -> Iterator[Json]:
    events: list[tuple[str, Json]] = [
        ("created", {"response": {**reply, "status": "in_progress", "output": []}})
    ]
    for index, item in enumerate(reply["output"]):
        events += ((kind, {"output_index": index, **fields}) for kind, fields in _item_events(item))
    events.append((reply["status"], {"response": reply}))
    for number, (kind, fields) in enumerate(events):
        yield {"type": f"response.{kind}", "sequence_number": number, **fields}


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    of_item = {"item_id": item.get("id")}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": item | {"arguments": ""}}
        yield "function_call_arguments.delta", of_item | {"delta": item["arguments"]}
        yield "function_call_arguments.done", of_item | {"name": item["name"], "arguments": item["arguments"]}
    elif item["type"] == "message":
        yield "output_item.added", {"item": item | {"content": []}}
        for index, part in enumerate(item["content"]):
            of_part = of_item | {"content_index": index}
            field = "text" if part["type"] == "output_text" else "refusal"
            yield "content_part.added", of_part | {"part": part | {field: ""}}
            yield f"{part['type']}.delta", of_part | {"delta": part.get(field), "logprobs": []}
            yield f"{part['type']}.done", of_part | {field: part.get(field), "logprobs": []}
            yield "content_part.done", of_part | {"part": part}
    else:
        yield "output_item.added", {"item": item}
        for index, part in enumerate(item.get("summary") or ()):
            of_part = of_item | {"summary_index": index}
            yield "reasoning_summary_part.added", of_part | {"part": part | {"text": ""}}
            yield "reasoning_summary_text.delta", of_part | {"delta": part["text"]}
            yield "reasoning_summary_part.done", of_part | {"part": part}
    yield "output_item.done", {"item": item}
