"""Chat turns, as OpenAI's Chat Completions writes them, put into any protocol's own form."""

import re
from typing import Any

from ..errors import Failure
from .attachments import web_attachment
from .chat import Chat
from .wire import Attachment, Json, Wire

_SYSTEM_ROLES = ("system", "developer")
_ROLES = (*_SYSTEM_ROLES, "user", "assistant", "tool")
# Any other field is a log's own, such as a time, and servers refuse it.
_CHAT_FIELDS = ("name", "tool_calls", "tool_call_id")
_INLINE_IMAGE = re.compile(r"data:(image/[\w.+-]+);base64,(.+)", re.DOTALL)


def read_turns(turns: Any, wire: Wire, where: str) -> tuple[list[str], list[Json]]:
    """The system prompts that they begin with, and the messages after those. Raises Failure."""
    if not isinstance(turns, list):
        example = '[{"role": "user", "content": "Hello"}]'
        raise Failure("BadRow", f"{where} gives {turns!r:.60}, which is no list of turns such as {example}")
    systems: list[str] = []
    messages: list[Json] = []
    for number, turn in enumerate(turns, 1):
        try:
            message = _message(turn, wire)
            if message["role"] in _SYSTEM_ROLES and not messages:
                systems.append(message["content"])
            elif message["role"] in _SYSTEM_ROLES and not isinstance(wire, Chat):
                raise ValueError("is a system turn amid the others. Move it to the start")
            else:
                messages.append(message)
        except ValueError as problem:
            raise Failure("BadRow", f"{where}: turn {number} {problem}") from None
    if not messages or messages[-1]["role"] == "assistant":
        raise Failure(
            "BadRow",
            f"{where} does not end with a user's turn, so there is nothing to answer. "
            'To leave out a last answer, write "{{ (COLUMN|from_json)[:-1] }}"',
        )
    return systems, messages


def _message(turn: Any, wire: Wire) -> Json:
    if not isinstance(turn, dict) or (role := str(turn.get("role")).strip().lower()) not in _ROLES:
        raise ValueError(
            f"is {turn!r:.60}. It needs a `role` (system, user, assistant or tool) and `content`"
        )
    content = turn.get("content")
    uses_tools = role == "tool" or bool(turn.get("tool_calls"))
    if uses_tools and not isinstance(wire, Chat):
        raise ValueError("is a tool's call or result, which needs `protocol: chat`")
    if role == "tool" and not turn.get("tool_call_id"):
        raise ValueError("is a tool's result with no `tool_call_id`")
    if isinstance(content, list) and role == "user":
        content = [_part(part, wire) for part in content]
    elif isinstance(content, list):
        content = "".join(map(_text, content))
    elif not isinstance(content, str | None):
        raise ValueError(f"has the content {content!r:.60}, which is neither text nor a list of parts")
    is_blank = not (content.strip() if isinstance(content, str) else content)
    if is_blank and not uses_tools and role not in _SYSTEM_ROLES:
        raise ValueError("has no content")
    kept = {name: turn[name] for name in _CHAT_FIELDS if turn.get(name)} if isinstance(wire, Chat) else {}
    return {"role": role, "content": content if uses_tools else content or "", **kept}


def _text(part: Any) -> str:
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
    raise ValueError(f"has the part {part!r:.60}. Only text, and a user's `image_url`, can be sent")


def _part(part: Any, wire: Wire) -> Json:
    match part:
        case {"type": "image_url", "image_url": {"url": str(address)}}:
            if isinstance(wire, Chat):
                return dict(part)
            if inline := _INLINE_IMAGE.fullmatch(address):
                return wire.attachment(Attachment("image", inline[1], None, inline[2]))
            return wire.attachment(web_attachment(address, is_pdf=False))
    return wire.text_part(_text(part))
