"""`task.cascade` in the job file, and the tasks that it can go with."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from ..errors import UsageError
from .output import definition_of
from .values import Fraction, Text, check

LOCAL = "local"
NO_EMBEDDINGS = "none"


def _name_of_first(written: Any, where: str) -> str:
    """resolve.py reads the rest of a mapping."""
    if isinstance(written, Mapping):
        if "model" not in written:
            raise UsageError(f"{where}.model is missing. Name a cheaper model, or write `first: local`.")
        return str(check(Text, written["model"], f"{where}.model"))
    name: str = check(Text, written, where)
    return LOCAL if name.lower() == LOCAL else name


@dataclass(frozen=True)
class CascadeSettings:
    # `local`, or the name of a cheaper model.
    first: Annotated[str, _name_of_first] = LOCAL
    agreement: Annotated[Fraction, Meta(ge=0.5, description="a share from 0.5 to 1, such as 0.95")] = 0.95
    # For `local`: a model's name on Hugging Face, a folder, or `none`.
    embeddings: Text = "Xenova/all-MiniLM-L6-v2"

    @property
    def is_local(self) -> bool:
        return self.first == LOCAL


def check_choices(schema: dict[str, Any] | None, where: str) -> None:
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
