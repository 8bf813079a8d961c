"""`results.explode`: a line of the results for each element of a list in a row's output."""

import functools
from collections.abc import Iterator
from typing import Any

from .. import jsontext
from ..job.table_target import WHOLE_OUTPUT
from .results import FIELD_LIMIT, Columns, Result, Results, renamed_apart

# What a spreadsheet's cell holds. A longer input, such as a document, is only on its row's first line.
_LONGEST_REPEATED = 32_767


class _Line(Result):
    """A result whose output is one element."""

    # From 1. None on the one line of a row that has no element.
    element: int | None = None


class ExplodedResults(Results):
    def __init__(self, results: Results, field: str) -> None:
        self._results, self._field = results, field
        self.layout, self.is_exact = results.layout, results.is_exact
        self.has_vectors = results.has_vectors
        self.extra = {**results.extra, "element": lambda line: getattr(line, "element", None)}

    def __iter__(self) -> Iterator[Result]:
        for result in self._results:
            output = jsontext.loads(result.output or "null")
            if not (outputs := list(self._elements(output))):
                yield result._replace(output=self._without_list(output, result))
            for number, each in enumerate(outputs, 1):
                if number == 2:
                    result = result._replace(input=_short(result.input), ignored=_short(result.ignored))
                line = _Line(*result._replace(output=jsontext.dumps(each)))
                line.element = number
                yield line

    def _elements(self, output: Any) -> Iterator[Any]:
        """The output of each line. Those of a step with `for_each` are gone through in turn."""
        field = self._field
        if isinstance(output, list) and field == WHOLE_OUTPUT:
            yield from output
        elif isinstance(output, list):
            for part in output:
                yield from self._elements(part)
        elif isinstance(output, dict) and isinstance(output.get(field), list):
            others = {name: value for name, value in output.items() if name != field}
            for element in output[field]:
                own = element if isinstance(element, dict) else {field: element}
                names = renamed_apart(list(own), list(others), field)
                yield others | dict(zip(names, own.values(), strict=True))
        elif isinstance(output, dict) and output.get(field) is not None:
            yield output

    def _without_list(self, output: Any, result: Result) -> str | None:
        """What is left of an output with no element. One that has not the expected shape stays whole."""
        if isinstance(output, dict):
            return jsontext.dumps({name: value for name, value in output.items() if name != self._field})
        if isinstance(output, list) and all(
            part is None or (isinstance(part, dict) and self._field in part) for part in output
        ):
            return None
        return result.output

    def count(self) -> int:
        return self._survey[0]

    @property
    def columns(self) -> Columns:
        return self._survey[1]

    @functools.cached_property
    def _survey(self) -> tuple[int, Columns]:
        count, fields, has_whole_outputs = 0, dict[str, Any](), False
        for line in self:
            count += 1
            output = jsontext.loads(line.output or "null")
            if not isinstance(output, dict):
                has_whole_outputs = has_whole_outputs or output is not None
            elif len(fields) <= FIELD_LIMIT:
                fields |= dict.fromkeys(output)
        names = list(fields) if len(fields) <= FIELD_LIMIT else []
        models = self._results.columns.models
        return count, Columns(self.layout, names, has_whole_outputs or not names, models, self.extra)


def _short[T: (str, str | None)](values: T) -> T:
    if values is None or len(values) <= _LONGEST_REPEATED:
        return values
    return jsontext.dumps(
        {
            name: None if len(jsontext.as_text(value)) > _LONGEST_REPEATED else value
            for name, value in jsontext.loads(values).items()
        }
    )
