"""The form in which a person gives a row's output. Its fields are read as a sheet's cells are."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ... import jsontext
from ...errors import Failure, UsageError
from ...job.output import definition_of
from ...review.cell_values import AnswerReader
from ...review.edited_file import CellChange
from ..templating import visible

Schema = dict[str, Any]


class Field(NamedTuple):
    # None stands for the whole output.
    name: str | None
    text: str
    # Empty where any text may be typed.
    choices: list[str]


class AnswerForm:
    def __init__(self, schema: Schema | None, output: str | None, like: str | None) -> None:
        """With no schema, the fields are those of the output, or else of one that it should be `like`."""
        self._schema, self._output = schema or {}, output
        self._examples = _by_field(output or like)
        declared = self._schema.get("properties", {})
        names = [name for name in dict.fromkeys([*declared, *self._examples]) if name is not None]
        present = _by_field(output)
        self.fields = [
            self._field(name, present.get(name), self._schema if name is None else declared.get(name))
            for name in names or [None]
        ]

    def _field(self, name: str | None, value: Any, schema: Any) -> Field:
        text, options = visible(jsontext.as_text(value)), self._options(schema)
        choices = [jsontext.as_text(choice) for option in options for choice in option.get("enum", ())]
        types = [option.get("type") for option in options]
        if "boolean" in types or isinstance(self._examples.get(name), bool):
            choices += ["true", "false"]
        if choices and "null" in types:
            choices.append("")
        # What the row has may be none of them: a blank, or a fallback's value.
        return Field(name, text, list(dict.fromkeys([*choices, text])) if choices else [])

    def _options(self, schema: Any) -> list[Schema]:
        """A pydantic class keeps its choices in `$defs`, and writes an optional field as `anyOf`."""
        if not isinstance(schema, dict):
            return []
        options = (option for option in schema.get("anyOf", [schema]) if isinstance(option, dict))
        return [definition_of(option.get("$ref", ""), self._schema) or option for option in options]

    def output_from(self, given: Mapping[str, str]) -> Any:
        """A field that was not touched keeps its value exactly, however the browser has spelled it."""
        edits = []
        for number, field in enumerate(self.fields):
            typed = given.get(f"field.{number}", field.text).replace("\r\n", "\n")
            if typed != field.text:
                edits.append(CellChange(field.name, field.text, typed))
        if not (edits or self._output):
            raise UsageError("The answer is blank. Fill it in, or skip the row.")
        try:
            return jsontext.loads(AnswerReader(self._schema, self._examples.get).edited(self._output, edits))
        except Failure as failure:
            raise UsageError(f"Nothing was recorded: {failure.message}.") from None


def _by_field(output: str | None) -> dict[str | None, Any]:
    value = jsontext.loads(output or "null")
    return value if value and isinstance(value, dict) else {None: value}
