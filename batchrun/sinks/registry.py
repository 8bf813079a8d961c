"""The sinks, each under the extensions that it writes."""

from pathlib import Path

from ..errors import UsageError
from ..plugins import Registry
from .extras import naming_missing_extra
from .sink import Sink

SINKS = Registry(
    "batchrun.sinks",
    {
        "csv": "batchrun.sinks.delimited:CsvSink",
        "tsv": "batchrun.sinks.delimited:TsvSink",
        "jsonl": "batchrun.sinks.json_lines:JsonLinesSink",
        "ndjson": "batchrun.sinks.json_lines:JsonLinesSink",
        "xlsx": "batchrun.sinks.xlsx:XlsxSink",
        "parquet": "batchrun.sinks.parquet:ParquetSink",
    },
)


def sink_for(path: Path) -> Sink:
    if (extension := path.suffix.lower().removeprefix(".")) not in SINKS:
        *others, last = (f".{name}" for name in SINKS.names())
        raise UsageError(f"{path} cannot be written: its name must end in {', '.join(others)} or {last}.")
    with naming_missing_extra(str(path)):
        sink: Sink = SINKS.load(extension)()
    return sink
