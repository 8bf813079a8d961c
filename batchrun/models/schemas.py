"""Ask for structured output in the form that a provider accepts. The answer is always checked here too."""

from typing import Any

from .. import jsontext
from .providers import Provider

_NOT_STRICT = {"allOf", "oneOf", "not", "if", "dependentRequired", "dependentSchemas", "patternProperties"}


def response_format(schema: dict[str, Any], provider: Provider) -> dict[str, Any] | None:
    is_object = schema.get("type") == "object"
    if provider.schemas == "object":
        return {"type": "json_object"} if is_object else None
    if not is_object and provider.schemas != "grammar":
        return None
    return {
        "type": "json_schema",
        "json_schema": {"name": "output", "schema": schema, "strict": is_strict(schema)},
    }


def instruction(schema: dict[str, Any], provider: Provider) -> str | None:
    """For a model that would otherwise never see the schema."""
    if provider.schemas == "native" and schema.get("type") == "object":
        return None
    return f"Answer with JSON only, matching this JSON Schema: {jsontext.as_text(schema)}"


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
