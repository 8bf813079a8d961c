"""The sinks, each under the extensions that it writes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import UsageError, WriteError
from ..job.locations import Location, Url, is_database
from ..layout import Layout
from ..plugins import INSTALL_HINT, Registry
from ..policy.secrets import Redactor
from .extras import naming_missing_extra
from .sink import Sink


def _write_error(method: str, error: BaseException, message: str) -> Exception | None:
    """Rows have run by then, so the run has to end as it does on a full disk: with a summary and `notify`."""
    if method in ("__init__", "check") or isinstance(error, WriteError):
        return None
    failed = WriteError(Redactor(os.environ, ()).text(message))
    failed.remedy = "Fix the plug-in or choose another format"
    return failed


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
    "batchrun.sinks.sink:Sink",
    convert=_write_error,
)


def _named(target: Location) -> Path:
    return Path(target.file_name) if isinstance(target, Url) else target


def extension_of(target: Location) -> str:
    return _named(target).suffix.lower().removeprefix(".")


def check_sink(target: Location, layout: Layout) -> None:
    """Before any call: raise UsageError if the results of this input could not be written there."""
    sink_for(target).check(_named(target), layout)
    if isinstance(target, Url):
        from .remote import check_writable

        check_writable(target)


@contextmanager
def local_path(target: Location) -> Iterator[Path]:
    """Where a sink is to write. For a URL, that file is uploaded afterwards."""
    if isinstance(target, Path):
        yield target
        return
    from .remote import uploading

    with uploading(target) as path:
        yield path


def sink_for(path: Location) -> Sink:
    if (extension := extension_of(path)) not in SINKS:
        *others, last = (f".{name}" for name in SINKS.names())
        hint = (
            "For a table, set results.to and results.table, and run the job."
            if is_database(path)
            else INSTALL_HINT
        )
        raise UsageError(
            f"{path} cannot be written: its name must end in {', '.join(others)} or {last}. {hint}"
        )
    with naming_missing_extra(str(path)):
        sink: Sink = SINKS.load(extension)()
    return sink
