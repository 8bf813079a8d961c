"""Every key of the job file, with its type and its default. values.py says how the types are read."""

import dataclasses
import difflib
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from msgspec import Meta

from .. import jsontext
from ..errors import ERROR_TYPES, PERSON_TYPES, UsageError
from . import command_line
from . import values as v
from .input_settings import InputSettings
from .kinds import plugin_keys
from .locations import WrittenLocation
from .notify_settings import NotifySettings, notify_settings
from .output import output_schema
from .plugin_options import credential_variables
from .request_headers import VARIABLE, Headers
from .values import Amount, Count, Duration, Fraction, Positive, TemplateText, Text, TimeLimit, Whole

Code = str | Callable[..., Any]
# What becomes of a row that has changed since it acted.
OnChange = Literal["ask", "keep", "act"]
WorkspaceKind = Literal["git", "empty"]
Via = Literal["live", "batch"]
Backoff = Literal["exponential", "fixed"]
# What a rule does with an error once its attempts are used up.
Then = Literal["fail", "fallback", "skip", "stop", "pause"]
FallbackKind = Literal["task", "cached", "value"]
MAX_CONCURRENCY = 10_000
# Between two probes of a usage limit, unless its rule or its error says.
PAUSE_WAIT = 900.0
TOKEN_CAPS = {"max_tokens", "max_completion_tokens", "max_output_tokens"}


def _code(value: Any, where: str) -> Code:
    if callable(value) or (isinstance(value, str) and re.fullmatch(r".+:[\w.]+", value)):
        return value  # type: ignore[no-any-return]
    raise v.bad(where, value, "file.py:function or module:function")


def web_address(value: Any, where: str) -> str:
    url: str = v.check(Text, value, where)
    if "@" in url.partition("//")[2].partition("/")[0]:
        raise UsageError(
            f"{where} holds a user name or password. Take it out, and name a key with api_key_env."
        )
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    except ValueError:
        pass
    raise v.bad(where, value, "a URL such as http://localhost:8080/v1")


def _variable(value: Any, where: str) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z_]\w*", value):
        # The value is left out of the message: it is most likely the key itself.
        raise UsageError(
            f"{where} must be the name of an environment variable, such as MY_API_KEY, not a key."
        )
    return value


def _json(value: Any, where: str) -> Any:
    try:
        return jsontext.loads(jsontext.dumps(value))
    except TypeError, ValueError:
        raise v.bad(where, value, "something that JSON can hold") from None


def check_params(value: Any, where: str) -> dict[str, Any]:
    params = v.mapping(_json(value, where), where)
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


def _concurrency(value: Any, where: str) -> Any:
    wanted = f"`auto` or a whole number from 1 to {MAX_CONCURRENCY:,}"
    number = Annotated[int, Meta(ge=1, le=MAX_CONCURRENCY, description=wanted)]
    return None if value == "auto" else v.check(number, value, where)


def _when(value: Any, where: str) -> Code:
    if callable(value) or ":" in str(value):
        return _code(value, where)
    name: str = v.check(Text, value, where)
    if name in ERROR_TYPES or re.fullmatch(r"[1-5](\d\d|xx)", name):
        return name
    if not name.isidentifier():
        raise v.bad(where, value, "an error type, an exception class, an HTTP status or file.py:predicate")
    # Any class name is allowed, so only a near miss of an error type can be caught.
    types = {known.casefold(): known for known in ERROR_TYPES}
    close = difflib.get_close_matches(name.casefold(), types, n=1, cutoff=0.85)
    if close and not name.endswith(("Error", "Exception")):
        raise UsageError(f"{where} cannot be {name!r}. Did you mean {types[close[0]]!r}?")
    return name


def _pattern(value: Any, where: str) -> str:
    pattern: str = v.check(Text, value, where)
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(
            f"{where} is {pattern[:200]!r}, which is no regular expression: {error}. "
            "To match a sign such as ( or * itself, put a backslash before it."
        ) from None
    return pattern


def _approve(value: Any, where: str) -> bool | str:
    if isinstance(value, bool) or (isinstance(value, str) and value.strip()):
        return value
    raise v.bad(where, value, 'true, false or an expression such as "amount > 100"')


def _as_written(value: Any, where: str) -> Any:
    return value


CodeName = Annotated[Code, _code]
Command = Annotated[str | tuple[str, ...], command_line.as_written]
Variable = Annotated[str, _variable]
RawSection = Annotated[dict[str, Any], v.mapping]
FolderName = Annotated[
    Text,
    Meta(
        pattern=r"^\w[\w .()+@=-]{0,79}\Z",
        description="usable as a folder name: up to 80 letters, digits, spaces, '.', '_' and '-'",
    ),
]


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
    concurrency: Annotated[int, _concurrency] | None = None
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
    empty: tuple[Annotated[Any, _json], ...] = (None, "", {})
    # These inherit from the task around them, so `resolve_task` makes them from what is written.
    tools: tuple[Annotated[ToolSettings, _as_written], ...] = ()
    steps: tuple[Annotated[StepSettings, _as_written], ...] = ()
    reflect: Annotated[TaskSettings | None, _as_written] = None

    @property
    def kind(self) -> str:
        """Its name in job/kinds.py."""
        if self.is_agent:
            return "agent"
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


