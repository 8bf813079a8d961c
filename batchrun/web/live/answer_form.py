"""The form in which a person gives a row's output: its fields, and the output that a filled-in one means."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ... import jsontext
from ...errors import UsageError
from ..templating import visible

Schema = Mapping[str, Any]


class Field(NamedTuple):
    # None stands for the whole output.
    name: str | None
    # What the row has now, as JSON.
    stored: str | None
    # The values to choose from, each as JSON and in words.
    choices: dict[str, str]
    # What is typed is taken as text, and otherwise as JSON.
    is_text: bool
    is_optional: bool

    @property
    def shown(self) -> str:
        if self.stored is None or self.choices:
            return self.stored or ""
        return str(visible(jsontext.as_text(jsontext.loads(self.stored)) if self.is_text else self.stored))


def fields_of(schema: Schema, output: str | None, like: str | None) -> list[Field]:
    """Where the schema is silent, the fields are those of the output, or else of one that it is `like`."""
    present, example = jsontext.loads(output or "null"), jsontext.loads(output or like or "null")
    declared = schema.get("properties", {})
    examples = example if isinstance(example, dict) else {}
    if not (declared or examples):
        return [_field(None, output, schema, example, schema, is_optional=False)]
    stored = {name: jsontext.dumps(present[name]) for name in present} if isinstance(present, dict) else {}
    return [
        _field(
            name,
            stored.get(name),
            declared.get(name),
            examples.get(name),
            schema,
            is_optional=name not in schema.get("required", ()),
        )
        for name in dict.fromkeys([*declared, *examples])
    ]


def _field(
    name: str | None, stored: str | None, schema: Any, example: Any, root: Schema, *, is_optional: bool
) -> Field:
    options = _options(schema, root)
    types = {kind for option in options for kind in _types(option)}
    choices = [value for option in options for value in option.get("enum", ())]
    if (not (types or choices) and isinstance(example, bool)) or types - {"null"} == {"boolean"}:
        choices = [True, False]
    if choices and "null" in types:
        choices.append(None)
    listed = {jsontext.dumps(value): jsontext.as_text(value) or jsontext.dumps(value) for value in choices}
    # A fallback's value need not be one of them.
    if listed and stored:
        listed.setdefault(stored, stored)
    is_text = "string" in types if types else isinstance(example, str | None)
    return Field(name, stored, listed, is_text, is_optional)


def _options(schema: Any, root: Schema) -> list[Schema]:
    """A pydantic class keeps its choices in `$defs`, and writes an optional field as `anyOf`."""
    if not isinstance(schema, dict):
        return []
    defined = root.get("$defs", {})
    options = (option for option in schema.get("anyOf", [schema]) if isinstance(option, dict))
    return [defined.get(option.get("$ref", "").rpartition("/")[2], option) for option in options]


def _types(schema: Schema) -> list[str]:
    named = schema.get("type", [])
    return [named] if isinstance(named, str) else list(named)


def output_from(fields: list[Field], form: Mapping[str, str]) -> Any:
    """A field that was not touched keeps its value exactly, however the browser has spelled it."""
    values = {}
    for number, field in enumerate(fields):
        typed = form.get(f"field.{number}", field.shown).replace("\r\n", "\n")
        if field.stored is not None and typed == field.shown:
            values[field.name] = jsontext.loads(field.stored)
        elif typed or not field.is_optional:
            values[field.name] = _value(field, typed)
    output = values.get(None, values)
    if output in (None, "", {}):
        raise UsageError("The answer is blank. Fill it in, or skip the row.")
    return output


def _value(field: Field, typed: str) -> Any:
    if field.is_text and not field.choices:
        return typed
    name = field.name or "The output"
    if not typed:
        raise UsageError(f"{name} is blank, and needs a value.")
    try:
        return jsontext.loads(typed)
    except ValueError, RecursionError:
        raise UsageError(
            f'{name} is {typed[:200]!r}. It has to be a number or other JSON, such as 2.5 or ["a", "b"].'
        ) from None
