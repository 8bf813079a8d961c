"""Whether an output is a result: storable, not empty, and true to the schema."""

import re
from collections.abc import Collection
from typing import Any

from .. import jsontext
from ..errors import Failure
from ..job.settings import TaskSettings

OUTPUT_LIMIT = 64_000_000
_FENCED = re.compile(r"```[\w-]*[ \t]*\n?(.*?)```", re.DOTALL)


def storable(value: Any) -> str:
    try:
        text = jsontext.dumps(value)
    except Exception as error:
        raise Failure("Invalid", f"the output cannot be stored as JSON: {error}") from None
    if len(text) > OUTPUT_LIMIT:
        raise Failure(
            "Invalid",
            f"the output is over {OUTPUT_LIMIT:,} characters; write it to a file and return the path",
        )
    return text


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
        if task.output:
            from jsonschema.validators import validator_for

            self._validator = validator_for(task.output)(task.output)

    def accept(self, value: Any) -> str:
        """The output as JSON. Raises Failure."""
        if isinstance(value, str) and self._parses and value.strip():
            value = self._parse(value.strip())
        text = storable(value)
        if ('""' if isinstance(value, str) and not value.strip() else text) in self._empty:
            raise Failure(
                "Empty", f"the output is {'blank' if isinstance(value, str) and not value.strip() else text}"
            )
        if self._schema and not self._validator.is_valid(stored := jsontext.loads(text)):
            from jsonschema.exceptions import best_match

            error = best_match(self._validator.iter_errors(stored))
            raise Failure("Invalid", f"{error.json_path.replace('$', 'output', 1)}: {error.message}")
        return text

    def _parse(self, text: str) -> Any:
        assert self._schema
        wants_text = self._schema.get("type") == "string"
        fenced = None if wants_text else _FENCED.search(text)
        for candidate in (text, fenced[1]) if fenced else (text,):
            try:
                value = jsontext.loads(candidate)
            except (ValueError, RecursionError) as error:
                problem = str(error).removeprefix("JSON is malformed: ")
            else:
                return text if wants_text and not isinstance(value, str) else value
        if wants_text or "enum" in self._schema:
            return text
        raise Failure("Invalid", f"the output is not JSON ({problem}): {text[:300]}")
