"""From a caller's arguments to a plan, an input and the files to write. Nothing is run yet."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .batch import PathLike
from .checkpoint.folder import JobFolder, find_state
from .engine import naming
from .engine.choices import Choices
from .engine.downloads import remote_input
from .engine.plan import Plan
from .engine.session import Request
from .engine.table_plan import check_database_input, database_input, table_target
from .errors import UsageError
from .job.load import Job, JobSource, load_job
from .job.locations import Location, Url, given_location, is_url, location_of
from .job.request_file import with_request_defaults
from .review.locate import State
from .review.targets import Kept, check_target, inputs, job_files
from .sinks.registry import sink_for
from .sources.copies import STDIN, Data, storable_path
from .sources.folder import find_file_set
from .sources.registry import named_after, path_for_naming

if TYPE_CHECKING:
    pass


JobLike = PathLike | Mapping[str, Any] | Callable[..., Any] | JobSource
Input = PathLike | Iterable[Any] | None


def prepare(
    job: JobLike, data: Input, state: State, settings: Mapping[str, Any], choices: Choices, *, progress: bool
) -> tuple[Plan, Data, JobFolder]:
    path = path_for_naming(data) if isinstance(data, str | os.PathLike) else None
    source = JobSource.of(job, path and named_after(path)).with_settings(settings)
    # For a URL `path` is only a name, which some local file may have too.
    is_remote = isinstance(data, str) and is_url(data)
    loaded = load_job(source if is_remote else with_request_defaults(source, path))
    rows = _input_of(loaded, data)
    check_database_input(rows, loaded.settings.input)
    home = _home_of(rows) if isinstance(rows, Path) and rows != STDIN else None
    near = loaded.source.folder if loaded.source.file else home
    plan, state_folder = Plan(loaded), find_state(state, near)
    if loaded.is_unnamed:
        name = naming.name_unnamed(loaded, state_folder, choices, can_act=plan.can_act)
        plan.job = loaded.renamed(name)
    folder = JobFolder(state_folder / plan.job.name)
    if loaded.settings.input.is_database and isinstance(rows, Path | Url):
        return plan, database_input(plan.job, rows, folder.path), folder
    return (
        plan,
        remote_input(rows, plan.job, folder, progress=progress) if isinstance(rows, Url) else rows,
        folder,
    )


def _home_of(path: Path) -> Path | None:
    """The folder that an input lies in; a pipe has none."""
    if files := find_file_set(path):
        return files.root
    if not os.path.exists(path):
        raise UsageError(f"There is no input file {path}. Check the path.")
    return path.parent if path.is_file() else None


def _input_of(job: Job, data: Input) -> Location | Iterable[Any]:
    if data is not None:
        return given_location(data, "The input") if isinstance(data, str | os.PathLike) else data
    if not (path := job.settings.input.path):
        raise UsageError("There is no input. Name a file after the job, or set input.path.")
    return STDIN if path == "-" else location_of(path, job.source.folder, "input.path")


def with_targets(
    request: Request, output: PathLike | None, log: PathLike | None, job: Job, source: Url | PathLike | None
) -> Request:
    request = dataclasses.replace(request, table=table_target(job))
    if output:
        request = dataclasses.replace(
            request, output=_absolute(given_location(output, "--output"), "--output")
        )
    elif not request.table and (written := job.settings.results.to):
        target = location_of(written, job.source.folder, "results.to")
        request = dataclasses.replace(request, output=_absolute(target, "results.to"))
    if log:
        if isinstance(path := _absolute(given_location(log, "--log"), "--log"), Url):
            raise UsageError(f"--log {path} is a URL. Name a local file.")
        request = dataclasses.replace(request, log=path)
    if request.output or request.log:
        check_targets(request, [*inputs(source), *job_files(job.source, job.parts)])
    if request.output:
        sink_for(request.output)
    return request


def _absolute(target: Location, option: str) -> Location:
    if isinstance(target, Url):
        return target
    if storable_path(path := target.absolute()) != str(path.resolve()):
        raise UsageError(f"{option} {str(path)!a} has characters that are no text. Choose another path.")
    return path


def check_targets(request: Request, kept: list[Kept]) -> None:
    if request.output:
        check_target(request.output, "--output", kept)
        kept = [*kept, Kept(request.output, "the --output")]
    if request.log:
        check_target(request.log, "--log", kept)
