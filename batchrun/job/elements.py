"""`for_each`: the list that a step runs over, and what each run of the step is given."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import jinja2
from jinja2 import nodes

from .. import jsontext
from ..errors import Failure, UsageError
from .chunks import chunks
from .jinja import JINJA
from .row import Row
from .shared_row import SharedRow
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
        self._check_chunks(source)
        self.acts = acts

    def _check_chunks(self, source: str) -> None:
        """A size that is written wrongly is the job's mistake, and no row's."""
        for use in JINJA.parse("{{ " + source + " }}").find_all(nodes.Filter):
            if use.name == "chunks" and not (use.dyn_args or use.dyn_kwargs):
                try:
                    by_name = dict(pair.as_const() for pair in use.kwargs)
                    chunks("", *(argument.as_const() for argument in use.args), **by_name)
                except nodes.Impossible:  # It depends on the row.
                    continue
                except (TypeError, ValueError) as error:
                    raise UsageError(f"{self.where}: {error}.") from None

    def outputs_for_each(self, step: str, row_json: str, outputs: dict[str, Any]) -> list[StepOutputs]:
        """What the step is given for each element. Raises Failure."""
        shared, seen, each = StepOutputs(outputs), Counter[str](), []
        shared.row = SharedRow(row_json)
        try:
            values = jsontext.loads(jsontext.encode(self._values(shared.row.copy(), outputs)))
        except Exception as error:
            raise Failure("BadRow", f"{self.where} cannot be worked out: {error}", step=step) from None
        for number, value in enumerate(values, 1):
            seen[digest := jsontext.digest(value)] += 1
            each.append(shared.with_element(Element(value, digest, seen[digest], number, len(values))))
        return each

    def _values(self, row: Row, outputs: dict[str, Any]) -> list[Any]:
        value = self._expression(self._variables(row) | {"steps": outputs})
        if isinstance(value, str):  # A table's cell holds a list as text.
            with contextlib.suppress(ValueError):
                value = jsontext.loads_cell(value.strip() or "[]")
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
