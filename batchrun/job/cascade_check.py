"""The tasks that `task.cascade` can go with."""

import importlib.util
from typing import Any

from ..errors import UsageError
from .output import definition_of
from .task_check import beyond_a_plain_prompt
from .task_settings import TaskSettings


def check_cascade(task: TaskSettings, where: str) -> None:
    assert task.cascade
    if not task.prompt or task.is_agent:
        raise UsageError(
            f"{where} is for a single `prompt` or `messages`, with no steps, tools or reflect. Remove it."
        )
    if setting := beyond_a_plain_prompt(task):
        raise UsageError(f"{where} cannot go with `{setting}`. Remove one.")
    if task.attachments and task.cascade.is_local:
        raise UsageError(
            f"{where}.first is `local`, which reads only text and not `attachments`. Name a cheaper model."
        )
    _check_choices(task.output, where)
    if task.cascade.is_local and not importlib.util.find_spec("sklearn"):
        raise UsageError(
            f"{where}.first: local needs batchrun's `cascade` extra. "
            "Install batchrun again with it, as in `pip install '.[cascade]'` in its folder."
        )


def _check_choices(schema: dict[str, Any] | None, where: str) -> None:
    """`where` is the setting that compares answers, which only a closed set of them allows."""
    example = "as in `output: {topic: [billing, shipping], urgent: boolean}`"
    if not schema:
        raise UsageError(f"{where} needs a task.output of choices and booleans, {example}. Add one.")
    if field := _open_field(schema, schema, "task.output", ()):
        raise UsageError(
            f"{where} needs an output of choices and booleans, {example}, but {field} is neither. "
            "List its choices, or remove it."
        )


def _open_field(node: Any, root: dict[str, Any], where: str, within: tuple[str, ...]) -> str | None:
    """The first part of a schema that can have any number of values."""
    if not isinstance(node, dict):
        return where
    types = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    if "enum" in node or "const" in node or all(each in ("boolean", "null") for each in types):
        return None
    if reference := node.get("$ref"):
        target = None if reference in within else definition_of(reference, root)
        return _open_field(target, root, where, (*within, reference))
    parts = [(f"{where}.{name}", field) for name, field in node.get("properties", {}).items()]
    parts += [(where, option) for key in ("anyOf", "oneOf", "allOf") for option in node.get(key, ())]
    if not parts:
        return where
    return next(filter(None, (_open_field(part, root, place, within) for place, part in parts)), None)
