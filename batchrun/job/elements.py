"""`for_each`: the list that a step runs over, and what each run of the step is given."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import jinja2

from .. import jsontext
from ..errors import Failure, UsageError
from .jinja import JINJA
from .row import Row
from .step_outputs import Element, StepOutputs
from .templates import RowCode

MOST_ELEMENTS = 10_000
# The record of an action holds its whole row, and is compared with each of the row's others.
MOST_ACTING_ELEMENTS = 1_000


class ForEach(RowCode):
    def __init__(self, source: str, where: str, *, acts: bool) -> None:
        if source.lstrip().startswith("{{"):
            raise UsageError(
                f'{where} is an expression, and needs no braces. Write it as "text|chunks(8000)".'
            )
        super().__init__("{{ " + source + " }}", where, {})
        try:
            self._expression = JINJA.compile_expression(source, undefined_to_none=False)
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(f"{where} is not a valid expression: {error.message}.") from None
        self.acts = acts

    def outputs_for_each(self, step: str, row: Row, outputs: dict[str, Any]) -> list[StepOutputs]:
        """What the step is given for each element. Raises Failure."""
        try:
            values = jsontext.loads(jsontext.encode(self._values(row, outputs)))
        except Exception as error:
            raise Failure("BadRow", f"{self.where} cannot be worked out: {error}", step=step) from None
        shared, seen, each = StepOutputs(outputs), Counter[str](), []
        for number, value in enumerate(values, 1):
            seen[digest := jsontext.digest(value)] += 1
            each.append(shared.with_element(Element(value, digest, seen[digest], number, len(values))))
        return each

    def _values(self, row: Row, outputs: dict[str, Any]) -> list[Any]:
        value = self._expression(self._variables(row) | {"steps": outputs})
        if isinstance(value, str):  # A table's cell holds a list as JSON.
            with contextlib.suppress(ValueError):
                value = jsontext.loads(value.strip() or "[]")
        if value is None:
            return []
        if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
            raise TypeError(
                f"it gives {value!r:.60}, which is no list. Split text with |chunks(8000) or .split(',')"
            )
        most = MOST_ACTING_ELEMENTS if self.acts else MOST_ELEMENTS
        if len(values := list(itertools.islice(value, most + 1))) > most:
            raise ValueError(
                f"it gives over {most:,} elements, which is this step's limit. "
                "Take several at a time with |batch(100), or split the row"
            )
        return values
