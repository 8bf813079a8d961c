"""The sources, each under its values of `input.format`, which are its extensions too."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import UsageError
from ..job.input_settings import InputSettings
from ..plugins import Registry
from ..sinks.extras import naming_missing_extra
from .copies import STDIN, Copier, Data, DatabaseInput
from .folder import EarlierRows, FolderSource, find_file_set
from .source import Input, Source

SOURCES = Registry(
    "batchrun.sources",
    {
        "csv": "batchrun.sources.delimited:CsvSource",
        "tsv": "batchrun.sources.delimited:TsvSource",
        "tab": "batchrun.sources.delimited:TsvSource",
        "jsonl": "batchrun.sources.json_rows:JsonLinesSource",
        "ndjson": "batchrun.sources.json_rows:JsonLinesSource",
        "json": "batchrun.sources.json_tables:JsonSource",
        "lines": "batchrun.sources.lines:LinesSource",
        "txt": "batchrun.sources.lines:LinesSource",
        "xlsx": "batchrun.sources.xlsx:XlsxSource",
        "xlsm": "batchrun.sources.xlsx:XlsxSource",
        "parquet": "batchrun.sources.parquet:ParquetSource",
        "pq": "batchrun.sources.parquet:ParquetSource",
    },
    "batchrun.sources.source:Source",
)
_REMEDIES = {
    ("xls", "xlsb", "ods", "numbers"): "Save it as .xlsx or CSV.",
    ("zip", "tar", "tgz", "bz2", "xz", "zst", "7z"): "Unpack it, and name the file or the folder.",
    ("pdf", "docx", "png", "jpg", "jpeg"): "For one item per file, name its folder or a quoted pattern.",
}


@contextmanager
def copy_input(
    data: Data, settings: InputSettings, job_folder: Path, earlier: EarlierRows | None = None
) -> Iterator[Input]:
    """A folder's paths are given from `job_folder`, and any state folder is left out."""
    name = _name_of(data)
    source = _source_for(data, name, settings, earlier)
    with Copier(name) as copier:
        copy = source.copy(data, settings, job_folder, copier)
        if not settings.format and (format := source.real_format(copy, settings)):
            source = _load(format, name)
        yield Input(source, copy)


def _name_of(data: Data) -> str:
    if isinstance(data, DatabaseInput):
        return str(data.location)
    if not isinstance(data, Path):
        return "the input"
    return "standard input" if data == STDIN else str(data)


def _source_for(data: Data, name: str, settings: InputSettings, earlier: EarlierRows | None) -> Source:
    if settings.format and settings.format not in SOURCES:
        hint = SOURCES.hint(settings.format)
        raise UsageError(f"input.format is {settings.format!r}, which is no format. {hint}")
    if isinstance(data, DatabaseInput):
        from .database import DatabaseSource

        return DatabaseSource()
    if not isinstance(data, Path):
        from .objects import ObjectsSource

        return ObjectsSource()
    if data != STDIN and find_file_set(data):
        return FolderSource(earlier)
    return _load(settings.format or _format_by_extension(data), name)


def refuse_lost_plugin(data: Data, settings: InputSettings, used_before: Iterable[str | None]) -> None:
    """Without its plug-in, a file would be read as CSV. `used_before` has those of the job's batches."""
    if settings.format or not isinstance(data, Path) or not (extension := _extension(data)):
        return
    if extension in SOURCES or find_file_set(data):
        return
    for name in (name for name in used_before if name and name not in SOURCES):
        raise UsageError(
            f"This job's input was read by the plug-in {name!r}, which is no longer installed. "
            f"Install it again, or set input.format to read {data} another way."
        )


def _extension(path: Path) -> str:
    return _without_gz(path).suffix.lower().removeprefix(".")


def _format_by_extension(path: Path) -> str:
    extension = _extension(path)
    if extension and extension in SOURCES:
        return extension
    for extensions, remedy in _REMEDIES.items():
        if extension in extensions:
            raise UsageError(f"{path} is a .{extension} file, which batchrun reads no rows from. {remedy}")
    return "csv"


def _load(format: str, file_name: str) -> Source:
    with naming_missing_extra(file_name):
        source: Source = SOURCES.load(format)()
    return source


def named_after(path: Path) -> Path:
    """The path whose stem names a job that has no file."""
    files = None if path == STDIN else find_file_set(path)
    return files.root.resolve() if files else _without_gz(path)


def _without_gz(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path