TASK_KEYS = tuple(field.name for field in dataclasses.fields(TaskSettings))


def task_settings(written: Any, where: str) -> TaskSettings:
    raw = {} if written is None else v.mapping(written, where)
    if "embed" in raw and isinstance(raw.get("price"), dict):
        raw["price"] = {"output": 0} | raw["price"]
    for plugin in plugin_keys(raw, TASK_KEYS, where):
        place = f"{where}.{plugin}"
        options = _json(raw.pop(plugin), place)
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
class RetrySettings:
    attempts: Count = 3
    backoff: Backoff = "exponential"
    wait: Duration = 0.5
    max_wait: Duration = 60.0
    deadline: Duration = 1800.0
    jitter: Fraction = 0.25


@dataclass(frozen=True)
class RuleSettings:
    when: tuple[Annotated[Code, _when], ...] = ()
    then: Then | None = None
    # Only the retry keys that the rule itself sets.
    retry: dict[str, Any] = dataclasses.field(default_factory=dict)
    name: str = ""
    matches: Annotated[str, _pattern] | None = None


RETRY_KEYS = tuple(field.name for field in dataclasses.fields(RetrySettings))


def _rule(value: Any, where: str) -> RuleSettings:
    raw = v.mapping(value, where, ("when", "matches", "then", *RETRY_KEYS))
    given = v.check_keys(RetrySettings, {key: raw.pop(key) for key in RETRY_KEYS if key in raw}, where)
    made: RuleSettings = v.check(RuleSettings, raw, where)
    if not (made.when or made.matches):
        raise UsageError(f"{where} needs `when`: the errors that it is for, such as [Timeout, 503].")
    for name in (name for name in made.when if name in PERSON_TYPES):
        if given or made.then not in ("fail", "stop"):
            raise UsageError(
                f"{where}: {name} takes only `then: fail` or `then: stop`, as the row needs a person's word."
            )
    if made.then == "pause":
        for key in (key for key in given if key != "wait"):
            raise UsageError(
                f"{where}.{key} cannot go with `then: pause`, which takes only `wait`. "
                "Remove it; limits.max_runtime bounds a pause."
            )
        given = {"wait": PAUSE_WAIT} | given
    return dataclasses.replace(made, retry=given, name=where)


Rule = Annotated[RuleSettings, _rule]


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


@dataclass(frozen=True)
class StopSettings:
    failure_rate: Fraction = 0.5
    window: Count = 200
    min_items: Count | None = None
    max_failures: Count | None = None
    grace: Duration = 30.0


@dataclass(frozen=True)
class BreakerSettings:
    failure_rate: Fraction = 0.8
    min_calls: Count = 20
    cooldown: TimeLimit = 1.0
    give_up: Duration = 300.0


@dataclass(frozen=True)
class LimitSettings:
    concurrency: Annotated[int, _concurrency] | None = None
    rpm: Positive | None = None
    tpm: Positive | None = None
    max_cost: Positive | None = None
    max_runtime: TimeLimit | None = None


def _columns(value: Any, where: str) -> dict[str, str]:
    """By field. A list has fields whose columns are called the same."""
    if isinstance(value, dict):
        columns = {str(field): v.check(Text, name, f"{where}.{field}") for field, name in value.items()}
    else:
        columns = {name: name for name in v.check(tuple[Text, ...], value, where)}
    if len(set(columns.values())) < len(columns):
        raise v.bad(where, value, "a column of its own for each field")
    return columns


@dataclass(frozen=True)
class ResultSettings:
    to: WrittenLocation | None = None
    table: Text | None = None
    columns: Annotated[dict[str, str], _columns] | None = None
    exact: bool = False
    explode: Text | None = None


@dataclass(frozen=True)
class Settings:
    name: FolderName = ""
    input: InputSettings = InputSettings()
    task: Annotated[TaskSettings, task_settings] = TaskSettings()
    retry: RetrySettings = RetrySettings()
    errors: tuple[Rule, ...] = ()
    # As written; each becomes FallbackSettings once the task that it inherits from is known.
    fallback: tuple[RawSection, ...] = ()
    stop: StopSettings = StopSettings()
    breaker: BreakerSettings = BreakerSettings()
    limits: LimitSettings = LimitSettings()
    results: ResultSettings = ResultSettings()
    # One of executors.EXECUTORS, which checks it.
    executor: Text = "thread"
    notify: Annotated[tuple[NotifySettings, ...], notify_settings] = ()


def check_table_settings(settings: Settings) -> None:
    results = settings.results
    if results.columns and not results.table:
        raise UsageError("results.columns needs results.table: it names that table's columns.")
    if results.table and not results.to:
        raise UsageError("results.table needs results.to: a SQLite file, or a database's URL.")
    if results.table and not settings.input.key:
        raise UsageError("results.table needs input.key: the column that its rows are found by.")
    if results.table and results.explode:
        raise UsageError(
            "results.explode cannot go with results.table, which has one row for each key. "
            "Remove it, and the list is one JSON cell."
        )
