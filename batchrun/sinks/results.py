"""What a sink is given: a batch's results, and the columns of a table of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from .. import jsontext
from ..layout import Layout

OUTCOME_COLUMNS = ("_status", "_attempts", "_fallback", "_error")
# Beyond this many, an output's keys are data rather than fields, and it stays one JSON cell.
FIELD_LIMIT = 200


class Result(NamedTuple):
    """One item as the checkpoint has it; `input`, `ignored` and `output` are JSON, but see `unprinted`."""

    row: int
    key: str
    status: str
    input: str
    ignored: str | None
    output: str | None
    attempts: int
    fallback: str | None
    step: str | None
    error_type: str | None
    error: str | None
    retryable: bool | None
    version: str | None
    finished_at: float | None
    agreement: float | None = None
    # Where the output is a cascade's guess, its `first`.
    guessed_by: str | None = None
    # Where the output is a vector that came as 32-bit floats, their bytes in little-endian order.
    vector: bytes | None = None

    def input_values(self) -> dict[str, Any]:
        values: dict[str, Any] = jsontext.loads(self.input)
        return values | jsontext.loads(self.ignored) if self.ignored else values


# What only some jobs' results have, by name. A table has each as a column, with "_" before its name.
ExtraFields = Mapping[str, Callable[[Result], Any]]


def pages(results: Iterable[Result], rows: int = 500, characters: int = 250_000) -> Iterator[list[Result]]:
    """Groups that are large enough to be worked on quickly, and small enough for memory to stay flat."""
    page, size = [], 0
    for result in results:
        page.append(result)
        size += len(result.input) + len(result.output or result.vector or "") + len(result.ignored or "")
        if size > characters or len(page) == rows:
            yield page
            page, size = [], 0
    if page:
        yield page


class Columns:
    """A results table: the input's columns, the output's fields, then the outcome."""

    def __init__(
        self,
        layout: Layout,
        fields: Sequence[str],
        whole_output: bool,
        models: Mapping[str, str | None],
        extra: ExtraFields,
    ) -> None:
        """`models` has the model of each version of the task, and is empty unless the results mix several."""
        self.layout, self._fields, self._whole, self.models = layout, fields, whole_output, models
        self._names_models = len(set(models.values())) > 1
        outcome = list(OUTCOME_COLUMNS)
        if models:
            outcome += ["_version", "_model"] if self._names_models else ["_version"]
        self._extra = extra
        outcome += [f"_{name}" for name in extra]
        names = renamed_apart(layout.columns, outcome, "input")
        self.input_names = names
        # Each with its field, or with None for the whole output.
        self.answer_names: dict[str, str | None] = dict(
            zip(renamed_apart(fields, [*names, *outcome], "output"), fields, strict=True)
        )
        if whole_output:
            self.answer_names[renamed_apart(["output"], [*names, *self.answer_names], "output")[0]] = None
        self.names = [*names, *self.answer_names, *outcome]

    def beside(self, results: Iterable[Result]) -> Iterator[tuple[Result, tuple[Any, ...]]]:
        """Each result with its values, in the order of `names`."""
        for page in pages(results):
            yield from zip(page, zip(*self.by_column(page), strict=True), strict=True)

    def by_column(self, page: list[Result], *, as_text: bool = False) -> list[list[Any]]:
        """Each column's values. That takes a fraction of the time of going row by row.

        With `as_text`, an output that is a list stays JSON. Reading a vector just to write it again is slow.
        """
        inputs = [result.input_values() for result in page]
        outputs = [_output_of(result, as_text) for result in page]
        columns = [[values.get(name) for values in inputs] for name in self.layout.columns]
        if self._fields:
            objects = [output if type(output) is dict else {} for output in outputs]
            columns += ([output.get(name) for output in objects] for name in self._fields)
            outputs = [None if type(output) is dict else output for output in outputs]
        if self._whole:
            columns.append(outputs)
        columns += (
            [result.status for result in page],
            [result.attempts for result in page],
            [result.fallback for result in page],
            [f"{result.error_type}: {result.error}" if result.error_type else None for result in page],
        )
        if self.models:
            versions = [None if result.output is None else result.version for result in page]
            columns.append(versions)
            if self._names_models:
                columns.append([self.models.get(version or "") for version in versions])
        return columns + [list(map(value_of, page)) for value_of in self._extra.values()]


def _output_of(result: Result, as_text: bool) -> Any:
    if text := result.output:
        return text if as_text and text[0] == "[" else jsontext.loads(text)
    if not result.vector:
        return None
    import numpy as np

    return np.frombuffer(result.vector, "<f4").copy()


class Results(ABC):
    """A batch's results at one moment, in input order. They can be gone through more than once."""

    layout: Layout
    # No cell is to be escaped for spreadsheets.
    is_exact: bool
    # A sink that escapes cells counts them here.
    escaped = 0
    # The task embeds, so a list of fractions in an output is a vector.
    has_vectors = False
    extra: ExtraFields = MappingProxyType({})

    @abstractmethod
    def __iter__(self) -> Iterator[Result]: ...

    def unprinted(self) -> Iterator[Result]:
        """The same results, sooner. One that has a `vector` may have "" for its JSON.

        `Columns` gives such a vector as an array.
        """
        return iter(self)

    @abstractmethod
    def count(self) -> int: ...

    @property
    @abstractmethod
    def columns(self) -> Columns: ...

    def rows(self) -> Iterator[tuple[Any, ...]]:
        """Each result's values, in the order of `columns.names`."""
        return (values for _, values in self.columns.beside(self))


def renamed_apart(names: Sequence[str], taken: Sequence[str], prefix: str) -> list[str]:
    """Prefix the names that are taken."""
    renamed, used, own = [], set(taken), set(names)
    for name in names:
        new = name
        while new in used or (new != name and new in own):
            new = f"{prefix}.{new}"
        renamed.append(new)
    return renamed
