"""`task` in the job file, with its steps, tools and fallbacks. resolve.py says what those inherit."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from .. import jsontext
from ..errors import UsageError
from . import command_line
from . import values as v
from .cascade_settings import CascadeSettings
from .kinds import plugin_keys
from .output import output_schema
from .plugin_options import credential_variables
from .request_headers import VARIABLE, Headers
from .rule_settings import RuleSettings
from .setting_types import (
    Code,
    CodeName,
    Command,
    Variable,
    check_concurrency,
    json_value,
    web_address,
)
from .values import Amount, Count, Positive, TemplateText, Text, TimeLimit, Whole

# What becomes of a row that has changed since it acted.
OnChange = Literal["ask", "keep", "act"]
WorkspaceKind = Literal["git", "empty"]
Via = Literal["live", "batch"]
FallbackKind = Literal["task", "cached", "value"]
SampleCount = Annotated[Count, Meta(le=100, description="a whole number from 1 to 100")]
TOKEN_CAPS = {"max_tokens", "max_completion_tokens", "max_output_tokens"}


def check_params(value: Any, where: str) -> dict[str, Any]:
    params = v.mapping(json_value(value, where), where)
    for name in sorted(params.keys() & {"model", "messages", "input", "stream", "tools"}):
        raise UsageError(f"{where}.{name} is not a parameter that a job can set. Remove it.")
    for name in params.keys() & TOKEN_CAPS:
        v.check(Count, params[name], f"{where}.{name}")
    return params


def _check(value: Any, where: str) -> Code | tuple[str, ...]:
    """A function, or a command's words. A colon may be in either, as in `npm run test:unit`."""
    if callable(value) or (isinstance(value, str) and re.fullmatch(r"(.+\.py|[\w.-]+):[\w.]+", value)):
        return value  # type: ignore[no-any-return]
    if not isinstance(value, str | list | tuple) or not value:
        raise v.bad(where, value, "file.py:function, module:function or a command")
    return command_line.split(command_line.as_written(value, where), where)


def _approve(value: Any, where: str) -> bool | str:
    if isinstance(value, bool) or (isinstance(value, str) and value.strip()):
        return value
    raise v.bad(where, value, 'true, false or an expression such as "amount > 100"')


def _as_written(value: Any, where: str) -> Any:
    return value


@dataclass(frozen=True)
class PriceSettings:
    """US dollars for a million tokens. Cached tokens cost as much as others unless they are priced."""

    input: Amount
    output: Amount
    cached_input: Amount | None = None
    cache_write: Amount | None = None


def _price(value: Any, where: str) -> PriceSettings:
    given = v.check_keys(PriceSettings, value, where)
    if "input" not in given or "output" not in given:
        raise v.bad(where, value, "dollars for a million tokens, as in {input: 0.25, output: 2}")
    return PriceSettings(**given)


@dataclass(frozen=True)
class MemberSettings:
    """One entry of `endpoints`."""

    base_url: Annotated[str, web_address] | None = None
    api_key_env: Variable | None = None
    api_key_command: Command | None = None
    headers: Headers | None = None
    concurrency: Annotated[int, check_concurrency] | None = None
    rpm: Positive | None = None
    tpm: Positive | None = None


def _endpoints(value: Any, where: str) -> tuple[MemberSettings, ...]:
    # No message shows a value, since it may be a key.
    if not (isinstance(value, list | tuple) and value and all(isinstance(each, dict) for each in value)):
        raise UsageError(
            f"{where} must be a list of servers or keys, as in [{{base_url: URL}}, {{api_key_env: NAME}}]."
        )
    members: tuple[MemberSettings, ...] = v.check(tuple[MemberSettings, ...], value, where)
    for index, member in enumerate(members):
        if (first := members.index(member)) < index:
            raise UsageError(f"{where}.{index} is the same as {where}.{first}. Remove it.")
    return members


