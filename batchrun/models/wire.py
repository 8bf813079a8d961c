"""What a wire protocol has to do. Messages stay in its own form, and go back exactly as they came."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from .. import jsontext
from ..errors import Failure
from ..job.settings import TOKEN_CAPS
from ..policy.headers import Allowance
from .prices import Usage
from .providers import Endpoint

Json = dict[str, Any]

MOST_TOKENS = 10**9
_THOUGHTS = re.compile(r"\s*<think>.*?(</think>|\Z)", re.DOTALL)


class ToolSpec(NamedTuple):
    name: str
    description: str
    parameters: Json


class ToolCall(NamedTuple):
    id: str
    name: str
    # JSON, if the model got that right.
    arguments: str


class ToolResult(NamedTuple):
    call_id: str
    text: str
    is_error: bool


class Attachment(NamedTuple):
    name: str
    media_type: str
    # A web address, or else the content in base64.
    url: str | None
    data: str | None

    @property
    def is_pdf(self) -> bool:
        return self.media_type == "application/pdf"

    @property
    def address(self) -> str:
        return self.url or f"data:{self.media_type};base64,{self.data}"


@dataclass(slots=True)
class Reply:
    """A reply that is no answer still used tokens, so its failure is returned, not raised."""

    text: str = ""
    calls: Sequence[ToolCall] = ()
    messages: Sequence[Json] = ()
    failure: Failure | None = None
    usage: Usage | None = None
    allowances: list[Allowance] = field(default_factory=list)


class Stream:
    """Puts events together into the body that the same call would have had unstreamed."""

    def feed(self, event: Json) -> bool:
        """Whether the event is progress."""
        raise NotImplementedError

    # Nothing more is to come.
    is_over = False

    def body(self) -> Json | None:
        """None if it was cut off."""
        raise NotImplementedError


class Wire:
    path: ClassVar[str]
    stream: ClassVar[type[Stream]]
    stream_fields: ClassVar[Json] = {"stream": True}

    def __init__(
        self, endpoint: Endpoint, params: Json, schema: Json | None, tools: Sequence[ToolSpec]
    ) -> None:
        self.endpoint = endpoint
        self.body: Json = {"model": endpoint.model}
        enforceable = bool(schema) and (not tools or endpoint.provider.schemas_with_tools)
        is_shown = schema is not None and enforceable and self.hold_to(schema)
        when = "When you have the final answer, give it as" if tools else "Answer with"
        # For a model that would otherwise never see the whole schema.
        self.instruction = (
            f"{when} JSON only, matching this JSON Schema: {jsontext.as_text(schema)}"
            if schema and not (is_shown and endpoint.provider.schemas == "native")
            else None
        )
        if tools:
            self.body["tools"] = list(map(self.tool, tools))
        for name, value in params.items():
            self.set_param(self.token_cap(name) if name in TOKEN_CAPS else name, value)

    def set_param(self, name: str, value: Any) -> None:
        ours = self.body.get(name)
        shares_a_section = name in ("output_config", "text", "reasoning") and ours and isinstance(value, dict)
        self.body[name] = {**self.body[name], **value} if shares_a_section else value

    def headers(self, key: str | None) -> dict[str, str]:
        return {"Authorization": f"Bearer {key}"} if key else {}

    def token_cap(self, written: str) -> str:
        raise NotImplementedError

    def hold_to(self, schema: Json) -> bool:
        """Ask for structured output if the server can give it. Returns whether all of the schema is sent."""
        raise NotImplementedError

    def tool(self, spec: ToolSpec) -> Json:
        raise NotImplementedError

    def user(self, text: str, attachments: Sequence[Attachment] = ()) -> Json:
        if not attachments:
            return {"role": "user", "content": text}
        return {"role": "user", "content": [*map(self.attachment, attachments), self.text_part(text)]}

    def text_part(self, text: str) -> Json:
        return {"type": "text", "text": text}

    def attachment(self, attachment: Attachment) -> Json:
        raise NotImplementedError

    def results(self, results: Sequence[ToolResult]) -> list[Json]:
        raise NotImplementedError

    def request(self, system: str, messages: list[Json], *, shares_system: bool) -> Json:
        """`shares_system` says that every row has this system prompt."""
        raise NotImplementedError

    def usage(self, usage: Json) -> Usage:
        raise NotImplementedError

    def read(self, body: Json, reply: Reply) -> bool:
        """Fill in the reply. Returns False if the body is an error, or was broken off."""
        raise NotImplementedError

    def text_of(self, messages: Sequence[Json]) -> str:
        """The answer in a reply's messages."""
        raise NotImplementedError


def answer_text(text: str) -> str:
    thoughts = _THOUGHTS.match(text)
    return (text[thoughts.end() :] if thoughts else text).strip()


def refusal(reason: Any) -> Failure:
    return Failure("Refused", f"the model refused: {reason}")


def count(holder: Any, name: str) -> int:
    """A count that no call could have is taken as none: it would wreck the totals."""
    tokens = int((holder or {}).get(name) or 0)
    return tokens if 0 < tokens < MOST_TOKENS else 0
