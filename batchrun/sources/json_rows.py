"""Turn the JSON of each row into its values, and read files that have one row on each line."""

import json
import re
from collections.abc import Iterator

import msgspec

from .. import jsontext
from ..errors import UsageError
from ..job.input_settings import InputSettings
from ..layout import Layout
from .copies import InputCopy
from .json_window import TOO_DEEP
from .limits import NESTING_LIMIT, nests_too_deeply
from .source import Record, Table
from .text_formats import TextSource

# Objects keyed by ids would otherwise make a table as wide as it is long.
COLUMN_LIMIT = 2_000
# Python writes these though JSON has no such numbers. They are read as they are from Parquet.
_CONSTANTS = {"NaN": "null", "Infinity": '"inf"', "-Infinity": '"-inf"'}
_STRING_OR_CONSTANT = re.compile(r'"(?:[^"\\]++|\\.)*+"?|NaN|-?Infinity')


class JsonLinesSource(TextSource):
    name = "jsonl"

    def read(self, copy: InputCopy, settings: InputSettings) -> Table:
        layout = Layout("jsonl")
        return layout, json_records(_lines(copy, settings, layout.notes), layout, compact=False)


def json_records(texts: Iterator[tuple[int, str]], layout: Layout, compact: bool) -> Iterator[Record]:
    known: set[str] = set()
    for line, text in texts:
        try:
            try:
                values = jsontext.loads(text)
            except ValueError:
                text = _STRING_OR_CONSTANT.sub(lambda found: _CONSTANTS.get(found[0], found[0]), text)
                values = jsontext.loads(text)
            problem = None if isinstance(values, dict) else "not a JSON object"
        except RecursionError:
            problem = TOO_DEEP
        except ValueError as error:
            problem = f"not valid JSON ({_fault(text, error)})"
        if not problem and text.count("{") + text.count("[") > NESTING_LIMIT and nests_too_deeply(values):
            problem = TOO_DEEP
        if problem:
            yield line, {}, None, f"{problem}: {text[:300]}"
            continue
        if len(known) < COLUMN_LIMIT and not known.issuperset(values):
            layout.columns += [name for name in values if name not in known][:COLUMN_LIMIT]
            known.update(values)
        yield line, values, msgspec.json.format(text, indent=-1) if compact else text, None


def _fault(text: str, error: ValueError) -> str:
    """Python writes half characters without a word, and the decoder's words for them mislead."""
    try:
        jsontext.dumps(json.loads(text))
    except UnicodeEncodeError as half:
        return f"{half.object[half.start]!a} is half of a character; remove it"
    except ValueError, RecursionError:
        pass
    return str(error).removeprefix("JSON is malformed: ")


def _lines(copy: InputCopy, settings: InputSettings, notes: list[str]) -> Iterator[tuple[int, str]]:
    count, last = 0, ""
    for number, line in enumerate(copy.lines(), 1):
        if text := line.strip():
            if not count and text in ("{", "["):
                raise UsageError(
                    f"{copy.name} has JSON that goes over several lines. If it is one document, add "
                    "--set input.format=json. If it is several, put each on a line, as `jq -c .` does."
                )
            count, last = count + 1, text
            yield number, text
    if count == 1 and not settings.format and re.search(r'":\s*\[\s*\{|\},\s*"[^"]*":\s*\{', last):
        notes.append(f"{copy.name} is read as one row. If the rows are inside it, set input.format=json.")
