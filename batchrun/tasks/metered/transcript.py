"""A request that an agent has made, and its reply, as a turn of the row's story."""

import itertools
from collections.abc import Iterator
from typing import Any

from ...models.wire import Json, Reply, Wire

# An agent's requests hold whole files, and the reply is stored whole elsewhere.
KEPT_CHARACTERS = 10_000


def turn_record(wire: Wire, request: Json, reply: Reply) -> Json:
    """In the form that batchrun's own agents record."""
    sent = "\n".join(_texts(_new_messages(request.get(wire.conversation))))
    return {
        "prompt": _clipped(sent),
        "briefing": "",
        "text": _clipped(reply.text or (f"({reply.failure.message})" if reply.failure else "")),
        "calls": [(call.id, call.name, _clipped(str(call.arguments))) for call in reply.calls],
    }


def _new_messages(conversation: Any) -> Any:
    """What follows the model's last turn. The rest has been recorded with the turns before."""
    if not isinstance(conversation, list):
        return conversation
    return list(itertools.takewhile(_is_to_the_model, reversed(conversation)))[::-1]


def _is_to_the_model(message: Any) -> bool:
    match message:
        case {"role": role}:
            return bool(role != "assistant")
        case {"type": str(kind)}:
            return kind.endswith("_output")
    return False


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for entry in value:
            yield from _texts(entry)
    elif isinstance(value, dict) and value.get("role") not in ("system", "developer"):
        yield from _texts([value.get(name) for name in ("content", "text", "output")])


def _clipped(text: str) -> str:
    over = len(text) - KEPT_CHARACTERS
    return f"{text[:KEPT_CHARACTERS]}\n[cut: {over:,} more characters]" if over > 0 else text
