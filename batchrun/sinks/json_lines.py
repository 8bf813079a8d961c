"""Write JSONL, with every value as it is stored."""

from collections.abc import Iterator

from .. import jsontext
from .results import Results
from .sink import TextSink


class JsonLinesSink(TextSink):
    def text(self, results: Results) -> Iterator[str]:
        for result in results:
            error = {"type": result.error_type, "message": result.error} if result.error_type else None
            line = {
                "key": result.key,
                "status": result.status,
                "input": result.input_values() if result.ignored else jsontext.Raw(result.input),
                "output": jsontext.Raw(result.output or "null"),
                "attempts": result.attempts,
                "fallback": result.fallback,
                "error": error,
                "version": result.version,
            }
            for name, value_of in results.extra.items():
                line[name] = value_of(result)
            yield jsontext.encode(line).decode() + "\n"
