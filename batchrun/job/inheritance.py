"""Tasks within tasks: steps, tools, reviewers and fallbacks, and what each inherits."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from msgspec import Meta

from ..errors import UsageError
from .cascade_check import check_cascade
from .cascade_settings import CascadeSettings
from .code import label
from .kinds import plugin_keys
from .mcp_entry import mcp_server
from .rule_settings import RetrySettings, Rule
from .setting_types import RawSection
from .task_check import check_actions, check_pool, check_task
from .task_keys import (
    ADDRESS,
    BOUNDS,
    CHECKS,
    CODE,
    CONVERSATION,
    ENDPOINT,
    FALLBACK_KEYS,
    KEY_SOURCES,
    POLICY,
    QUESTION,
    STEP_KEYS,
    TOOL_FALLBACK_KEYS,
)
from .task_parts import every_task
from .task_settings import (
    FallbackSettings,
    ModelCascadeSettings,
    StepSettings,
    TaskSettings,
    ToolSettings,
    task_settings,
)
from .values import Duration, Text, check, check_keys, mapping, take

TOOL_TIMEOUT = 120.0

_StepName = Annotated[
    str, Meta(pattern=r"^[^\W\d][\w-]*\Z", description="a name such as `notes`, for later steps to refer to")
]
_Expression = Annotated[str, Meta(pattern=r"\S", description='an expression such as "text|chunks(8000)"')]
_ToolName = Annotated[
    Text, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}\Z", description="up to 64 plain letters, digits, '_' and '-'")
]


def model_settings(task: TaskSettings) -> TaskSettings:
    """Only those that say which model is called, and how."""
    return TaskSettings(**{key: getattr(task, key) for key in (*ENDPOINT, "timeout")})


def resolve_task(task: TaskSettings, given: Mapping[str, Any], where: str) -> TaskSettings:
    """`given` is the task as written; what it does not name may be inherited, and so resolved already."""
    check_task(task, given, where)
    # What is approved once must be done once, unless the job says that it is safe to repeat.
    if task.approve and not task.prompt and "idempotent" not in given:
        task = dataclasses.replace(task, idempotent=False)
    check_actions(task, where)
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
    raw = mapping(raw, where, ("model", *ADDRESS, "params", "price", "timeout"))
    # Its answers are a few tokens long, and their logprobs are read from whole replies.
    endpoint = [key for key in _endpoint_keys(raw, task) if key not in ("stream", "idle_timeout")]
    question = (*QUESTION, "system", "attachments", "output", "empty")
    own = _inherit(raw, task, [*endpoint, *question, "timeout"], where)
    if all(getattr(own, key) == getattr(task, key) for key in ("model", "base_url", "endpoints", "params")):
        raise UsageError(
            f"{where} is {own.model!r}, the job's own model. Name a cheaper one, or use `first: local`."
        )
    return ModelCascadeSettings(**vars(cascade), task=own)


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
    if raw.keys() & QUESTION:
        keys = [key for key in keys if key not in QUESTION and (key != "attachments" or "prompt" in raw)]
    inherited = {key: getattr(parent, key) for key in keys if key not in raw}
    task = dataclasses.replace(task_settings(raw, where), **inherited)
    if "endpoints" in raw and parent.base_url and not all(member.base_url for member in task.endpoints):
        raise UsageError(
            f"{where}.endpoints does not inherit base_url, so its keys could go to the wrong server. "
            "Give each entry a base_url."
        )
    check_pool(task, where)
    return task


def _endpoint_keys(raw: Mapping[str, Any], parent: TaskSettings) -> list[str]:
    keys = ["model", "params", "stream", "idle_timeout"]
    model = str(raw.get("model", parent.model))
    provider, slash, _ = model.partition("/")
    # Another provider's model must not get this one's address, nor its key.
    has_address = "base_url" in raw or "endpoints" in raw
    if not has_address and (not slash or (parent.model or model).startswith(f"{provider}/")):
        keys += ADDRESS
    if raw.keys() & KEY_SOURCES:
        keys = [key for key in keys if key not in KEY_SOURCES]
    if model == (parent.model or model):
        keys.append("price")
    return keys


def _reviewer(written: Any, task: TaskSettings, where: str) -> TaskSettings | None:
    """Its `prompt` is what to look for."""
    if written is None or written is False:
        return None
    raw = {} if written is True else {"prompt": written} if isinstance(written, str) else written
    raw = mapping(raw, where, ("prompt", *ENDPOINT))
    return _inherit(raw, task, [*_endpoint_keys(raw, task), "timeout"], where)


def _take_policy(raw: dict[str, Any], where: str) -> tuple[dict[str, Any], Any, Any]:
    return (
        check_keys(RetrySettings, raw.pop("retry", None), f"{where}.retry"),
        take(raw, "errors", tuple[Rule, ...], where, ()),
        take(raw, "fallback", tuple[RawSection, ...], where, ()),
    )


def _with_steps(task: TaskSettings, given: Mapping[str, Any], where: str) -> TaskSettings:
    steps: list[StepSettings] = []
    for index, written in enumerate(task.steps):
        place, is_last = f"{where}.steps.{index}", index == len(task.steps) - 1
        if "samples" in mapping(written, place):
            raise UsageError(f"{place}.samples: only a task that is a single prompt has samples. Remove it.")
        raw = mapping(written, place, [*STEP_KEYS, *plugin_keys(written, STEP_KEYS, place)])
        name = check(_StepName, raw.pop("name", None), f"{place}.name")
        if name in ("task", "input", *(step.name for step in steps)):
            raise UsageError(f"{place}.name {name!r} is taken. Give each step its own.")
        optional = take(raw, "optional", bool, place, False)
        for_each = take(raw, "for_each", _Expression, place)
        retry, errors, fallbacks = _take_policy(raw, place)
        keys = [*_endpoint_keys(raw, task), "system", *BOUNDS] if raw.keys() & QUESTION else []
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
            for key in (key for key in CHECKS if key in given):
                raise UsageError(f"{where}.{key} cannot judge a list from `for_each`. Move it to {place}.")
        elif is_last:
            for key in (key for key in CHECKS if key in given and key in raw):
                raise UsageError(f"{where}.{key} and {place}.{key} both judge the result. Keep one.")
            keys += CHECKS
        own = resolve_task(_inherit(raw, task, keys, place), raw, place)
        spares = resolve_fallbacks(fallbacks, own, f"{place}.fallback")
        steps.append(StepSettings(name, own, place, retry, errors, spares, optional, for_each))
    checks = {key: getattr(steps[-1].task, key) for key in CHECKS}
    if steps[-1].for_each:
        checks = {"output": _list_schema(steps[-1])}
    timeout = task.timeout if "timeout" in given else math.inf
    return dataclasses.replace(task, steps=tuple(steps), timeout=timeout, **checks)


def _list_schema(step: StepSettings) -> dict[str, Any]:
    """Of all its elements' outputs. References in a schema start from the top, so definitions go there."""
    each = dict(step.task.output or {})
    top: dict[str, Any] = {key: each.pop(key) for key in ("$schema", "$defs", "definitions") if key in each}
    return {**top, "type": "array", "items": each}


