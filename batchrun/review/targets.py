"""Refuse to write results, a log or a report over a job's own file, code, input or state."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoint import outcomes
from ..checkpoint.batches import StoredBatch, find_batches
from ..checkpoint.database import Checkpoint
from ..checkpoint.folder import BATCH_FILES
from ..checkpoint.leftovers import NOTE
from ..checkpoint.owner import read_owner
from ..errors import UsageError
from ..job.load import JobSource
from ..job.locations import Location, Url, is_stored_url, is_url, location_of
from ..sources.copies import STDIN, storable_path
from ..sources.folder import STATE_MARKER, FileSet, find_file_set, split_pattern

# No result, log or report has such a name, so these are safe whichever job they belong to.
_SOURCE_NAME = re.compile(
    r".*\.(ya?ml|py|ipynb|awk|bash|[cm]?js|jq|lua|php|pl|r|rb|sh|sql|ts|j2|jinja2?|env)|\.env\..*",
    re.IGNORECASE,
)
_JOB_FOLDER_NAME = re.compile(rf"checkpoint\.db.*|lock|latest|{NOTE}")
_PAGE_START = b"<!doctype html"
_WORD = re.compile(r"""[^\s"'<>|;&()=:,@]+""")
_INCLUDED = re.compile(r"""\{%-?\s*(?:include|import|from|extends)\s*["'](.+?)["']""")


class Kept(NamedTuple):
    """A file, folder or pattern that must stay as it is."""

    path: Location
    role: str


def inputs(*given: Url | os.PathLike[str] | str | None) -> list[Kept]:
    """Standard input may be a file too."""
    places = [_place_of(each) for each in given if each]
    return [Kept(Path("/dev/stdin") if place == STDIN else place, "the input") for place in places]


def _place_of(given: Url | os.PathLike[str] | str, folder: Path = Path()) -> Location:
    if isinstance(given, str):
        with suppress(UsageError):
            return location_of(given, folder, "the input")
        # A URL with a secret left out, or a variable that is not set here.
        if is_url(given):
            return Url(given, given)
    return given if isinstance(given, Url) else folder / given


def job_files(source: JobSource, parts: Iterable[str] = ()) -> Iterator[Kept]:
    """`parts` are the names of the fingerprint's parts, which have the files that the code leads to."""
    if source.file:
        yield Kept(source.file, "the job's file")
    section = source.written.get("input")
    if path := source.overrides.get("input.path") or (isinstance(section, Mapping) and section.get("path")):
        yield from inputs(_place_of(str(path), source.folder))
    names = [part.partition(" (")[2].removesuffix(")") for part in parts]
    for key, value in (*source.written.items(), *source.overrides.items()):
        if key.partition(".")[0] in ("task", "fallback", "errors"):
            names += _names_in(value, key.rpartition(".")[2])
    for name in filter(None, names):
        if os.path.isfile(path := source.folder / os.path.expanduser(name)):
            yield Kept(path, "a file that the job's task uses")


def _names_in(value: Any, key: str) -> Iterator[str]:
    """Every piece of these settings that could name a file."""
    if isinstance(value, Mapping):
        for inner_key, entry in value.items():
            yield from _names_in(entry, inner_key)
    elif isinstance(value, list | tuple):
        for entry in value:
            yield from _names_in(entry, key)
    elif isinstance(value, str):
        yield from (
            _INCLUDED.findall(value)
            if key in ("prompt", "system", "embed")
            else (value, *_WORD.findall(value))
        )


def earlier_inputs(db: Checkpoint) -> list[Kept]:
    """Those that are the job's own results, fed back to it, may be written again."""
    batches = find_batches(db)
    written = filter(None, (batch.output_path for batch in batches))
    outputs = {output if is_stored_url(output) else storable_path(Path(output)) for output in written}
    paths = {batch.input_path for batch in batches if batch.input_path} - outputs
    return inputs(*(path for path in paths if is_stored_url(path) or os.path.isfile(path)))


def stored_files(db: Checkpoint, batch: StoredBatch) -> list[Kept]:
    """What the checkpoint knows of, so that a command which only reads need not load the job's code."""
    kept = [*inputs(batch.input_path), *earlier_inputs(db)]
    if file := read_owner(db).file:
        kept.append(Kept(Path(file), "the job's file"))
    if batch.job:
        kept += job_files(JobSource.from_json(batch.job).with_commands(), outcomes.part_names(db))
    return kept


def check_target(path: Location, option: str, kept: Iterable[Kept]) -> None:
    if isinstance(path, Url):
        _check_url(path, option, kept)
        return
    if path.is_dir():
        raise UsageError(f"{option} {path} is a folder. Name a file.")
    if path.exists() and not path.is_file():  # A terminal or a pipe holds nothing that could be lost.
        return
    for other, role in kept:
        if isinstance(other, Url):
            continue
        if _is_same(path, other):
            raise _refusal(path, option, role)
        if (files := find_file_set(other)) and files.would_hold(path):
            raise UsageError(
                f"{option} {path} is among the input's files, so the next run would take it for an item. "
                f"Choose a path outside {files.root}."
            )
    if _is_state(target := path.resolve()):
        raise _refusal(path, option, "part of a job's state")
    if target.exists() and _SOURCE_NAME.fullmatch(target.name):
        raise _refusal(path, option, "a file of settings or code")


def _check_url(url: Url, option: str, kept: Iterable[Kept]) -> None:
    for other, role in kept:
        if not isinstance(other, Url):
            continue
        if url.address == other.address:
            raise _refusal(url, option, role)
        root, pattern = split_pattern(other.address)
        below = url.address.removeprefix(f"{root}/")
        if below != url.address and FileSet(Path(), pattern).holds(tuple(below.split("/"))):
            raise UsageError(
                f"{option} {url} is among the input's files, so the next run would take it for an item. "
                f"Choose a place outside {other}."
            )


def check_report_target(path: Path) -> None:
    """A task may read files that nothing here knows of, so a page replaces only another page."""
    if path.suffix.lower() in (".html", ".htm") or not path.is_file():
        return
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(_PAGE_START)).lower() not in (b"", _PAGE_START):
            raise _refusal(path, "-o", "a file other than a report")


def _refusal(path: Location, option: str, role: str) -> UsageError:
    return UsageError(f"{option} {path} is {role}, which batchrun never overwrites. Choose another path.")


def _is_same(path: Path, other: Path) -> bool:
    if storable_path(path) == storable_path(other):
        return True
    return os.path.exists(path) and os.path.exists(other) and path.samefile(other)


def _is_state(path: Path) -> bool:
    """A person may keep files of their own in a batch's folder, and write its report again."""
    if path.name.startswith("checkpoint.db") or path.name == STATE_MARKER:
        return True
    if path.name == ".gitignore":
        return os.path.exists(path.with_name(STATE_MARKER))
    if path.name in BATCH_FILES:
        return os.path.exists(path.parent.parent / "checkpoint.db")
    return bool(_JOB_FOLDER_NAME.fullmatch(path.name)) and os.path.exists(path.with_name("checkpoint.db"))
