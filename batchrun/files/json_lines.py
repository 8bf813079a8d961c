"""Read JSONL: one object on each line."""

from collections.abc import Iterator

from .. import jsontext
from ..errors import UsageError
from .records import Layout, Record, Table
from .source import Source

# Objects keyed by ids would otherwise make a table as wide as it is long.
COLUMN_LIMIT = 2_000


def read_json_lines(source: Source) -> Table:
    layout = Layout("jsonl")
    return layout, _records(source, layout)


def _records(source: Source, layout: Layout) -> Iterator[Record]:
    known: set[str] = set()
    for number, line in enumerate(source.lines(), 1):
        if not (text := line.strip()):
            continue
        try:
            values = jsontext.loads(text)
            problem = None if isinstance(values, dict) else "not a JSON object"
        except (ValueError, RecursionError) as error:
            problem = f"not valid JSON ({str(error).removeprefix('JSON is malformed: ')})"
        if problem:
            if not known and (text in ("[", "{") or text.startswith(("[{", "[ {"))):
                raise UsageError(
                    f"{source.name} is one JSON document, and batchrun reads one object a line. "
                    "`jq -c '.[]'` turns an array into that."
                )
            yield number, {}, None, f"{problem}: {text[:300]}"
            continue
        if len(known) < COLUMN_LIMIT and not known.issuperset(values):
            layout.columns += [name for name in values if name not in known][:COLUMN_LIMIT]
            known.update(values)
        yield number, values, text, None