def _tool(written: Any, where: str) -> ToolSettings:
    raw = dict(written) if isinstance(written, Mapping) else {"python": written}
    own_keys = ("mcp", "env", "headers", "only") if "mcp" in raw else ("python", "name", "description")
    raw = mapping(raw, where, (*own_keys, *CODE, *POLICY, "approve"))
    retry, errors, fallbacks = _take_policy(raw, where)
    extra = {key: raw.pop(key) for key in own_keys if key in raw and key != "python"}
    task = check(TaskSettings, {"timeout": TOOL_TIMEOUT, "empty": [], **raw}, where)
    for index, fallback in enumerate(fallbacks):
        mapping(fallback, f"{where}.fallback.{index}", TOOL_FALLBACK_KEYS)
    if "mcp" in extra:
        server = mcp_server(extra, task.idempotent if "idempotent" in raw else None, where)
        task = dataclasses.replace(task, idempotent=bool(server.idempotent))
        spares = resolve_fallbacks(fallbacks, task, f"{where}.fallback")
        return ToolSettings("", task, where, retry, errors, spares, mcp=server)
    if not task.python:
        raise UsageError(f"{where} needs `python: file.py:function` or `mcp:` with a command or a URL.")
    name = take(extra, "name", Text, where, label(task.python))
    if "idempotent" not in raw and not task.approve:
        raise UsageError(
            f"{where} ({name}) must say whether it is safe to repeat. Add `idempotent: true` if it only "
            "looks things up, or `idempotent: false` if it pays, sends or changes something."
        )
    check(_ToolName, name, f"{where}.name")
    description = take(extra, "description", Text, where)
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
    plugins = plugin_keys(written, FALLBACK_KEYS, where)
    raw = mapping(written, where, [*FALLBACK_KEYS, *plugins])
    name = take(raw, "name", Text, where)
    if raw.keys() == {"value"}:
        return FallbackSettings(name or "value", value=raw["value"])
    if raw.keys() == {"cached"}:
        return FallbackSettings(name or "cached", cached=take(raw, "cached", Duration, where))
    if not raw or raw.keys() & {"value", "cached"}:
        raise UsageError(f"{where} needs exactly one of model, python, command, cached or value.")
    keys = [*CHECKS, "timeout"] if task.timeout < math.inf else [*CHECKS]
    if raw.keys() & {"python", "command", *plugins}:
        keys += ["idempotent", *(_endpoint_keys(raw, task) if "model" in raw else ())]
    elif task.is_metered and not raw.keys() & QUESTION:
        keys += [*_endpoint_keys(raw, task), "python", "command", "idempotent"]
    elif task.embed and not raw.keys() & QUESTION:
        _refuse_other_vectors(str(raw.get("model", task.model)), task, where)
        keys += [*_endpoint_keys(raw, task), "embed"]
    elif raw.keys() & QUESTION or task.prompt:
        keys += [*_endpoint_keys(raw, task), *CONVERSATION]
    else:
        raise UsageError(f"{where}.prompt is missing: the task has none for the model to inherit.")
    own = _inherit(raw, task, keys, where)
    if own.reflect and "reflect" not in raw and own.reflect.model == task.model:
        # Or its reviewer would be the very model that has just failed.
        own = dataclasses.replace(own, reflect=_reviewer(own.reflect.prompt or True, own, where))
    own = _with_no_way_round(resolve_task(own, raw, where), task)
    usual = label(own.python) if "python" in raw and own.python else own.model or own.kind
    return FallbackSettings(name or usual, own)
