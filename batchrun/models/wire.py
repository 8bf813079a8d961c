"""What a wire protocol has to do. Messages stay in its own form, and go back exactly as they came."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

from .. import jsontext
from ..errors import Failure, UsageError
from ..job.task_settings import TOKEN_CAPS
from ..policy.rate_headers import Allowance
from .prices import Usage
from .providers import Deployment

Json = dict[str, Any]

MOST_TOKENS = 10**9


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
    # Embeddings, each with its index.
    vectors: Sequence[tuple[Any, Any]] = ()
    # As the server sent them, for models/logprobs.py to read.
    logprobs: Any = None
    failure: Failure | None = None
    usage: Usage | None = None
    allowances: list[Allowance] = field(default_factory=list)


class Stream:
    """Puts events together into the body that the same call would have had unstreamed."""

    @abstractmethod
    def feed(self, event: Json) -> bool:
        """Whether the event is progress."""

    # Nothing more is to come.
    is_over = False
    # The model has said that it is reasoning, which it may do for long without a word.
    is_thinking = False

    @abstractmethod
    def body(self) -> Json | None:
        """None if it was cut off."""


class Wire:
    """One protocol, set up for one model. A subclass needs `path`, `request`, `read` and `usage`.

    The other members add tools, attachments, structured output, streaming and a batch API.
    """

    deployment: Deployment
    # What follows `base_url` in the address of a call.
    path: str
    # Sent with every call. The key goes in `key_header`, or else as a bearer token.
    headers: ClassVar[dict[str, str]] = {}
    key_header: ClassVar[str | None] = None
    stream: ClassVar[type[Stream] | None] = None
    stream_fields: ClassVar[Json] = {"stream": True}
    # What a request needs for its reply to have logprobs; nothing if the protocol has none.
    logprob_fields: ClassVar[Json] = {}
    # Whose batch API takes these requests.
    batch_api: ClassVar[Literal["openai", "anthropic"] | None] = None
    # The fields of a request that hold the conversation, and the section with the output's `format`.
    conversation: ClassVar[str] = "messages"
    format_section: ClassVar[str] = ""
    # The field of a reply that `usage` reads.
    usage_field: ClassVar[str] = "usage"

    def __init__(
        self, deployment: Deployment, params: Json, schema: Json | None, tools: Sequence[ToolSpec]
    ) -> None:
        self.deployment = deployment
        self.body: Json = {"model": deployment.model}
        # The ways to ask for structured output, the strictest first. None leaves it to the prompt.
        self.formats: list[Json | None] = []
        enforceable = bool(schema) and (not tools or deployment.provider.schemas_with_tools)
        is_shown = schema is not None and enforceable and self.hold_to(schema)
        when = "When you have the final answer, give it as" if tools else "Answer with"
        self.schema_in_words = f"{when} JSON only, matching this JSON Schema: {jsontext.as_text(schema)}"
        # For a model that would otherwise never see the whole schema.
        self.instruction = (
            self.schema_in_words
            if schema and not (is_shown and deployment.provider.schemas == "native")
            else None
        )
        if self.names_format(params):
            self.formats = []
        if tools:
            self.body["tools"] = list(map(self.tool, tools))
        for name, value in params.items():
            self.set_param(self.token_cap(name) if name in TOKEN_CAPS else name, value)

    @property
    def shows_schema(self) -> bool:
        """Whether the model sees a schema that is sent as the format."""
        # Any server may stand behind `openai/` with a `base_url`.
        provider = self.deployment.provider
        return provider.shows_schema and self.deployment.base_url == provider.base_url

    def set_param(self, name: str, value: Any) -> None:
        ours = self.body.get(name)
        shares_a_section = name in ("output_config", "text", "reasoning") and ours and isinstance(value, dict)
        self.body[name] = {**self.body[name], **value} if shares_a_section else value

    def names_format(self, params: Json) -> bool:
        """A format that the job has set itself is sent as it is."""
        section = params.get(self.format_section, {})
        return not isinstance(section, dict) or "format" in section

    def with_format(self, request: Json, wanted: Json | None) -> Json:
        section = replaced(request[self.format_section], "format", wanted)
        return replaced(request, self.format_section, section)

    def with_instruction(self, request: Json, text: str) -> Json:
        """Adds to the system prompt."""
        raise NotImplementedError

    def opening_parts(self, request: Json) -> list[Json]:
        """The attachments and the text of the first question; nothing if it is only text."""
        if self.conversation not in request:
            return []
        content = request[self.conversation][self._opening(request)].get("content")
        return content if isinstance(content, list) else []

    def with_opening_parts(self, request: Json, parts: list[Json]) -> Json:
        messages = list(request[self.conversation])
        messages[self._opening(request)] = messages[self._opening(request)] | {"content": parts}
        return request | {self.conversation: messages}

    def _opening(self, request: Json) -> int:
        return 1 if request[self.conversation][0].get("role") == "system" else 0

    def image_address(self, part: Json) -> str | None:
        return None

    @property
    def takes_pdf_addresses(self) -> bool:
        return True

    def fit_part(self, part: Json) -> Json:
        """A part of a message as this server wants it. Raises Failure if it takes it in no form."""
        return part

    def token_cap(self, written: str) -> str:
        """The protocol's name for the parameter that the job wrote as `max_tokens` or the like."""
        return written

    def hold_to(self, schema: Json) -> bool:
        """Ask for structured output if the server can give it. Returns whether all of the schema is sent."""
        return False

    def tool(self, spec: ToolSpec) -> Json:
        raise UsageError(f"The protocol {self.deployment.protocol!r} takes no tools. Use another protocol.")

    def user(self, text: str, attachments: Sequence[Attachment] = ()) -> Json:
        if not attachments:
            return {"role": "user", "content": text}
        return {"role": "user", "content": [*map(self.attachment, attachments), self.text_part(text)]}

    def text_part(self, text: str) -> Json:
        return {"type": "text", "text": text}

    def attachment(self, attachment: Attachment) -> Json:
        message = f"the protocol {self.deployment.protocol!r} takes no attachments; use another protocol"
        raise Failure("Fatal", message, unsent=True)

    def results(self, results: Sequence[ToolResult]) -> list[Json]:
        raise NotImplementedError

    @abstractmethod
    def request(self, system: str, messages: list[Json], *, shares_system: bool) -> Json:
        """`shares_system` says that every row has this system prompt."""

    @abstractmethod
    def usage(self, usage: Json, body: Json) -> Usage: ...

    @abstractmethod
    def read(self, body: Json, reply: Reply) -> bool:
        """Fill in the reply. Returns False if the body is an error, or was broken off."""

    def text_of(self, messages: Sequence[Json]) -> str:
        """The text of a reply's messages."""
        return str(messages[0]["content"])


def replaced(holder: Json, name: str, value: Json | None) -> Json:
    """A copy with that field, or without it if the value is empty."""
    if value:
        return holder | {name: value}
    return {other: entry for other, entry in holder.items() if other != name}


def refusal(reason: Any) -> Failure:
    return Failure("Refused", f"the model refused: {reason}")


def count(holder: Any, name: str) -> int:
    """A count that no call could have is taken as none: it would wreck the totals."""
    tokens = int((holder or {}).get(name) or 0)
    return tokens if 0 < tokens < MOST_TOKENS else 0