@dataclass(frozen=True)
class TaskSettings:
    prompt: TemplateText | None = None
    system: TemplateText | None = None
    embed: TemplateText | None = None
    # A column, or a template. `prompt` is then the template that gives the turns.
    messages: Text | None = None
    attachments: tuple[Text, ...] = ()
    model: Text | None = None
    base_url: Annotated[str, web_address] | None = None
    api_key_env: Variable | None = None
    api_key_command: Command | None = None
    headers: Headers | None = None
    endpoints: Annotated[tuple[MemberSettings, ...], _endpoints] = ()
    protocol: Text | None = None
    params: Annotated[dict[str, Any], check_params] | None = None
    price: Annotated[PriceSettings, _price] | None = None
    via: Via = "live"
    dedupe: bool = False
    samples: SampleCount = 1
    vote_on: tuple[Text, ...] = ()
    cascade: CascadeSettings | None = None
    stream: bool = False
    idle_timeout: TimeLimit = 120.0
    max_steps: Count = 20
    max_tool_errors: Whole = 10
    max_tool_result: Count = 50_000
    max_item_cost: Positive | None = None
    cost: Text | None = None
    python: CodeName | None = None
    command: Command | None = None
    timeout: TimeLimit = 600.0
    idempotent: bool = True
    confirm: CodeName | None = None
    on_change: OnChange = "ask"
    approve: Annotated[bool | str, _approve] | None = None
    output: Annotated[dict[str, Any], output_schema] | None = None
    check: Annotated[Code | tuple[str, ...], _check] | None = None
    workspace: WorkspaceKind | None = None
    empty: tuple[Annotated[Any, json_value], ...] = (None, "", {})
    # These inherit from the task around them, so `resolve_task` makes them from what is written.
    tools: tuple[Annotated[ToolSettings, _as_written], ...] = ()
    steps: tuple[Annotated[StepSettings, _as_written], ...] = ()
    reflect: Annotated[TaskSettings | None, _as_written] = None

    @property
    def kind(self) -> str:
        """Its name in job/kinds.py."""
        if self.is_agent:
            return "agent"
        if self.samples > 1 and self.prompt:
            return "samples"
        if self.messages:
            return "messages"
        return next((key for key in ("steps", "python", "command", "embed") if getattr(self, key)), "prompt")

    @property
    def is_metered(self) -> bool:
        """Whether it is a function or a command whose model calls go through batchrun."""
        return bool(self.model and (self.python or self.command))

    @property
    def functions(self) -> dict[str, Code]:
        """The Python code that shapes its answers, by key."""
        named = {"python": self.python, "check": self.check}
        return {key: code for key, code in named.items() if code and not isinstance(code, tuple)}

    @property
    def commands(self) -> dict[str, str | tuple[str, ...]]:
        """The same for its commands."""
        found = {"command": self.command} if self.command else {}
        return found | {"check": self.check} if isinstance(self.check, tuple) else found

    @property
    def is_agent(self) -> bool:
        return bool(self.tools or self.reflect)


@dataclass(frozen=True)
class PluginTaskSettings(TaskSettings):
    """For a kind of task that another package provides."""

    plugin: str = ""
    # What the job has written under the plug-in's name. As text, it is safe from the plug-in's changes.
    options_json: str = "null"
    # The environment variables that hold the credentials among them.
    variables: tuple[str, ...] = ()
    where: str = ""

    @property
    def options(self) -> Any:
        return jsontext.loads(self.options_json)

    @property
    def kind(self) -> str:
        return self.plugin


@dataclass(frozen=True)
class ModelCascadeSettings(CascadeSettings):
    """For a cascade whose `first` is a model."""

    # The job's question, as it is put to that model.
    task: TaskSettings = dataclasses.field(kw_only=True)


TASK_KEYS = tuple(field.name for field in dataclasses.fields(TaskSettings))


def task_settings(written: Any, where: str) -> TaskSettings:
    raw = {} if written is None else v.mapping(written, where)
    if "embed" in raw and isinstance(raw.get("price"), dict):
        raw["price"] = {"output": 0} | raw["price"]
    for plugin in plugin_keys(raw, TASK_KEYS, where):
        place = f"{where}.{plugin}"
        options = json_value(raw.pop(plugin), place)
        return PluginTaskSettings(
            **v.check_keys(TaskSettings, raw, where),
            plugin=plugin,
            options_json=jsontext.dumps(options),
            variables=tuple(credential_variables(options, place)),
            where=place,
        )
    given = v.check_keys(TaskSettings, raw, where)
    if column := given.get("messages"):
        for key in (
            key for key in ("prompt", "attachments", "embed", "python", "command", "steps") if given.get(key)
        ):
            raise UsageError(f"{where}.{key} cannot go with `messages`, which has the turns. Remove one.")
        given["prompt"] = column if re.search(r"\{[{%]", column) else "{{ row[" + repr(column) + "] }}"
    return TaskSettings(**given)


@dataclass(frozen=True)
class FallbackSettings:
    """One of `task`, `cached` or `value`."""

    name: str
    task: TaskSettings | None = None
    cached: float | None = None
    value: Any = None

    @property
    def kind(self) -> FallbackKind:
        if self.task:
            return "task"
        return "value" if self.cached is None else "cached"


@dataclass(frozen=True)
class StepSettings:
    """A part of a task, with a policy of its own on top of the job's."""

    name: str
    task: TaskSettings
    where: str
    retry: dict[str, Any]
    errors: tuple[RuleSettings, ...]
    fallbacks: tuple[FallbackSettings, ...]
    optional: bool = False
    for_each: str | None = None


@dataclass(frozen=True)
class McpSettings:
    """It has a `command` with its `env`, or a `url` with its `headers`."""

    only: tuple[str, ...]
    # None leaves it to each tool's annotations.
    idempotent: bool | None
    command: tuple[str, ...] = ()
    env: tuple[str, ...] = ()
    url: str | None = None
    headers: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def variables(self) -> list[str]:
        """The environment variables that its requests hold."""
        return [name for text in (self.url or "", *self.headers.values()) for name in VARIABLE.findall(text)]


@dataclass(frozen=True)
class ToolSettings(StepSettings):
    description: str | None = None
    mcp: McpSettings | None = None
