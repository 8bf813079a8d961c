"""The sources, each under its values of `input.format`, which are its extensions too."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import UsageError
from ..job.input_settings import InputSettings
from ..job.locations import Url, is_url
from ..plugins import Registry
from ..sinks.extras import naming_missing_extra
from .copies import STDIN, Copier, Data, DatabaseInput, RemoteInput
from .folder import EarlierRows, FolderSource, find_file_set, split_pattern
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
    with Copier(name) as copier:
        source: Source
        if isinstance(data, RemoteInput):
            source, data = _remote_source(data, settings, copier)
        else:
            source = _source_for(data, name, settings, earlier)
        copy = source.copy(data, settings, job_folder, copier)
        if not settings.format and (format := source.real_format(copy, settings)):
            source = _load(format, name)
        yield Input(source, copy)


def _remote_source(data: RemoteInput, settings: InputSettings, copier: Copier) -> tuple[Source, Data]:
    """The source, and what to give it: one file is downloaded, and then read like any other."""
    from .remote import Remote, RemoteFolderSource

    remote = Remote(data.url)
    if not remote.is_one_file:
        return RemoteFolderSource(remote), data
    local = copier.enter_context(remote.downloaded(settings))
    return _source_for(local, copier.name, settings, None), local


def _name_of(data: Data) -> str:
    if isinstance(data, DatabaseInput):
        return str(data.location)
    if isinstance(data, RemoteInput):
        return str(data.url)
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
    return _load(settings.format or _format_by_extension(data, name), name)


def refuse_lost_plugin(data: Data, settings: InputSettings, used_before: Iterable[str | None]) -> None:
    """Without its plug-in, a file would be read as CSV. `used_before` has those of the job's batches."""
    path = Path(data.url.file_name) if isinstance(data, RemoteInput) else data
    if settings.format or not isinstance(path, Path) or not (extension := _extension(path)):
        return
    if extension in SOURCES or find_file_set(path):
        return
    for name in (name for name in used_before if name and name not in SOURCES):
        raise UsageError(
            f"This job's input was read by the plug-in {name!r}, which is no longer installed. "
            f"Install it again, or set input.format to read {_name_of(data)} another way."
        )


def _extension(path: Path) -> str:
    return _without_gz(path).suffix.lower().removeprefix(".")


def _format_by_extension(path: Path, name: str) -> str:
    extension = _extension(path)
    if extension and extension in SOURCES:
        return extension
    for extensions, remedy in _REMEDIES.items():
        if extension in extensions:
            raise UsageError(f"{name} is a .{extension} file, which batchrun reads no rows from. {remedy}")
    return "csv"


def _load(format: str, file_name: str) -> Source:
    with naming_missing_extra(file_name):
        source: Source = SOURCES.load(format)()
    return source


def path_for_naming(given: str | os.PathLike[str]) -> Path:
    """For a URL, a path with only the name of its file or folder."""
    if not (isinstance(given, str) and is_url(given)):
        return Path(given).expanduser()
    root, _ = split_pattern(Url(given, given).address)
    return Path(root.rpartition("/")[2] or "job")


def named_after(path: Path) -> Path:
    """The path whose stem names a job that has no file."""
    files = None if path == STDIN else find_file_set(path)
    return files.root.resolve() if files else _without_gz(path)


def _without_gz(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path
