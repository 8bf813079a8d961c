"""Tasks within tasks: steps, tools, reviewers and fallbacks, and what each inherits."""

import dataclasses
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any

from msgspec import Meta

from ..errors import UsageError
from . import command_line
from .cascade_check import check_cascade
from .cascade_settings import CascadeSettings
from .code import label
from .kinds import plugin_keys
from .request_headers import CREDENTIAL, VARIABLE, Headers
from .rule_settings import RetrySettings, Rule
from .sample_settings import check_samples
from .setting_types import Command, RawSection, Variable, web_address
from .task_settings import (
    TASK_KEYS,
    FallbackSettings,
    McpSettings,
    ModelCascadeSettings,
    PluginTaskSettings,
    StepSettings,
    TaskSettings,
    ToolSettings,
    task_settings,
)
from .values import Count, Duration, Text, check, check_keys, mapping

TOOL_TIMEOUT = 120.0

_KINDS = ("prompt", "embed", "python", "command", "steps")
_KEY_SOURCES = ("api_key_env", "api_key_command")
_ADDRESS = ("base_url", "endpoints", *_KEY_SOURCES, "headers", "protocol")
_ENDPOINT = ("model", *_ADDRESS, "params", "price", "stream", "idle_timeout")
_BOUNDS = ("max_steps", "max_tool_errors", "max_tool_result")
_QUESTION = ("prompt", "messages")
_CONVERSATION = (*_QUESTION, "system", "attachments", "tools", "reflect", *_BOUNDS)
_CHECKS = ("output", "check", "empty")
_CODE = ("timeout", "idempotent", "confirm")
_POLICY = ("retry", "errors", "fallback")
_STEP_KEYS = (
    "name",
    "optional",
    "for_each",
    "cost",
    "python",
    "command",
    "embed",
    *_ENDPOINT,
    *_CONVERSATION,
    *_CHECKS,
    *_CODE,
    *_POLICY,
    "approve",
)
_FALLBACK_KEYS = ("name", "cost", "python", "command", "cached", "value", *_ENDPOINT, *_CONVERSATION, *_CODE)
RESERVED_KEYS = {*TASK_KEYS, *_STEP_KEYS, *_FALLBACK_KEYS}
_TOOL_FALLBACK_KEYS = ("name", "python", "cached", "value", *_CODE)
_StepName = Annotated[
    str, Meta(pattern=r"^[^\W\d][\w-]*\Z", description="a name such as `notes`, for later steps to refer to")
]
_Expression = Annotated[str, Meta(pattern=r"\S", description='an expression such as "text|chunks(8000)"')]
_ToolName = Annotated[
    Text, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}\Z", description="up to 64 plain letters, digits, '_' and '-'")
]


def parts_of(task: TaskSettings) -> Iterator[TaskSettings]:
    """The task and its steps."""
    yield task
    yield from (step.task for step in task.steps)


def every_task(task: TaskSettings, fallbacks: Iterable[FallbackSettings] = ()) -> Iterator[TaskSettings]:
    yield task
    for inner in filter(None, [task.reflect, *(fallback.task for fallback in fallbacks)]):
        yield from every_task(inner)
    for part in (*task.steps, *task.tools):
        yield from every_task(part.task, part.fallbacks)
    if isinstance(task.cascade, ModelCascadeSettings):
        yield task.cascade.task


def model_settings(task: TaskSettings) -> TaskSettings:
    """Only those that say which model is called, and how."""
    return TaskSettings(**{key: getattr(task, key) for key in (*_ENDPOINT, "timeout")})


