"""The interfaces of a sink: a format that results are written in, or a place that takes them by key."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ..layout import Layout
from .atomic import replacing
from .background import BackgroundWriter
from .results import Result, Results


class Sink(ABC):
    # Whether it counts escaped cells in `Results.escaped`.
    escapes_formulas = False

    def check(self, path: Path, layout: Layout) -> None:
        """Before any call: raise UsageError if `path` could not hold the results of this input."""
        return

    def save(self, path: Path, results: Results) -> None:
        """The file appears whole or not at all."""
        with replacing(path) as file:
            self.write(file.buffer, results)

    @abstractmethod
    def write(self, file: BinaryIO, results: Results) -> None: ...


class TextSink(Sink):
    """One that can write to standard output too."""

    @abstractmethod
    def text(self, results: Results) -> Iterator[str]:
        """In pieces of one or more whole lines."""

    def write(self, file: BinaryIO, results: Results) -> None:
        with BackgroundWriter(file) as writer:
            for text in self.text(results):
                writer.write(text.encode())


class Upserted(NamedTuple):
    written: int
    # The key of each row that could not be, with the reason.
    refused: list[tuple[str, str]]


class KeyedSink(ABC):
    """Takes results by key, a few at a time, as a run goes. It is never called on the event loop.

    A result may come any number of times, so it writes only what it does not have.
    """

    @abstractmethod
    def check(self, layout: Layout, keys: Callable[[], Iterable[str]]) -> None:
        """Before any call: raise an error if the results of this input could not be written."""

    @abstractmethod
    def upsert(self, results: Sequence[Result], givers: Sequence[str | None], layout: Layout) -> Upserted:
        """No two have the same key. `givers` has the `_by` of each."""

    @abstractmethod
    def close(self) -> None:
        """It may be used again afterwards, and then connects anew."""
