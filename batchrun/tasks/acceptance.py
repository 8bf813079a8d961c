"""Whether an output is a result: storable, not empty, and true to the schema."""

import re
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

from .. import jsontext
from ..errors import Failure
from ..job.output import ClassSchema, Shorthand, schema_problem
from ..job.storable import storable
from ..job.task_settings import TaskSettings
from . import json_answers

if TYPE_CHECKING:
    from jsonschema import ValidationError


class Acceptance:
    def __init__(
        self, task: TaskSettings, allowed_empty: Collection[Any] = (), *, gives_text: bool = False
    ) -> None:
        """`gives_text` is for models and commands, whose structured output is JSON inside text."""
        # Compared as JSON, because in Python 0 == False.
        self._empty = set(map(jsontext.dumps, task.empty))
        if task.empty == TaskSettings.empty:
            self._empty -= set(map(jsontext.dumps, allowed_empty))
        self._schema, self._parses = task.output, gives_text and bool(task.output)
        self._is_models = bool(task.prompt)
        if task.output:
            from jsonschema.validators import validator_for

            self._validator = validator_for(task.output)(task.output)

    def accept(self, value: Any) -> str:
        """The output as JSON. Raises Failure."""
        if isinstance(value, str) and self._parses and value.strip():
            return self._read(value.strip())
        return self._judge(value)

    def _judge(self, value: Any) -> str:
        if isinstance(self._schema, ClassSchema) and isinstance(value, self._schema.model):
            value = value.model_dump(mode="json", by_alias=True)
        text = storable(value)
        if ('""' if isinstance(value, str) and not value.strip() else text) in self._empty:
            raise Failure(
                "Empty", f"the output is {'blank' if isinstance(value, str) and not value.strip() else text}"
            )
        if isinstance(self._schema, ClassSchema):
            return storable(self._schema.validated(text))
        if self._schema and not self._validator.is_valid(stored := jsontext.loads(text)):
            raise Failure("Invalid", schema_problem(self._validator, stored) or "")
        return text

    def _read(self, text: str) -> str:
        """The text is JSON, or is itself the answer, or has the answer somewhere in it."""
        assert self._schema
        wants_text, is_choice = self._schema.get("type") == "string", "enum" in self._schema
        if wants_text and not is_choice and not text[0] == text[-1] == '"':
            return self._judge(text)
        try:
            value = self._loads(text)
        except Failure:
            if wants_text or is_choice:
                blocks = json_answers.fenced(text) if is_choice else []
                return (
                    self._read(blocks[0]) if len(blocks) == 1 and blocks[0] else self._judge_leniently(text)
                )
            pieces = json_answers.fenced(text)
            if self._is_models and self._schema.get("type") not in ("number", "integer", "boolean"):
                pieces = list(json_answers.embedded(text)) or pieces
            if not pieces:
                raise
            return self._only_answer(pieces)
        return self._judge_leniently(text if wants_text and not isinstance(value, str) else value)

    def _loads(self, text: str) -> Any:
        is_json_like = self._is_models and text.startswith(("{", "[", '"'))
        try:
            return jsontext.loads(json_answers.with_backslashes_kept(text) if is_json_like else text)
        except (ValueError, RecursionError) as error:
            problem = str(error).removeprefix("JSON is malformed: ")
            raise Failure("Invalid", f"the output is not JSON ({problem}): {_start_of(text)}") from None

    def _only_answer(self, pieces: list[str]) -> str:
        answers: list[str] = []
        problems: list[Failure] = []
        for piece in pieces:
            try:
                answers.append(self._judge_leniently(self._loads(piece)))
            except Failure as failure:
                # A faulty piece that begins as the answer before it does may be a correction of that answer.
                if answers and _beginning(piece) == _beginning(answers[-1]):
                    raise
                problems.append(failure)
        if not answers:
            raise problems[-1]
        if len({jsontext.canonical(jsontext.loads(answer)) for answer in answers}) > 1:
            raise Failure("Invalid", f"the output holds {len(answers)} different answers; give only one")
        return answers[0]

    def _judge_leniently(self, value: Any) -> str:
        """A model is not asked again over a slip that has only one reading."""
        try:
            return self._judge(value)
        except Failure as failure:
            if failure.type != "Invalid" or not self._is_models:
                raise
        return self._judge(self._mended(value, list(self._validator.iter_errors(value))))

    def _mended(self, value: Any, errors: Iterable[ValidationError]) -> Any:
        for error in errors:
            value = self._mended(value, error.context or ())
            if error.validator == "additionalProperties" and isinstance(self._schema, Shorthand):
                fields: Any = error.instance
                for name in fields.keys() - error.schema["properties"].keys():  # type: ignore[index]
                    del fields[name]
            elif choice := choice_meant(error):
                value = _replaced(value, list(error.absolute_path), choice)
        return value


def _beginning(piece: str) -> str:
    """Of an object, the brace and its first field's name; of a list, the bracket."""
    return "".join(filter(str.isalnum, piece.partition(":")[0])) if piece.startswith("{") else piece[:1]


def choice_meant(error: ValidationError) -> str | None:
    if error.validator not in ("enum", "const") or not isinstance(error.instance, str):
        return None
    allowed: Any = error.validator_value if error.validator == "enum" else [error.validator_value]
    given = error.instance.strip().casefold()
    alike = [choice for choice in allowed if isinstance(choice, str) and choice.casefold() == given]
    return alike[0] if len(alike) == 1 else None


def _replaced(value: Any, path: list[str | int], new: str) -> Any:
    if not path:
        return new
    value[path[0]] = _replaced(value[path[0]], path[1:], new)
    return value


def _start_of(text: str) -> str:
    """Cut between words: half of a key would get past the redactor."""
    return text if len(text) <= 300 else re.sub(r"[\w-]+$", "", text[:300]) + "..."