def resolve_task(task: TaskSettings, given: Mapping[str, Any], where: str) -> TaskSettings:
    """`given` is the task as written; what it does not name may be inherited, and so resolved already."""
    kinds = [kind for kind in _KINDS if getattr(task, kind)]
    if isinstance(task, PluginTaskSettings):
        kinds.append(task.plugin)
    if len(kinds) != 1:
        has = " and ".join(kinds) or "none"
        raise UsageError(f"{where} needs one of prompt, embed, python, command or steps; it has {has}.")
    if task.prompt and not task.model:
        raise UsageError(f"{where}.model is missing. Name one as provider/model, such as ollama/qwen3.")
    if task.cost and (task.model or task.steps):
        advice = (
            "Move it to a step" if task.steps else f"With {where}.model, batchrun counts the cost. Remove one"
        )
        raise UsageError(f"{where}.cost is for a function or a command that pays by itself. {advice}.")
    shared = (*_ENDPOINT, *_BOUNDS, "system", "dedupe")
    if task.embed:
        _check_embedding(task, given, where)
    for key in () if task.prompt or task.embed else (*_CONVERSATION, *shared):
        if key in given and not (task.steps and key in shared) and not (task.is_metered and key in _ENDPOINT):
            if key in _ENDPOINT and (task.python or task.command):
                raise UsageError(f"{where}.{key} needs {where}.model. Name the model that the task calls.")
            move = "Move it to a step" if task.steps else "Remove it"
            raise UsageError(f"{where}.{key} is only for prompts, and this task has `{kinds[0]}`. {move}.")
    _check_pool(task, where)
    check_samples(task, where)
    if task.via == "batch" and (
        not (task.prompt or task.embed) or task.stream or not task.idempotent or task.tools or task.reflect
    ):
        raise UsageError(
            f"{where}.via: batch takes a single prompt, with no tools, reflect or stream. Remove one."
        )
    if "idle_timeout" in given and not (task.stream or task.is_metered):
        raise UsageError(f"{where}.idle_timeout watches a stream. Add `stream: true`, or use `timeout`.")
    if task.approve:
        task = _needing_approval(task, given, where)
    if task.confirm and task.idempotent:
        raise UsageError(
            f"{where}.confirm is only asked with `idempotent: false`. Add that, or remove confirm."
        )
    if not task.idempotent and (task.steps or task.is_agent):
        part = "step" if task.steps else "tool"
        raise UsageError(f"{where}.idempotent belongs on each {part} that must not be repeated. Move it.")
    if task.workspace and task.via == "batch":
        raise UsageError(f"{where}.workspace needs live calls. Remove it, or `via: batch`.")
    if task.workspace and not task.idempotent:
        raise UsageError(
            f"{where}.workspace is made again after a kill, so the work in it must be safe to repeat. "
            "Use `steps`, and put `idempotent: false` on the one that pushes or sends."
        )
    if "tools" in given:
        tools = tuple(_tool(entry, f"{where}.tools.{index}") for index, entry in enumerate(task.tools))
        task = dataclasses.replace(task, tools=tools)
    if "reflect" in given:
        task = dataclasses.replace(task, reflect=_reviewer(given["reflect"], task, f"{where}.reflect"))
    if task.cascade:
        check_cascade(task, f"{where}.cascade")
    if task.cascade and not task.cascade.is_local:
        cascade = _with_first_model(task.cascade, given["cascade"]["first"], task, f"{where}.cascade.first")
        task = dataclasses.replace(task, cascade=cascade)
    return _with_steps(task, given, where) if task.steps else task


def _with_first_model(
    cascade: CascadeSettings, written: Any, task: TaskSettings, where: str
) -> ModelCascadeSettings:
    raw = written if isinstance(written, Mapping) else {"model": written}
    raw = mapping(raw, where, ("model", *_ADDRESS, "params", "price", "timeout"))
    # Its answers are a few tokens long, and their logprobs are read from whole replies.
    endpoint = [key for key in _endpoint_keys(raw, task) if key not in ("stream", "idle_timeout")]
    question = (*_QUESTION, "system", "attachments", "output", "empty")
    own = _inherit(raw, task, [*endpoint, *question, "timeout"], where)
    if all(getattr(own, key) == getattr(task, key) for key in ("model", "base_url", "endpoints", "params")):
        raise UsageError(
            f"{where} is {own.model!r}, the job's own model. Name a cheaper one, or use `first: local`."
        )
    return ModelCascadeSettings(**vars(cascade), task=own)


def _check_embedding(task: TaskSettings, given: Mapping[str, Any], where: str) -> None:
    if not task.model:
        raise UsageError(f"{where}.model is missing. Name one such as openai/text-embedding-3-small.")
    unused = (*_CONVERSATION, "stream", "protocol", "output", "empty", "approve", "workspace")
    for key in (key for key in unused if key in given):
        raise UsageError(f"{where}.{key} cannot go with `embed`, whose output is a vector. Remove it.")
    if task.output or not task.idempotent:
        key = "output" if task.output else "idempotent"
        raise UsageError(f"`{key}` cannot go with {where}.embed, whose output is a vector. Remove it.")
    if "dimensions" in (params := task.params or {}):
        check(Count, params["dimensions"], f"{where}.params.dimensions")


