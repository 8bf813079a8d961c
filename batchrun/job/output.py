"""`task.output`: the shorthand, a JSON Schema or a pydantic class."""

from typing import Any

from ..errors import Failure, UsageError, nearest
from . import values as v

_SCALARS = ("string", "number", "integer", "boolean")
_JSON_TYPES = (*_SCALARS, "object", "array", "null")


class Shorthand(dict[str, Any]):
    """A schema from the shorthand. It is closed for the providers' sake, not because the job said so."""


class ClassSchema(dict[str, Any]):
    """The schema of a pydantic class. Models are shown the schema, and the class judges their answers."""

    model: Any

    def validated(self, text: str) -> Any:
        import pydantic

        try:
            return self.model.model_validate_json(text).model_dump(mode="json", by_alias=True)
        except pydantic.ValidationError as error:
            problems = [f"{'.'.join(map(str, ['output', *e['loc']]))}: {e['msg']}" for e in error.errors()]
            raise Failure("Invalid", "; ".join(problems)) from None
        except Exception as error:
            raise Failure("Invalid", f"a validator of {self.model.__name__} raised {error!r}") from None


def _class_schema(model: Any, where: str) -> ClassSchema:
    import pydantic

    if not issubclass(model, pydantic.BaseModel):
        raise v.bad(where, model, "a pydantic BaseModel, the shorthand or a JSON Schema")
    try:
        schema = ClassSchema(model.model_json_schema())
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
        raise UsageError(
            f"{where}: {model.__name__} has no JSON Schema: {error.message}. "
            "Give its fields types that JSON has."
        ) from None
    schema.model = model
    definitions = schema.get("$defs", {})
    # A class that refers to itself is only a reference at the top, where providers want an object.
    if reference := schema.pop("$ref", None):
        schema.update(definitions[reference.rpartition("/")[2]])
    # Providers enforce only closed objects.
    for part in (schema, *definitions.values()):
        if "properties" in part:
            part.setdefault("additionalProperties", False)
    return schema


def output_schema(value: Any, where: str) -> dict[str, Any]:
    if isinstance(value, type):
        return _class_schema(value, where)
    if not (isinstance(value, dict) and _is_schema(value)):
        return Shorthand(_expand(value, where))
    import jsonschema

    try:
        jsonschema.validators.validator_for(value).check_schema(value)
    except jsonschema.SchemaError as error:
        path = ".".join([where, *map(str, error.absolute_path)])
        raise UsageError(f"{path} is not valid JSON Schema: {error.message}.") from None
    _check_references(value, value, where)
    return value


def schema_problem(validator: Any, value: Any) -> str | None:
    """Why jsonschema's validator turns the value down, if it does."""
    from jsonschema.exceptions import best_match

    error = best_match(validator.iter_errors(value))
    return f"{error.json_path.replace('$', 'output', 1)}: {error.message}" if error else None


def definition_of(reference: str, root: dict[str, Any]) -> Any:
    """The part of a schema that a `$ref` names, or None if that is not among its definitions."""
    return (root.get("definitions", {}) | root.get("$defs", {})).get(reference.rpartition("/")[2])


def _is_schema(value: dict[str, Any]) -> bool:
    """Fields may be called `type`, `items` or `description`, so a keyword alone does not decide."""
    if value.keys() & {"$schema", "$ref", "$defs", "anyOf", "oneOf", "allOf"} or value.keys() == {"enum"}:
        return True
    if isinstance(value.get("properties"), dict) or value.get("type") in ("object", "array"):
        return True
    others = {key: entry for key, entry in value.items() if key != "type"}
    names_a_field = any(
        key != "enum" and (e in _SCALARS or isinstance(e, list | dict)) for key, e in others.items()
    )
    return value.get("type") in _JSON_TYPES and not names_a_field


def _check_references(node: Any, root: dict[str, Any], where: str) -> None:
    if isinstance(node, dict) and isinstance(reference := node.get("$ref"), str):
        from referencing import Registry
        from referencing.exceptions import Unresolvable
        from referencing.jsonschema import DRAFT202012

        try:
            Registry().resolver_with_root(DRAFT202012.create_resource(root)).lookup(reference)
        except Unresolvable:
            raise UsageError(
                f"{where} refers to {reference!r}, which is not in it. Put it under $defs."
            ) from None
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        _check_references(child, root, where)


def _expand(value: Any, where: str) -> dict[str, Any]:
    if isinstance(value, str):
        if value not in _SCALARS:
            raise UsageError(f"{where} cannot be {value!r}. {nearest(value, _SCALARS)}")
        return {"type": value}
    if isinstance(value, dict) and value:
        fields = {str(name): _expand(entry, f"{where}.{name}") for name, entry in value.items()}
        return {
            "type": "object",
            "properties": fields,
            "required": list(fields),
            "additionalProperties": False,
        }
    if isinstance(value, list) and value:
        if len(value) == 1 and (value[0] in _SCALARS or isinstance(value[0], list | dict)):
            return {"type": "array", "items": _expand(value[0], f"{where}.0")}
        if all(isinstance(choice, str) for choice in value):
            return {"type": "string", "enum": value}
        if all(isinstance(choice, int) and not isinstance(choice, bool) for choice in value):
            return {"type": "integer", "enum": value}
        if not any(isinstance(choice, list | dict) for choice in value):
            return {"enum": value}
    raise v.bad(where, value, "a type name, a list of choices, a mapping of fields or a JSON Schema")
