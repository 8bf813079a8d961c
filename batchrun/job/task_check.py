"""Which settings of one task can go together."""

from collections.abc import Mapping
from typing import Any

from ..errors import UsageError, nearest
from .request_headers import CREDENTIAL
from .task_keys import BOUNDS, CONVERSATION, ENDPOINT, KEY_SOURCES, KINDS
from .task_settings import PluginTaskSettings, TaskSettings
from .values import Count, check


def check_task(task: TaskSettings, given: Mapping[str, Any], where: str) -> None:
    """`given` is the task as written, without what it inherits."""
    kinds = [kind for kind in KINDS if getattr(task, kind)]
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
    shared = (*ENDPOINT, *BOUNDS, "system", "dedupe")
    if task.embed:
        _check_embedding(task, given, where)
    for key in () if task.prompt or task.embed else (*CONVERSATION, *shared):
        if key in given and not (task.steps and key in shared) and not (task.is_metered and key in ENDPOINT):
            if key in ENDPOINT and (task.python or task.command):
                raise UsageError(f"{where}.{key} needs {where}.model. Name the model that the task calls.")
            move = "Move it to a step" if task.steps else "Remove it"
            raise UsageError(f"{where}.{key} is only for prompts, and this task has `{kinds[0]}`. {move}.")
    check_pool(task, where)
    _check_samples(task, where)
    if task.via == "batch" and (
        not (task.prompt or task.embed) or task.stream or not task.idempotent or task.tools or task.reflect
    ):
        raise UsageError(
            f"{where}.via: batch takes a single prompt, with no tools, reflect or stream. Remove one."
        )
    if "idle_timeout" in given and not (task.stream or task.is_metered):
        raise UsageError(f"{where}.idle_timeout watches a stream. Add `stream: true`, or use `timeout`.")
    if task.approve:
        _check_approval(task, where)


def check_actions(task: TaskSettings, where: str) -> None:
    """The settings that go by whether the task is safe to repeat."""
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


def check_pool(task: TaskSettings, where: str) -> None:
    """A key is written beside the one server that it is for."""
    if not task.endpoints:
        return
    shared = [key for key in ("base_url", *KEY_SOURCES) if getattr(task, key)]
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


def beyond_a_plain_prompt(task: TaskSettings) -> str | None:
    """The first setting that keeps a prompt from being asked live, and as often as batchrun likes."""
    settings = {
        "tools": task.tools,
        "reflect": task.reflect,
        "via: batch": task.via == "batch",
        "approve": task.approve,
        "idempotent: false": not task.idempotent,
        "workspace": task.workspace,
    }
    return next((name for name, is_set in settings.items() if is_set), None)


def _check_samples(task: TaskSettings, where: str) -> None:
    fields = list((task.output or {}).get("properties", ()))
    for name in (name for name in task.vote_on if name not in fields):
        hint = nearest(name, fields) if fields else "Give the output fields, or remove vote_on."
        raise UsageError(f"{where}.vote_on names {name!r}, which is no field of {where}.output. {hint}")
    if task.samples == 1:
        return
    if not task.prompt:
        raise UsageError(
            f"{where}.samples is only for a single prompt, and this task has `{task.kind}`. Remove it."
        )
    if setting := "cascade" if task.cascade else beyond_a_plain_prompt(task):
        raise UsageError(
            f"{where}.samples asks one plain prompt until most answers agree, "
            f"so it cannot go with `{setting}`. Remove one."
        )


def _check_embedding(task: TaskSettings, given: Mapping[str, Any], where: str) -> None:
    if not task.model:
        raise UsageError(f"{where}.model is missing. Name one such as openai/text-embedding-3-small.")
    unused = (*CONVERSATION, "stream", "protocol", "output", "empty", "approve", "workspace")
    for key in (key for key in unused if key in given):
        raise UsageError(f"{where}.{key} cannot go with `embed`, whose output is a vector. Remove it.")
    if task.output or not task.idempotent:
        key = "output" if task.output else "idempotent"
        raise UsageError(f"`{key}` cannot go with {where}.embed, whose output is a vector. Remove it.")
    if "dimensions" in (params := task.params or {}):
        check(Count, params["dimensions"], f"{where}.params.dimensions")


def _check_approval(task: TaskSettings, where: str) -> None:
    if task.steps or task.is_agent:
        part = "step" if task.steps else "tool"
        raise UsageError(f"{where}.approve belongs on each {part} that needs a person's word. Move it.")
    if task.via == "batch":
        raise UsageError(f"{where}.approve needs live calls, so it cannot go with `via: batch`. Remove one.")
