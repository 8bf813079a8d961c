"""The Chat Completions protocol."""

import re
import time
from dataclasses import dataclass, field
from typing import Any

from ..errors import Failure
from ..policy.classify import classify_reply
from ..policy.headers import Allowance, allowances
from . import schemas
from .providers import Endpoint
from .transport import Transport

_THOUGHTS = re.compile(r"\s*<think>.*?(</think>|\Z)", re.DOTALL)
_BROKEN_OFF = {"length", "content_filter", "error", "insufficient_system_resource", "aborted"}


@dataclass(slots=True)
class Reply:
    """A reply that is no answer still used tokens, so its failure is returned, not raised."""

    text: str = ""
    failure: Failure | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    allowances: list[Allowance] = field(default_factory=list)


class ChatModel:
    def __init__(self, endpoint: Endpoint, params: dict[str, Any], schema: dict[str, Any] | None) -> None:
        key = endpoint.key()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.transport = Transport(endpoint.base_url, "/chat/completions", headers)
        self.instruction = schemas.instruction(schema, endpoint.provider) if schema else None
        self._body: dict[str, Any] = {"model": endpoint.model}
        if schema and (wanted := schemas.response_format(schema, endpoint.provider)):
            self._body["response_format"] = wanted
        # Providers reject, or silently drop, the other name for the token cap.
        renames = endpoint.provider_name and (
            endpoint.base_url == endpoint.provider.base_url or endpoint.provider.token_cap == "max_tokens"
        )
        for name, value in params.items():
            is_cap = name in ("max_tokens", "max_completion_tokens")
            self._body[endpoint.provider.token_cap if is_cap and renames else name] = value

    async def ask(self, messages: list[dict[str, Any]]) -> Reply:
        body, headers = await self.transport.post({**self._body, "messages": messages})
        reply = Reply(allowances=allowances(headers, time.time()))
        try:
            usage = body.get("usage") or {}
            reply.input_tokens = int(usage.get("prompt_tokens") or 0)
            reply.output_tokens = int(usage.get("completion_tokens") or 0)
            choice = body["choices"][0]
            if choice.get("finish_reason") not in _BROKEN_OFF and not (
                body.get("error") or choice.get("error")
            ):
                message = choice["message"]
                if message.get("refusal"):
                    reply.failure = Failure("Refused", f"the model refused: {message['refusal']}")
                else:
                    reply.text = _text(message.get("content"))
                return reply
        except (AttributeError, LookupError, TypeError, ValueError):
            pass
        reply.failure = classify_reply(200, headers, body, time.time())
        return reply


def _text(content: Any) -> str:
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part.get("type") == "text")
    text: str = content or ""
    thoughts = _THOUGHTS.match(text)
    return (text[thoughts.end() :] if thoughts else text).strip()
