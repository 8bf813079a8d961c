"""Every key of the job file, with its check and its default."""

import dataclasses
import difflib
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args
from urllib.parse import urlsplit

from .. import jsontext
from ..errors import ERROR_TYPES, PERSON_TYPES, UsageError
from . import values as v
from .input_settings import InputSettings
from .output import output_schema
from .request_headers import headers
from .values import setting

Code = str | Callable[..., Any]
# What becomes of a row that has changed since it acted.
OnChange = Literal["ask", "keep", "act"]
MAX_CONCURRENCY = 10_000
TOKEN_CAPS = {"max_tokens", "max_completion_tokens", "max_output_tokens"}


def code(value: Any, where: str) -> Code:
    if callable(value) or (isinstance(value, str) and re.fullmatch(r".+:[\w.]+", value)):
        return value  # type: ignore[no-any-return]
    raise v.bad(where, value, "file.py:function or module:function")


def folder_name(value: Any, where: str) -> str:
    name = v.text(value, where)
    if not re.fullmatch(r"\w[\w .()+@=-]{0,79}", name):
        raise v.bad(
            where, value, "usable as a folder name: up to 80 letters, digits, spaces, '.', '_' and '-'"
        )
    return name


def web_address(value: Any, where: str) -> str:
    url = v.text(value, where)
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


def variable(value: Any, where: str) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z_]\w*", value):
        # The value is left out of the message: it is most likely the key itself.
        raise UsageError(
            f"{where} must be the name of an environment variable, such as MY_API_KEY, not a key."
        )
    return value


def _json(value: Any, where: str) -> Any:
    try:
        return jsontext.loads(jsontext.dumps(value))
    except (TypeError, ValueError):
        raise v.bad(where, value, "something that JSON can hold") from None


def _params(value: Any, where: str) -> dict[str, Any]:
    params = v.mapping(_json(value, where), where)
    for name in sorted(params.keys() & {"model", "messages", "input", "stream", "tools"}):
        raise UsageError(f"{where}.{name} is not a parameter that a job can set. Remove it.")
    for name in params.keys() & TOKEN_CAPS:
        v.count(params[name], f"{where}.{name}")
    return params


def command_words(value: Any, where: str) -> str | tuple[str, ...]:
    if not isinstance(value, list | tuple) or not value:
        return v.text(value, where)
    for index, argument in enumerate(value):
        if not isinstance(argument, str | int | float):
            raise v.bad(f"{where}.{index}", argument, 'text: write "{{ name }}" in quotes')
    return tuple(jsontext.as_text(argument) for argument in value)


def _concurrency(value: Any, where: str) -> int | None:
    if value == "auto":
        return None
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= MAX_CONCURRENCY:
        raise v.bad(where, value, f"`auto` or a whole number from 1 to {MAX_CONCURRENCY:,}")
    return value


def _when(value: Any, where: str) -> Code:
    if callable(value) or ":" in str(value):
        return code(value, where)
    name = v.text(value, where)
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


@dataclass(frozen=True)
class PriceSettings:
    """US dollars for a million tokens. Cached tokens cost as much as others unless they are priced."""

    input: float = setting(v.amount)
    output: float = setting(v.amount)
    cached_input: float | None = setting(v.amount)
    cache_write: float | None = setting(v.amount)


def _price(value: Any, where: str) -> PriceSettings:
    price = v.build(PriceSettings, value, where)
    if None in (price.input, price.output):
        raise v.bad(where, value, "dollars for a million tokens, as in {input: 0.25, output: 2}")
    return price


@dataclass(frozen=True)
class TaskSettings:
    prompt: str | None = setting(v.template)
    system: str | None = setting(v.template)
    attachments: tuple[str, ...] = setting(v.list_of(v.text), ())
    model: str | None = setting(v.text)
    base_url: str | None = setting(web_address)
    api_key_env: str | None = setting(variable)
    api_key_command: str | tuple[str, ...] | None = setting(command_words)
    headers: dict[str, str] | None = setting(headers)
    protocol: str | None = setting(v.one_of("chat", "messages", "responses"))
    params: dict[str, Any] | None = setting(_params)
    price: PriceSettings | None = setting(_price)
    via: str = setting(v.one_of("live", "batch"), "live")
    dedupe: bool = setting(v.boolean, False)
    stream: bool = setting(v.boolean, False)
    idle_timeout: float = setting(v.time_limit, 120.0)
    max_steps: int = setting(v.count, 20)
    max_tool_errors: int = setting(v.whole, 10)
    max_tool_result: int = setting(v.count, 50_000)
    max_item_cost: float | None = setting(v.positive)
    python: Code | None = setting(code)
    command: str | tuple[str, ...] | None = setting(command_words)
    timeout: float = setting(v.time_limit, 600.0)
    idempotent: bool = setting(v.boolean, True)
    confirm: Code | None = setting(code)
    on_change: OnChange = setting(v.one_of(*get_args(OnChange)), "ask")
    output: dict[str, Any] | None = setting(output_schema)
    check: Code | None = setting(code)
    empty: tuple[Any, ...] = setting(v.list_of(_json), (None, "", {}))
    # These inherit from the task around them, so `resolve_task` makes them from what is written.
    tools: tuple["ToolSettings", ...] = setting(v.list_of(v.anything), ())
    steps: tuple["StepSettings", ...] = setting(v.list_of(v.anything), ())
    reflect: "TaskSettings | None" = setting(v.anything)

    @property
    def kind(self) -> str:
        return "steps" if self.steps else "python" if self.python else "command" if self.command else "prompt"

    @property
    def is_agent(self) -> bool:
        return bool(self.tools or self.reflect)


