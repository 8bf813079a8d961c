"""What providers accept of JSON Schema. The answer is always checked here against the whole of it."""

from typing import Any

_NOT_STRICT = {"allOf", "oneOf", "not", "if", "dependentRequired", "dependentSchemas", "patternProperties"}
_UNBOUNDED = {"type", "enum", "const", "required", "description", "title", "default"}


def without_bounds(schema: Any) -> dict[str, Any] | None:
    """For Anthropic, which takes only closed objects and refuses bounds. None if the shape would be lost."""
    if not isinstance(schema, dict) or schema.keys() & {*_NOT_STRICT, "$ref"}:
        return None
    kept = {name: value for name, value in schema.items() if name in _UNBOUNDED}
    kind, inner = schema.get("type", ()), []
    if "object" in kind:
        if not schema.get("properties") or schema.get("additionalProperties"):
            return None
        kept["properties"] = {name: without_bounds(field) for name, field in schema["properties"].items()}
        kept["additionalProperties"] = False
        inner += kept["properties"].values()
    if "array" in kind:
        inner.append(kept.setdefault("items", without_bounds(schema.get("items"))))
    if "anyOf" in schema:
        inner += kept.setdefault("anyOf", list(map(without_bounds, schema["anyOf"])))
    return kept if None not in inner and kept.keys() & {"type", "enum", "const", "anyOf"} else None


def is_strict(schema: Any) -> bool:
    """Strict mode takes only closed objects whose fields are all required."""
    if not isinstance(schema, dict) or schema.keys() & _NOT_STRICT:
        return False
    fields, kind = schema.get("properties", {}), schema.get("type", ())
    if not (kind or schema.keys() & {"anyOf", "$ref"}) or ("array" in kind and "items" not in schema):
        return False
    closed = schema.get("additionalProperties") is False and set(schema.get("required", ())) == set(fields)
    if "object" in kind and not closed:
        return False
    items = [schema["items"]] if "items" in schema else []
    return all(
        map(
            is_strict, [*fields.values(), *schema.get("$defs", {}).values(), *schema.get("anyOf", ()), *items]
        )
    )
