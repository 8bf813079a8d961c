"""What a step under `for_each` is given: the outputs before it, its element and its row."""

from typing import Any, NamedTuple

from .. import jsontext
from ..text import one_line
from .row import Row
from .shared_row import SharedRow


class Element(NamedTuple):
    value: Any
    # It is known by these two and not by its place, so that it stays the same one when others come and go.
    digest: str
    occurrence: int
    # Its place, from 1, and the length of the list.
    number: int
    total: int

    def name_under(self, step: str) -> str:
        """What the step is recorded as for it."""
        return f"{step}:{self.digest}:{self.occurrence}"

    def __str__(self) -> str:
        return f"element {self.number} of {self.total} ({one_line(jsontext.as_text(self.value), 40)!r})"


class StepOutputs(dict[str, Any]):
    """It goes wherever the plain outputs of earlier steps do, and so brings the element to every template."""

    element: Element
    # The outputs as JSON. They are encoded once for the whole list, as they often hold it.
    encoded = b""
    row: SharedRow | None = None

    def with_element(self, element: Element) -> StepOutputs:
        self.encoded = self.encoded or jsontext.encode(self)
        other = StepOutputs(self)
        other.element, other.encoded, other.row = element, self.encoded, self.row
        return other


def fresh_row(text: str, outputs: dict[str, Any] | None) -> Row:
    """The row that has this JSON, for a step that is given these outputs. It is the caller's to change."""
    if isinstance(outputs, StepOutputs) and outputs.row and outputs.row.text == text:
        return outputs.row.copy()
    return Row(jsontext.loads(text))


def element_of(outputs: dict[str, Any] | None) -> Element | None:
    return outputs.element if isinstance(outputs, StepOutputs) else None
