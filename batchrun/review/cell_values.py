"""From the text that a person has typed into cells to an answer with the right types."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .. import jsontext
from ..errors import Failure
from ..job.output import schema_problem
from ..job.storable import storable
from ..sinks.spreadsheets import is_cut
from ..tasks import json_answers
from ..tasks.acceptance import choice_meant
from .edited_file import CellChange

# With three digits after it, a comma may as well separate thousands.
_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,(\d{1,2}|\d{4,}))")
_LEFT_OUT = object()


class AnswerReader:
    def __init__(self, schema: dict[str, Any] | None, example_of: Callable[[str | None], Any]) -> None:
        """With no schema, a cell has the type that its field has in this row, or else in `example_of` it."""
        from jsonschema.validators import validator_for

        self._has_schema, self._example_of = bool(schema), functools.cache(example_of)
        self._validator = validator_for(schema or {})(schema or {})

    def edited(self, output: str | None, edits: Sequence[CellChange]) -> str:
        """Both outputs are JSON. Raises Failure."""
        answer = jsontext.loads(output or "null")
        if len(edits) > 1 and any(edit.of is None for edit in edits):
            raise Failure("Invalid", "the whole answer is changed, and so is another of its cells; keep one")
        for edit in edits:
            if is_cut(edit.now):
                raise Failure("Invalid", f"{edit} is cut short; give all of it with `resolve KEY --output`")
            answer = self._with_cell(answer, edit.of, edit.now)
        if output is None and isinstance(answer, dict) and edits[0].of is not None:
            # The row had no answer, so its other cells are blank.
            for name in self._validator.schema.get("required", ()):  # type: ignore[union-attr]
                answer = answer if name in answer else self._with_cell(answer, name, "")
        values = answer.values() if isinstance(answer, dict) else [answer]
        if not any(jsontext.as_text(value).strip() for value in values):
            raise Failure("Empty", "the answer is blank; `resolve KEY --skip` leaves a row with none")
        if problem := schema_problem(self._validator, answer):
            raise Failure("Invalid", problem)
        return storable(answer)

    def _with_cell(self, answer: Any, name: str | None, cell: str) -> Any:
        """The first reading of the cell among those that fit the schema best."""
        fields = answer if isinstance(answer, dict) else {}
        was = answer if name is None else fields.get(name)

        def put(value: Any) -> Any:
            if name is None:
                return None if value is _LEFT_OUT else value
            return {key: each for key, each in (fields | {name: value}).items() if each is not _LEFT_OUT}

        like = self._example_of(name) if was is None else was
        if not (readings := list(self._readings(cell, like))):
            example = jsontext.as_text(like)[:60]
            raise Failure("Invalid", f"{name or 'output'} is {cell!r}, and needs JSON such as {example}")
        # A spreadsheet may give a choice a capital letter.
        choices = filter(None, map(choice_meant, self._validator.iter_errors(put(cell))))
        return min(map(put, [*readings, *choices]), key=self._count_errors)

    def _readings(self, cell: str, like: Any) -> Iterator[Any]:
        is_text = isinstance(like, str)
        if not cell.strip():
            yield from [""] if is_text and not self._has_schema else [None, "", _LEFT_OUT]
        elif is_text:
            yield from [cell, *_values_in(cell)]
        else:
            yield from _values_in(cell)
            if self._has_schema or like is None:
                yield cell

    def _count_errors(self, answer: Any) -> int:
        return len(list(self._validator.iter_errors(answer)))


def is_respelled(output: str | None, change: CellChange) -> bool:
    """Whether the cell holds the same number or boolean as before, as TRUE does for true."""
    was = jsontext.loads(output or "null")
    was = was.get(change.of) if isinstance(was, dict) else was
    values = list(_values_in(change.now))
    if isinstance(was, float):  # A spreadsheet keeps 15 digits.
        return any(isinstance(now, int | float) and math.isclose(was, now, rel_tol=1e-14) for now in values)
    return was is not None and was in values


def _values_in(cell: str) -> Iterator[Any]:
    text = cell.strip()
    if text.lower() in ("true", "false"):
        text = text.lower()
    elif _DECIMAL_COMMA.fullmatch(text):
        text = text.replace(",", ".")
    for piece in (text, *json_answers.fenced(text)):
        with contextlib.suppress(ValueError, RecursionError):
            yield jsontext.loads(piece)