@dataclass(frozen=True)
class FallbackSettings:
    """One of `task`, `cached` or `value`."""

    name: str
    task: TaskSettings | None = None
    cached: float | None = None
    value: Any = None

    @property
    def kind(self) -> str:
        return self.task.kind if self.task else "value" if self.cached is None else "cached"


@dataclass(frozen=True)
class RetrySettings:
    attempts: int = setting(v.count, 3)
    backoff: str = setting(v.one_of("exponential", "fixed"), "exponential")
    wait: float = setting(v.duration, 0.5)
    max_wait: float = setting(v.duration, 60.0)
    deadline: float = setting(v.duration, 1800.0)
    jitter: float = setting(v.fraction, 0.25)


@dataclass(frozen=True)
class RuleSettings:
    when: tuple[Code, ...] = setting(v.list_of(_when), ())
    then: str | None = setting(v.one_of("fail", "fallback", "skip", "stop"))
    # Only the retry keys that the rule itself sets.
    retry: dict[str, Any] = dataclasses.field(default_factory=dict)
    name: str = ""


RETRY_KEYS = tuple(field.name for field in dataclasses.fields(RetrySettings))


def rule(value: Any, where: str) -> RuleSettings:
    raw = v.mapping(value, where)
    v.reject_unknown(raw, ("when", "then", *RETRY_KEYS), where)
    given = retry_keys({key: raw.pop(key) for key in RETRY_KEYS if key in raw}, where)
    made = v.build(RuleSettings, raw, where)
    if not made.when:
        raise UsageError(f"{where} needs `when`: the errors that it is for, such as [Timeout, 503].")
    for name in (name for name in made.when if name in PERSON_TYPES):
        if given or made.then not in ("fail", "stop"):
            raise UsageError(
                f"{where}: {name} takes only `then: fail` or `then: stop`, as the row needs a person's word."
            )
    return dataclasses.replace(made, retry=given, name=where)


def retry_keys(value: Any, where: str) -> dict[str, Any]:
    """Only those that are given: the rest come from the job."""
    retry = v.build(RetrySettings, value, where)
    return {key: getattr(retry, key) for key in value or ()}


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


@dataclass(frozen=True)
class McpSettings:
    command: tuple[str, ...]
    env: tuple[str, ...]
    only: tuple[str, ...]
    # None leaves it to each tool's annotations.
    idempotent: bool | None


@dataclass(frozen=True)
class ToolSettings(StepSettings):
    description: str | None = None
    mcp: McpSettings | None = None


@dataclass(frozen=True)
class StopSettings:
    failure_rate: float = setting(v.fraction, 0.5)
    window: int = setting(v.count, 200)
    min_items: int | None = setting(v.count)
    max_failures: int | None = setting(v.count)


@dataclass(frozen=True)
class BreakerSettings:
    failure_rate: float = setting(v.fraction, 0.8)
    min_calls: int = setting(v.count, 20)
    cooldown: float = setting(v.time_limit, 1.0)
    give_up: float = setting(v.duration, 300.0)


@dataclass(frozen=True)
class LimitSettings:
    concurrency: int | None = setting(_concurrency)
    rpm: float | None = setting(v.positive)
    tpm: float | None = setting(v.positive)
    max_cost: float | None = setting(v.positive)
    max_runtime: float | None = setting(v.time_limit)


@dataclass(frozen=True)
class ResultSettings:
    exact: bool = setting(v.boolean, False)


@dataclass(frozen=True)
class Settings:
    name: str = setting(folder_name, "")
    input: InputSettings = setting(v.section_of(InputSettings), InputSettings())
    task: TaskSettings = setting(v.section_of(TaskSettings), TaskSettings())
    retry: RetrySettings = setting(v.section_of(RetrySettings), RetrySettings())
    errors: tuple[RuleSettings, ...] = setting(v.list_of(rule), ())
    # As written; each becomes FallbackSettings once the task that it inherits from is known.
    fallback: tuple[dict[str, Any], ...] = setting(v.list_of(v.mapping), ())
    stop: StopSettings = setting(v.section_of(StopSettings), StopSettings())
    breaker: BreakerSettings = setting(v.section_of(BreakerSettings), BreakerSettings())
    limits: LimitSettings = setting(v.section_of(LimitSettings), LimitSettings())
    results: ResultSettings = setting(v.section_of(ResultSettings), ResultSettings())
    executor: str = setting(v.one_of("thread", "process", "ray"), "thread")
    notify: str | tuple[str, ...] | None = setting(command_words)
