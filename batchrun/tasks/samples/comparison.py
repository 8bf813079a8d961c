"""Which parts of an output are its answer, so that a `reason` beside a `label` does not split the vote."""

import enum
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from ...job.output import definition_of

# The names of the fields that lead to a value. A list adds none, and the whole output is ().
FieldPath = tuple[str, ...]


class Kind(enum.IntEnum):
    """Of a value. The earlier it is listed, the likelier that two samples which agree give just the same."""

    # A choice, a boolean or an integer.
    EXACT = enum.auto()
    NUMBER = enum.auto()
    TEXT = enum.auto()


class Comparison:
    def __init__(self, schema: dict[str, Any] | None, vote_on: Sequence[str]) -> None:
        """Without `vote_on`, the fields that count are those of the earliest kind that the schema has."""
        self._kinds: dict[FieldPath, Kind] = {}
        for path, kind in _values_in(schema, schema or {}, (), ()):
            self._kinds[path] = max(kind, self._kinds.get(path, kind))
        earliest = min(self._kinds.values(), default=Kind.TEXT)
        chosen: set[FieldPath] = {(name,) for name in vote_on}
        self._counted = chosen or {path for path, kind in self._kinds.items() if kind is earliest}
        self._around_counted = {path[:length] for path in self._counted for length in range(len(path))}
        # Nothing tells which of them is the answer.
        self.has_several_texts = not vote_on and earliest is Kind.TEXT and len(self._kinds) > 1

    def answer_in(self, value: Any, path: FieldPath = ()) -> Hashable:
        """Equal for two outputs that give the same answer."""
        if isinstance(value, dict):
            fields = {(*path, name): field for name, field in value.items()}
            return frozenset(
                (inner, self.answer_in(field, inner))
                for inner, field in fields.items()
                if self._counts(inner)
            )
        if isinstance(value, list):
            elements = [self.answer_in(element, path) for element in value]
            are_tags = all(isinstance(element, str) for element in elements)
            return tuple(sorted(elements, key=str) if are_tags else elements)
        if isinstance(value, str) and self._kinds.get(path) is not Kind.EXACT:
            return " ".join(value.casefold().split()).removesuffix(".")
        scalar: Hashable = value
        return scalar

    def _counts(self, path: FieldPath) -> bool:
        is_within_counted = any(path[:length] in self._counted for length in range(len(path) + 1))
        return is_within_counted or path in self._around_counted


def _values_in(
    node: Any, root: dict[str, Any], path: FieldPath, references: tuple[str, ...]
) -> Iterator[tuple[FieldPath, Kind]]:
    """`references` are those that have led here, since a schema may refer to itself."""
    if not isinstance(node, dict):
        yield path, Kind.TEXT
    elif "enum" in node or "const" in node:
        yield path, Kind.EXACT
    elif reference := node.get("$ref"):
        if reference not in references:
            target = definition_of(reference, root)
            yield from _values_in(target, root, path, (*references, reference))
    elif parts := _parts_of(node, path):
        for place, part in parts:
            yield from _values_in(part, root, place, references)
    else:
        written = node.get("type", "string")
        for name in [written] if isinstance(written, str) else written:
            if name in ("boolean", "integer"):
                yield path, Kind.EXACT
            elif name != "null":
                yield path, Kind.NUMBER if name == "number" else Kind.TEXT


def _parts_of(node: dict[str, Any], path: FieldPath) -> list[tuple[FieldPath, Any]]:
    parts = [((*path, name), field) for name, field in node.get("properties", {}).items()]
    parts += [(path, option) for key in ("anyOf", "oneOf", "allOf") for option in node.get(key, ())]
    return [*parts, (path, node["items"])] if "items" in node else parts
