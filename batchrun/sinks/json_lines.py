"""Write JSONL, with every value as it is stored."""

from collections.abc import Iterator

from .. import jsontext
from .results import Result, Results, pages
from .sink import TextSink


class JsonLinesSink(TextSink):
    def text(self, results: Results) -> Iterator[str]:
        for page in pages(results):
            yield jsontext.encode_lines([_line(result, results) for result in page]).decode()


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
