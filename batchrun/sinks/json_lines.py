"""Write JSONL, with every value as it is stored."""

from collections.abc import Iterator
from typing import BinaryIO

from .. import jsontext
from .background import BackgroundWriter
from .results import Result, Results, pages
from .sink import TextSink


class JsonLinesSink(TextSink):
    def text(self, results: Results) -> Iterator[str]:
        return map(bytes.decode, _pieces(results))

    def write(self, file: BinaryIO, results: Results) -> None:
        with BackgroundWriter(file) as writer:
            for piece in _pieces(results):
                writer.write(piece)


def _pieces(results: Results) -> Iterator[bytes]:
    for page in pages(results):
        yield jsontext.encode_lines([_line(result, results) for result in page])


def _line(result: Result, results: Results) -> dict[str, object]:
    line: dict[str, object] = {
        "key": result.key,
        "status": result.status,
        "input": result.input_values() if result.ignored else jsontext.Raw(result.input),
        "output": jsontext.Raw(result.output or "null"),
        "attempts": result.attempts,
        "fallback": result.fallback,
        "error": {"type": result.error_type, "message": result.error} if result.error_type else None,
        "version": result.version,
    }
    for name, value_of in results.extra.items():
        line[name] = value_of(result)
    return line
