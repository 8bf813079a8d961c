"""What providers accept of JSON Schema. The answer is always checked here against the whole of it."""

import re
from collections.abc import Iterator
from typing import Any

from .. import jsontext

_COMPOSED = {
    "allOf",
    "oneOf",
    "not",
    "if",
    "dependentRequired",
    "dependentSchemas",
    "patternProperties",
    "$ref",
}
_UNBOUNDED = {"type", "enum", "const", "required", "description", "title", "default"}
# Strict mode answers 400 to any keyword that it cannot enforce.
_STRICT = {
    *("type", "enum", "const", "description", "title", "anyOf", "$ref", "$defs", "$schema"),
    *("properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
    *("pattern", "format", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_STRICT_FORMATS = (None, "date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_ESCAPED = re.compile(r'["\\\x00-\x1f]')
_LOOKAROUND = re.compile(r"\(\?<?[=!]")


def _parts(schema: Any, depth: int = 1) -> Iterator[tuple[Any, int]]:
    """The schema and all within it, each with how deep it lies."""
    yield schema, depth
    if isinstance(schema, dict):
        inner = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
        for part in (*inner, *schema.get("anyOf", ()), *([schema["items"]] if "items" in schema else ())):
            yield from _parts(part, depth + 1)


def without_bounds(schema: Any) -> dict[str, Any] | None:
    """For Anthropic, which takes only closed objects and refuses bounds. None if it would refuse this too."""
    if not (kept := _unbounded(schema)):
        return None
    parts = [part for part, _ in _parts(kept)]
    optional = sum(len(part.get("properties", {}).keys() - set(part.get("required", ()))) for part in parts)
    unions = sum("anyOf" in part or isinstance(part.get("type"), list) for part in parts)
    return kept if optional <= 24 and unions <= 16 else None


def _unbounded(schema: Any) -> dict[str, Any] | None:
    """None if the shape would be lost."""
    if not isinstance(schema, dict) or schema.keys() & _COMPOSED:
        return None
    if any(isinstance(choice, list | dict) for choice in [*schema.get("enum", ()), schema.get("const")]):
        return None
    kept = {name: value for name, value in schema.items() if name in _UNBOUNDED}
    kind, inner = schema.get("type", ()), []
    if "enum" in schema and isinstance(kind, list):
        del kept["type"]  # as Anthropic's own SDK does
    if "object" in kind:
        if not schema.get("properties") or schema.get("additionalProperties"):
            return None
        kept["properties"] = {name: _unbounded(field) for name, field in schema["properties"].items()}
        kept["additionalProperties"] = False
        inner += kept["properties"].values()
    if "array" in kind:
        inner.append(kept.setdefault("items", _unbounded(schema.get("items"))))
    if "anyOf" in schema:
        inner += kept.setdefault("anyOf", list(map(_unbounded, schema["anyOf"])))
    return kept if None not in inner and kept.keys() & {"type", "enum", "const", "anyOf"} else None


def is_strict(schema: dict[str, Any]) -> bool:
    """Whether OpenAI's strict mode takes it. Without that mode, the model is still shown the schema."""
    parts = list(_parts(schema))
    return (
        "anyOf" not in schema
        and all(depth <= 10 and _is_enforceable(part) for part, depth in parts)
        and len(parts) <= 5_000
        and sum(len(part.get("enum", ())) for part, _ in parts) <= 1_000
        and len(jsontext.encode(schema)) <= 120_000
    )


def has_plain_literals(schema: dict[str, Any]) -> bool:
    """Strict mode also refuses a choice or a field's name that JSON has to escape."""
    literals = (
        literal
        for part, _ in _parts(schema)
        for literal in (*part.get("enum", ()), part.get("const"), *part.get("properties", ()))
    )
    return not any(isinstance(literal, str) and _ESCAPED.search(literal) for literal in literals)


def strict_formats(schema: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """OpenAI's description of an output: as a request is known by it, and as it is sent."""
    known = {"name": "output", "schema": schema, "strict": is_strict(schema)}
    return known, known | {"strict": known["strict"] and has_plain_literals(schema)}


def _is_enforceable(part: Any) -> bool:
    if not isinstance(part, dict) or part.keys() - _STRICT:
        return False
    if "$ref" in part:
        return len(part) == 1 and bool(re.fullmatch(r"#(/\$defs/[^/]+)?", part["$ref"]))
    kind, fields = part.get("type", ()), set(part.get("properties", ()))
    is_closed = part.get("additionalProperties") is False and set(part.get("required", ())) == fields
    return (
        bool(kind or "anyOf" in part)
        and ("object" not in kind or is_closed)
        and ("array" not in kind or "items" in part)
        and part.get("format") in _STRICT_FORMATS
        and not _LOOKAROUND.search(part.get("pattern", ""))
    )
