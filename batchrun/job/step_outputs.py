"""What a step under `for_each` is given: the outputs before it, and its element."""

from typing import Any, NamedTuple

from .. import jsontext
from ..text import one_line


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

    def with_element(self, element: Element) -> StepOutputs:
        self.encoded = self.encoded or jsontext.encode(self)
        other = StepOutputs(self)
        other.element, other.encoded = element, self.encoded
        return other


def element_of(outputs: dict[str, Any] | None) -> Element | None:
    return outputs.element if isinstance(outputs, StepOutputs) else None