def _needing_approval(task: TaskSettings, given: Mapping[str, Any], where: str) -> TaskSettings:
    if task.steps or task.is_agent:
        part = "step" if task.steps else "tool"
        raise UsageError(f"{where}.approve belongs on each {part} that needs a person's word. Move it.")
    if task.via == "batch":
        raise UsageError(f"{where}.approve needs live calls, so it cannot go with `via: batch`. Remove one.")
    # What is approved once must be done once, unless the job says that it is safe to repeat.
    return task if task.prompt or "idempotent" in given else dataclasses.replace(task, idempotent=False)


def _with_no_way_round(fallback: TaskSettings, task: TaskSettings) -> TaskSettings:
    """Where a task needs approval, so do those actions of its fallback that its own question leaves out."""
    if not any(part.approve for part in every_task(task)):
        return fallback

    def asking(part: TaskSettings) -> TaskSettings:
        return (
            dataclasses.replace(part, approve=True) if part.approve is None and not part.idempotent else part
        )

    if fallback.tools and fallback.tools != task.tools:
        tools = tuple(dataclasses.replace(tool, task=asking(tool.task)) for tool in fallback.tools)
        return dataclasses.replace(fallback, tools=tools)
    return fallback if task.approve else asking(fallback)


def _inherit(raw: Mapping[str, Any], parent: TaskSettings, keys: Iterable[str], where: str) -> TaskSettings:
    if raw.keys() & _QUESTION:
        keys = [key for key in keys if key not in _QUESTION and (key != "attachments" or "prompt" in raw)]
    inherited = {key: getattr(parent, key) for key in keys if key not in raw}
    task = dataclasses.replace(task_settings(raw, where), **inherited)
    if "endpoints" in raw and parent.base_url and not all(member.base_url for member in task.endpoints):
        raise UsageError(
            f"{where}.endpoints does not inherit base_url, so its keys could go to the wrong server. "
            "Give each entry a base_url."
        )
    _check_pool(task, where)
    return task


def _check_pool(task: TaskSettings, where: str) -> None:
    """A key is written beside the one server that it is for."""
    if not task.endpoints:
        return
    shared = [key for key in ("base_url", *_KEY_SOURCES) if getattr(task, key)]
    shared += [f"headers.{name}" for name in task.headers or () if CREDENTIAL.search(name.lower())]
    if shared:
        raise UsageError(
            f"{where}.{shared[0]} cannot go with `endpoints`, where each entry has its own address and key. "
            f"Move it into the entries of {where}.endpoints that it is for."
        )
    if task.via == "batch":
        raise UsageError(
            f"{where}.via: batch submits to one account, so it cannot go with `endpoints`. Remove one."
        )


def _endpoint_keys(raw: Mapping[str, Any], parent: TaskSettings) -> list[str]:
    keys = ["model", "params", "stream", "idle_timeout"]
    model = str(raw.get("model", parent.model))
    provider, slash, _ = model.partition("/")
    # Another provider's model must not get this one's address, nor its key.
    has_address = "base_url" in raw or "endpoints" in raw
    if not has_address and (not slash or (parent.model or model).startswith(f"{provider}/")):
        keys += _ADDRESS
    if raw.keys() & _KEY_SOURCES:
        keys = [key for key in keys if key not in _KEY_SOURCES]
    if model == (parent.model or model):
        keys.append("price")
    return keys


def _reviewer(written: Any, task: TaskSettings, where: str) -> TaskSettings | None:
    """Its `prompt` is what to look for."""
    if written is None or written is False:
        return None
    raw = {} if written is True else {"prompt": written} if isinstance(written, str) else written
    raw = mapping(raw, where, ("prompt", *_ENDPOINT))
    return _inherit(raw, task, [*_endpoint_keys(raw, task), "timeout"], where)


def _take(raw: dict[str, Any], key: str, kind: Any, where: str, default: Any = None) -> Any:
    """Remove a key that is not the task's own, and return its checked value."""
    return check(kind, raw.pop(key), f"{where}.{key}") if key in raw else default


def _take_policy(raw: dict[str, Any], where: str) -> tuple[dict[str, Any], Any, Any]:
    return (
        check_keys(RetrySettings, raw.pop("retry", None), f"{where}.retry"),
        _take(raw, "errors", tuple[Rule, ...], where, ()),
        _take(raw, "fallback", tuple[RawSection, ...], where, ()),
    )


