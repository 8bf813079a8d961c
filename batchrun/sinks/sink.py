"""The interfaces of a sink: a format that results are written in, or a place that takes them by key."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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


# Given keys, each with another spelling that a sink has of it, it finds one whose place belongs to another
# row of the batch. It returns that key and the other row's.
type FindClash = Callable[[Mapping[str, str]], tuple[str, str] | None]


class KeyedSink(ABC):
    """Takes results by key, a few at a time, as a run goes. It is never called on the event loop.

    A result may come any number of times, so it writes only what it does not have.
    """

    @abstractmethod
    def check(self, layout: Layout, rows: Callable[[], Iterable[tuple[str, str]]]) -> None:
        """Before any call: raise an error if these rows' results could not be written.

        Each row is its key and its JSON.
        """

    @abstractmethod
    def upsert(
        self, results: Sequence[Result], givers: Sequence[str | None], layout: Layout, find_clash: FindClash
    ) -> Upserted:
        """No two have the same key. `givers` has the `_by` of each."""

    @abstractmethod
    def close(self) -> None:
        """It may be used again afterwards, and then connects anew."""
