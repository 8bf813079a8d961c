"""The interface of a sink: a format that results can be written in."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ..layout import Layout
from .atomic import replacing
from .results import Results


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
        file.writelines(map(str.encode, self.text(results)))