def _with_steps(task: TaskSettings, given: Mapping[str, Any], where: str) -> TaskSettings:
    steps: list[StepSettings] = []
    for index, written in enumerate(task.steps):
        place, is_last = f"{where}.steps.{index}", index == len(task.steps) - 1
        if "samples" in mapping(written, place):
            raise UsageError(f"{place}.samples: only a task that is a single prompt has samples. Remove it.")
        raw = mapping(written, place, [*_STEP_KEYS, *plugin_keys(written, _STEP_KEYS, place)])
        name = check(_StepName, raw.pop("name", None), f"{place}.name")
        if name in ("task", "input", *(step.name for step in steps)):
            raise UsageError(f"{place}.name {name!r} is taken. Give each step its own.")
        optional = _take(raw, "optional", bool, place, False)
        for_each = _take(raw, "for_each", _Expression, place)
        retry, errors, fallbacks = _take_policy(raw, place)
        keys = [*_endpoint_keys(raw, task), "system", *_BOUNDS] if raw.keys() & _QUESTION else []
        if not keys and "model" in raw:
            keys = _endpoint_keys(raw, task)
        if "embed" in raw:
            keys = _endpoint_keys(raw, task)
            if raw.get("model", task.model) != task.model:
                # They are those of a chat model.
                keys.remove("params")
        if is_last and optional:
            raise UsageError(f"{place} gives the result, so it cannot be optional. Give it a `fallback`.")
        if is_last and for_each:
            for key in (key for key in _CHECKS if key in given):
                raise UsageError(f"{where}.{key} cannot judge a list from `for_each`. Move it to {place}.")
        elif is_last:
            for key in (key for key in _CHECKS if key in given and key in raw):
                raise UsageError(f"{where}.{key} and {place}.{key} both judge the result. Keep one.")
            keys += _CHECKS
        own = resolve_task(_inherit(raw, task, keys, place), raw, place)
        spares = resolve_fallbacks(fallbacks, own, f"{place}.fallback")
        steps.append(StepSettings(name, own, place, retry, errors, spares, optional, for_each))
    checks = {key: getattr(steps[-1].task, key) for key in _CHECKS}
    if steps[-1].for_each:
        checks = {"output": _list_schema(steps[-1])}
    timeout = task.timeout if "timeout" in given else math.inf
    return dataclasses.replace(task, steps=tuple(steps), timeout=timeout, **checks)


def _list_schema(step: StepSettings) -> dict[str, Any]:
    """Of all its elements' outputs. References in a schema start from the top, so definitions go there."""
    each = dict(step.task.output or {})
    top: dict[str, Any] = {key: each.pop(key) for key in ("$schema", "$defs", "definitions") if key in each}
    return {**top, "type": "array", "items": each}


def _server(raw: dict[str, Any], idempotent: bool | None, where: str) -> McpSettings:
    written = _take(raw, "mcp", Command, where)
    only = _take(raw, "only", tuple[Text, ...], where, ())
    if not (isinstance(written, str) and re.match(r"\w+://|\$\{", written)):
        if "headers" in raw:
            raise UsageError(
                f"{where}.headers is only for a server at a URL. Name a command's variables in `env`."
            )
        variables = _take(raw, "env", tuple[Variable, ...], where, ())
        return McpSettings(only, idempotent, command_line.split(written, f"{where}.mcp"), variables)
    if "env" in raw:
        raise UsageError(
            f"{where}.env is only for a server that is a command. Use `headers`, with ${{NAME}}."
        )
    if not VARIABLE.search(written):
        check_address(written, f"{where}.mcp")
    return McpSettings(only, idempotent, url=written, headers=_take(raw, "headers", Headers, where, {}))


def check_address(url: str, where: str, written: str | None = None) -> None:
    """Of an MCP server. An error shows it as `written`, since its variables may hold a key."""
    try:
        web_address(url, where)
    except UsageError:
        shown = re.sub(r"//[^/]*@", "//...@", written or url)
        raise UsageError(
            f"{where} is {shown!r}; it must be a URL such as https://host/mcp, with passwords in `headers`."
        ) from None


