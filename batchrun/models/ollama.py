"""Chat Completions, carried over Ollama's own API.

On /v1, Ollama cuts a prompt down to the context and answers as if it were whole. Only /api/chat can be told
to refuse it instead.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from .. import jsontext
from ..errors import Failure
from ..job.task_settings import TOKEN_CAPS
from .chat import ChatStream
from .transport import Response, Transport
from .wire import Json

# Any other parameter is one of Ollama's `options`.
_TOP_LEVEL = ("model", "tools", "stream", "think", "keep_alive", "format", "logprobs")
_NOT_OPTIONS = {
    *_TOP_LEVEL,
    *TOKEN_CAPS,
    *("messages", "options", "response_format", "reasoning", "reasoning_effort", "stream_options"),
}
# What /v1 samples with, so that a request means the same on both paths.
_SAMPLING = {"temperature": 1.0, "top_p": 1.0}


def is_from_ollama(response: Response) -> bool:
    return isinstance(response.body, dict) and response.body.get("system_fingerprint") == "fp_ollama"


async def post(transport: Transport, request: Json, idle_timeout: float) -> Response | None:
    """Takes and gives Chat Completions. Returns None where a gateway offers only /v1."""
    stream = _Stream() if request.get("stream") else None
    response = await transport.post(_request(request), stream, idle_timeout, transport.beside_v1("/api/chat"))
    return translated(response, lambda body: _completion(body, "message"))


def translated(response: Response, convert: Callable[[Json], Json]) -> Response | None:
    """A reply of Ollama's own API as /v1 would give it. None where a gateway offers only /v1."""
    body = response.body
    if response.status != 200:
        error = _error_in(body)
        is_unknown_path = response.status in (401, 403, 404, 405) or (response.status == 400 and not error)
        if is_unknown_path and "model" not in error:
            return None
        return response._replace(body=_error(error) if error else body)
    # A body that cannot be read is passed on as it is, to be reported like any other.
    with contextlib.suppress(AttributeError, LookupError, TypeError):
        return response._replace(body=convert(body))
    return response


def _request(request: Json) -> Json:
    options = _SAMPLING | {name: value for name, value in request.items() if name not in _NOT_OPTIONS}
    for name in TOKEN_CAPS & request.keys():
        options["num_predict"] = request[name]
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    body: Json = {"stream": False, "truncate": False, "shift": False}
    match request.get("response_format"):
        case {"json_schema": {"schema": schema}}:
            body["format"] = schema
        case {"type": "json_object"}:
            body["format"] = "json"
    match request:
        case {"reasoning": {"effort": effort}} | {"reasoning_effort": effort}:
            body["think"] = False if effort == "none" else effort
    match request:
        case {"options": dict(own)}:
            options |= own
    body |= {name: request[name] for name in _TOP_LEVEL if name in request}
    return body | {"messages": _messages(request["messages"]), "options": options}


def _messages(messages: list[Json]) -> list[Json]:
    sent, tool_names = [], {}
    for message in messages:
        content = message.get("content") or ""
        native = {"role": message["role"], "content": content}
        if isinstance(content, list):
            native["content"] = "".join(part["text"] for part in content if part["type"] == "text")
            native["images"] = [_image(part) for part in content if part["type"] != "text"]
        if message.get("reasoning"):
            native["thinking"] = message["reasoning"]
        for call in message.get("tool_calls") or ():
            name = tool_names[call["id"]] = call["function"]["name"]
            function = {"name": name, "arguments": jsontext.loads(call["function"]["arguments"])}
            native.setdefault("tool_calls", []).append({"id": call["id"], "function": function})
        if call_id := message.get("tool_call_id"):
            native |= {"tool_call_id": call_id, "tool_name": tool_names.get(call_id, "")}
        sent.append(native)
    return sent


def _image(part: Json) -> str:
    match part:
        case {"image_url": {"url": str(url)}} if url.startswith("data:"):
            return url.partition(",")[2]
    raise Failure("BadRow", "Ollama takes no PDF and no web address; attach an image file", unsent=True)


def _completion(body: Json, holder: str) -> Json:
    """From a whole reply, whose `holder` is "message", or from a line of a stream, where it is "delta"."""
    if error := body.get("error"):
        return _error(error) if isinstance(error, str) else body
    native = body["message"]
    message = {"role": "assistant", "content": native.get("content")}
    if native.get("thinking"):
        message["reasoning"] = native["thinking"]
    for call in native.get("tool_calls") or ():
        function = {
            "name": call["function"]["name"],
            "arguments": jsontext.dumps(call["function"]["arguments"]),
        }
        message.setdefault("tool_calls", []).append(
            {"id": call.get("id"), "type": "function", "function": function}
        )
    if not body["done"]:
        # Ollama ends a reply so when its model has died, or has begun to repeat itself.
        return {"choices": [{holder: message, "finish_reason": "aborted" if holder == "message" else None}]}
    choice = {holder: message, "finish_reason": body.get("done_reason") or "stop"}
    if logprobs := body.get("logprobs"):
        choice["logprobs"] = {"content": logprobs}
    return {
        "choices": [choice],
        "usage": {
            "prompt_tokens": body.get("prompt_eval_count"),
            "completion_tokens": body.get("eval_count"),
        },
    }


def _error_in(body: bytes) -> str:
    with contextlib.suppress(ValueError, RecursionError):
        match jsontext.loads(body):
            case {"error": str(message)}:
                return message
    return ""


def _error(message: str) -> Json:
    error: dict[str, Any] = {"message": message}
    if "context length" in message:
        error = {"message": f"{message}; `params.num_ctx` sets it", "code": "context_length_exceeded"}
    return {"error": error}


class _Stream(ChatStream):
    def feed(self, event: Json) -> bool:
        return super().feed(_completion(event, "delta"))