def _tool(written: Any, where: str) -> ToolSettings:
    raw = dict(written) if isinstance(written, Mapping) else {"python": written}
    own_keys = ("mcp", "env", "headers", "only") if "mcp" in raw else ("python", "name", "description")
    raw = mapping(raw, where, (*own_keys, *_CODE, *_POLICY, "approve"))
    retry, errors, fallbacks = _take_policy(raw, where)
    extra = {key: raw.pop(key) for key in own_keys if key in raw and key != "python"}
    task = check(TaskSettings, {"timeout": TOOL_TIMEOUT, "empty": [], **raw}, where)
    for index, fallback in enumerate(fallbacks):
        mapping(fallback, f"{where}.fallback.{index}", _TOOL_FALLBACK_KEYS)
    if "mcp" in extra:
        server = _server(extra, task.idempotent if "idempotent" in raw else None, where)
        task = dataclasses.replace(task, idempotent=bool(server.idempotent))
        spares = resolve_fallbacks(fallbacks, task, f"{where}.fallback")
        return ToolSettings("", task, where, retry, errors, spares, mcp=server)
    if not task.python:
        raise UsageError(f"{where} needs `python: file.py:function` or `mcp:` with a command or a URL.")
    name = _take(extra, "name", Text, where, label(task.python))
    if "idempotent" not in raw and not task.approve:
        raise UsageError(
            f"{where} ({name}) must say whether it is safe to repeat. Add `idempotent: true` if it only "
            "looks things up, or `idempotent: false` if it pays, sends or changes something."
        )
    check(_ToolName, name, f"{where}.name")
    description = _take(extra, "description", Text, where)
    task = resolve_task(task, raw, where)
    spares = resolve_fallbacks(fallbacks, task, f"{where}.fallback")
    return ToolSettings(name, task, where, retry, errors, spares, description=description)


def resolve_fallbacks(
    written: Iterable[Mapping[str, Any]], task: TaskSettings, where: str
) -> tuple[FallbackSettings, ...]:
    made: dict[str, FallbackSettings] = {}
    for index, raw in enumerate(written):
        fallback = _fallback(raw, task, f"{where}.{index}")
        name = fallback.name
        if name in made or name in ("task", *(step.name for step in task.steps)):
            if "name" in raw:
                raise UsageError(f"{where}.{index}.name {name!r} is taken. Give each fallback its own.")
            name = f"{name}-{index + 1}"
        made[name] = dataclasses.replace(fallback, name=name)
    return tuple(made.values())


def _refuse_other_vectors(model: str, task: TaskSettings, where: str) -> None:
    if model.rpartition("/")[2] != str(task.model).rpartition("/")[2]:
        raise UsageError(
            f"{where}.model is {model!r}, whose vectors cannot be compared with those of {task.model!r}. "
            "Name the same model at another server, or remove the fallback."
        )


def _fallback(written: Mapping[str, Any], task: TaskSettings, where: str) -> FallbackSettings:
    plugins = plugin_keys(written, _FALLBACK_KEYS, where)
    raw = mapping(written, where, [*_FALLBACK_KEYS, *plugins])
    name = _take(raw, "name", Text, where)
    if raw.keys() == {"value"}:
        return FallbackSettings(name or "value", value=raw["value"])
    if raw.keys() == {"cached"}:
        return FallbackSettings(name or "cached", cached=_take(raw, "cached", Duration, where))
    if not raw or raw.keys() & {"value", "cached"}:
        raise UsageError(f"{where} needs exactly one of model, python, command, cached or value.")
    keys = [*_CHECKS, "timeout"] if task.timeout < math.inf else [*_CHECKS]
    if raw.keys() & {"python", "command", *plugins}:
        keys += ["idempotent", *(_endpoint_keys(raw, task) if "model" in raw else ())]
    elif task.is_metered and not raw.keys() & _QUESTION:
        keys += [*_endpoint_keys(raw, task), "python", "command", "idempotent"]
    elif task.embed and not raw.keys() & _QUESTION:
        _refuse_other_vectors(str(raw.get("model", task.model)), task, where)
        keys += [*_endpoint_keys(raw, task), "embed"]
    elif raw.keys() & _QUESTION or task.prompt:
        keys += [*_endpoint_keys(raw, task), *_CONVERSATION]
    else:
        raise UsageError(f"{where}.prompt is missing: the task has none for the model to inherit.")
    own = _inherit(raw, task, keys, where)
    if own.reflect and "reflect" not in raw and own.reflect.model == task.model:
        # Or its reviewer would be the very model that has just failed.
        own = dataclasses.replace(own, reflect=_reviewer(own.reflect.prompt or True, own, where))
    own = _with_no_way_round(resolve_task(own, raw, where), task)
    usual = label(own.python) if "python" in raw and own.python else own.model or own.kind
    return FallbackSettings(name or usual, own)
