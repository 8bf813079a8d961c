"""What the commands and library users call."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .alerts.failed_starts import source_named, source_of, telling_of_failure
from .alerts.watch import Watch
from .batch import Batch, PathLike
from .checkpoint import submissions
from .checkpoint.batches import StoredBatch, find_batches
from .checkpoint.database import Checkpoint, open_checkpoint
from .checkpoint.folder import JobFolder, find_state
from .checkpoint.queue import Selection
from .delivery import Delivery
from .engine import admission, inbox_reader, naming
from .engine.choices import Choices
from .engine.downloads import remote_input, restore_downloads
from .engine.plan import Plan
from .engine.session import Request, run_batch
from .engine.table_plan import check_database_input, database_input, table_target
from .errors import Interrupted, UsageError
from .events import Listener, Listeners
from .executors.context import Context
from .finish import finish
from .job import values
from .job.load import Job, JobSource, is_job_file, load_job
from .job.locations import Location, Url, given_location, is_stored_url, is_url, location_of, stored_location
from .job.request_file import with_request_defaults
from .review import picking
from .review.edited_file import take_reading
from .review.edits import read_edits
from .review.event_log import EventLog
from .review.locate import State, locate
from .review.progress import Progress
from .review.summary import summarize
from .review.targets import Kept, check_target, earlier_inputs, inputs, job_files
from .sinks.registry import check_sink, sink_for
from .sources.copies import STDIN, Data, RemoteInput, storable_path
from .sources.folder import find_file_set
from .sources.registry import named_after, path_for_naming
from .text import inert

if TYPE_CHECKING:
    from .rehearsal import Rehearsal

__all__ = ["Batch", "Context", "approve", "deny", "load", "resolve", "resume", "retry", "run", "stop"]

JobLike = PathLike | Mapping[str, Any] | Callable[..., Any] | JobSource
Input = PathLike | Iterable[Any] | None


def run(
    job: JobLike,
    data: Input = None,
    *,
    state: State = None,
    output: PathLike | None = None,
    limit: int | None = None,
    batch: str | None = None,
    keep: bool = False,
    redo: bool = False,
    go_back: bool = False,
    take_over: bool = False,
    log: PathLike | None = None,
    progress: bool = False,
    wait: bool = True,
    **settings: Any,
) -> Batch:
    """Start or continue a batch. The same call is always safe to make again.

    `job` is a job file, its settings as a dict, or a function. `data` is a file, a folder, a glob, a URL,
    rows as dicts, or a DataFrame. Other keywords are job keys, as in `retry={"attempts": 5}`, or `key` and
    `concurrency`.
    """
    choices = Choices(batch, keep=keep, redo=redo, go_back=go_back, take_over=take_over)
    request = Request("run", choices, _selection(limit), progress=progress, waits=wait)
    path = path_for_naming(data) if isinstance(data, str | os.PathLike) else None
    with telling_of_failure(lambda: source_of(job, path).with_settings(settings), state, "run", input=path):
        plan, rows, folder = _prepare(job, data, state, settings, choices)
        place = rows.url if isinstance(rows, RemoteInput) else rows if isinstance(rows, Path) else None
        request = _with_targets(request, output, log, plan.job, place)
    frame = rows.copy(deep=False) if hasattr(rows, "itertuples") else None  # type: ignore[union-attr, call-overload]
    return _work(
        folder,
        plan,
        "run",
        lambda db: (admission.from_input(db, plan, rows, request.choices), request),
        frame,
    )


def resume(
    batch: Batch | PathLike | None = None,
    *,
    keep: bool = False,
    redo: bool = False,
    limit: int | None = None,
    **options: Any,
) -> Batch:
    """Do what is pending; the input file may be gone. Takes `run`'s keywords, and `job`."""
    return _continue(batch, Request("resume", Choices(None, keep, redo), _selection(limit)), **options)


def retry(
    batch: Batch | PathLike | None = None,
    *,
    error: str | Iterable[str] = (),
    key: str | Iterable[str] = (),
    cause: str | Iterable[str] = (),
    fallbacks: bool = False,
    where: str | None = None,
    edited: PathLike | None = None,
    as_typed: bool = False,
    limit: int | None = None,
    **options: Any,
) -> Batch:
    """Failed and pending items again, or those that match every choice that is made.

    `edited` is a failure file whose rows are to run, with the cells that a person has changed.
    """
    errors, keys, causes = map(_one_or_many, (error, key, cause))
    settings = {**(options.pop("settings", None) or {})}
    reading = take_reading(settings, edited)

    def pick(db: Checkpoint, stored: StoredBatch, request: Request) -> Request:
        chosen = [picking.rows_where(db, stored, where)] if where else []
        chosen += [picking.rows_with_cause(db, stored, causes)] if causes else []
        edits = None
        if edited:
            _check_targets(request, inputs(Path(edited).expanduser()))
            edits = read_edits(db, stored, Path(edited).expanduser(), reading, as_typed=as_typed)
            chosen.append(set(edits.rows))
        rows = tuple(set.intersection(*chosen)) if chosen else None
        selection = Selection(True, errors, keys, fallbacks, rows, _selection(limit).limit, bool(where))
        picking.check_selection(db, stored, selection)
        return dataclasses.replace(request, selection=selection, edits=edits)

    return _continue(
        batch, Request("retry", Choices(keep=True), Selection()), pick, settings=settings, **options
    )


def resolve(
    key: str | Iterable[str] = (),
    batch: Batch | PathLike | None = None,
    *,
    done: bool | None = None,
    output: Any = None,
    error: str | Iterable[str] = (),
    undo: bool = False,
    edited: PathLike | None = None,
    as_typed: bool = False,
    settings: Mapping[str, Any] | None = None,
    state: State = None,
) -> Batch:
    """A person's word on rows, by key or by error type. It works on any row, and during a run.

    `output` is their answer, and `undo` takes one back. Without either, the rows are `done` or skipped.
    Or `edited` is a sheet whose changed output cells are the answers, and `settings` say how it is read.
    """
    from .resolving import Said, resolve_rows

    said = Said(_one_or_many(key), _one_or_many(error), done, output, undo, edited, as_typed, settings or {})
    folder, stored = _locate(batch, state)
    return _as_it_stands(folder, stored, batch, resolve_rows(folder, stored, said))


def approve(
    key: str | Iterable[str] = (),
    batch: Batch | PathLike | None = None,
    *,
    all: bool = False,
    state: State = None,
) -> Batch:
    """Let the actions go ahead that these rows wait with, or that all do. It works during a run."""
    return _approve_or_deny(key, batch, state, all, is_approved=True, reason=None)


def deny(
    key: str | Iterable[str] = (),
    batch: Batch | PathLike | None = None,
    *,
    reason: str | None = None,
    all: bool = False,
    state: State = None,
) -> Batch:
    """As `approve`, but the actions stay undone. A model that has asked for one is told the reason."""
    if reason:
        reason = values.check(values.Text, reason, "--reason").encode(errors="replace").decode()
    return _approve_or_deny(key, batch, state, all, is_approved=False, reason=reason)


def _approve_or_deny(
    key: str | Iterable[str],
    batch: Batch | PathLike | None,
    state: State,
    is_for_all: bool,
    *,
    is_approved: bool,
    reason: str | None,
) -> Batch:
    from .approvals import approve_or_deny

    keys = _one_or_many(key)
    if bool(keys) == is_for_all:
        raise UsageError(
            "Name the rows by key, or give --all for every row that needs approval, but not both."
        )
    folder, stored = _locate(batch, state)
    notes = approve_or_deny(folder, stored, keys, is_approved=is_approved, reason=reason)
    return _as_it_stands(folder, stored, batch, notes)


def _as_it_stands(
    folder: JobFolder, stored: StoredBatch, batch: Batch | PathLike | None, notes: list[str]
) -> Batch:
    with open_checkpoint(folder.checkpoint) as db:
        summary = summarize(folder, db, find_batches(db, id=stored.id)[0])
    if is_stored_url(stored.output_path):
        notes = [*notes, f"{stored.output_path} is brought up to date by the next `run` or `resume`."]
    return Batch(folder, summary, batch._source if isinstance(batch, Batch) else None, notes)


def stop(
    job: Batch | PathLike | None = None, *, now: bool = False, wait: bool = True, state: State = None
) -> bool:
    """End the job's run as SIGTERM does, in whichever process or thread it is. False if there is none."""
    from .stopping import job_to_stop, stop_run

    if isinstance(job, Batch):
        return stop_run(job._folder, now=now, wait=wait)
    return stop_run(job_to_stop(None if job is None else os.fspath(job), state), now=now, wait=wait)


def load(batch: Batch | PathLike | None = None, *, state: State = None) -> Batch:
    """A batch by its id, or a job's latest by its name or file. It only reads, so it works during a run."""
    folder, stored = _locate(batch, state)
    with open_checkpoint(folder.checkpoint) as db:
        return Batch(
            folder, summarize(folder, db, stored), batch._source if isinstance(batch, Batch) else None
        )


def forecast(job: JobLike, data: Input, choices: Choices, *, state: State, **settings: Any) -> dict[str, Any]:
    from . import dry_run

    return dry_run.forecast(*_prepare(job, data, state, settings, choices), choices)


def rehearse(
    job: JobLike, data: Input, *, state: State, limit: int, inject: Mapping[str, float], **settings: Any
) -> Rehearsal:
    from . import rehearsal

    plan, rows, folder = _prepare(job, data, state, settings, Choices())
    done = rehearsal.rehearse(plan, rows, folder, limit, inject)
    _tell(plan.notes())
    return done


def _prepare(
    job: JobLike, data: Input, state: State, settings: Mapping[str, Any], choices: Choices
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
    return plan, remote_input(rows, plan.job, folder) if isinstance(rows, Url) else rows, folder


def _one_or_many(chosen: Any) -> tuple[str, ...]:
    return (
        tuple(map(str, chosen))
        if isinstance(chosen, Iterable) and not isinstance(chosen, str)
        else (str(chosen),)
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


def _selection(limit: int | None) -> Selection:
    return Selection(limit=None if limit is None else values.check(values.Count, limit, "limit"))


def _with_targets(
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
        _check_targets(request, [*inputs(source), *job_files(job.source, job.parts)])
    if request.output:
        sink_for(request.output)
    return request


def _absolute(target: Location, option: str) -> Location:
    if isinstance(target, Url):
        return target
    if storable_path(path := target.absolute()) != str(path.resolve()):
        raise UsageError(f"{option} {str(path)!a} has characters that are no text. Choose another path.")
    return path


def _check_targets(request: Request, kept: list[Kept]) -> None:
    if request.output:
        check_target(request.output, "--output", kept)
        kept = [*kept, Kept(request.output, "the --output")]
    if request.log:
        check_target(request.log, "--log", kept)


def _locate(batch: Batch | PathLike | None, state: State) -> tuple[JobFolder, StoredBatch]:
    if isinstance(batch, Batch):
        with batch._opened() as (_, stored):
            return batch._folder, stored
    return locate(None if batch is None else os.fspath(batch), state)


def _continue(
    batch: Batch | PathLike | None,
    request: Request,
    pick: Callable[[Checkpoint, StoredBatch, Request], Request] = lambda db, batch, request: request,
    *,
    job: JobLike | None = None,
    state: State = None,
    output: PathLike | None = None,
    log: PathLike | None = None,
    progress: bool = False,
    wait: bool = True,
    settings: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Batch:
    with telling_of_failure(lambda: source_named(batch), state, request.command):
        folder, stored = _locate(batch, state)
    settings = {**(settings or {}), **keywords}
    source = batch._source if isinstance(batch, Batch) else None
    source = (
        JobSource.of(job, None)
        if job
        else source or (JobSource.from_json(stored.job) if stored.job else None)
    )
    if source is None:
        raise UsageError(
            f"Batch {stored.name} ran a function from a Python program. Go on from there: "
            f"batchrun.{request.command}(batch, job=function)."
        )
    if isinstance(batch, str | os.PathLike) and is_job_file(batch):  # it may have moved
        source = JobSource.from_file(Path(batch)).overridden(source.overrides)
    if fixed := [
        name
        for name in settings
        if name.partition(".")[0] in ("input", "key", "name") and name != "input.max_age"
    ]:
        raise UsageError(
            f"{fixed[0]} cannot change in a batch that has been read. Give it to `run`, "
            "which starts a new one."
        )
    with telling_of_failure(lambda: source.with_settings(settings), state, request.command, folder=folder):
        plan = Plan(load_job(source.with_settings(settings)).renamed(folder.name))
    request = dataclasses.replace(request, progress=progress, waits=wait)
    is_given = output or (plan.job.settings.results.to and not plan.job.settings.results.table)
    if stored.output_path and is_stored_url(stored.output_path) and not is_given:
        request = dataclasses.replace(request, output=stored_location(stored.output_path, "--output"))
    request = _with_targets(request, output, log, plan.job, stored.input_path)

    def find(db: Checkpoint) -> tuple[admission.Candidate, Request]:
        found = admission.from_batch(db, plan, stored, request.choices), pick(db, stored, request)
        every_row = request.command == "retry" or request.choices.redo
        restore_downloads(db, stored, plan.job, folder, every_row=every_row)
        return found

    return _work(folder, plan, request.command, find, batch._frame if isinstance(batch, Batch) else None)


def _work(
    folder: JobFolder,
    plan: Plan,
    command: str,
    find: Callable[[Checkpoint], tuple[admission.Candidate, Request]],
    frame: Any = None,
) -> Batch:
    watch = Watch(folder.name, folder, plan.job.settings.notify, plan.job.source.folder, command)
    with watch.holding(folder), open_checkpoint(folder.checkpoint, write=True) as db:
        inbox_reader.take_in(db)
        candidate, request = find(db)
        if request.output or request.log:
            _check_targets(request, earlier_inputs(db))
        if request.output:
            check_sink(request.output, candidate.layout)
        delivery = None
        if request.table:
            delivery = Delivery(folder, request.table, plan.job.settings.breaker.give_up)
            delivery.check(db, candidate.layout)
        notes = [*candidate.notes, *(request.edits.notes if request.edits else ())]
        _tell(notes if request.progress else ())
        with (
            _listening(request, watch, delivery) as listener,
            run_batch(folder, db, plan, candidate, request, listener) as ending,
        ):
            url = request.output if isinstance(request.output, Url) else None
            summary = finish(folder, db, ending, delivery=delivery, url=url)
            watch.finished(db, ending, summary)
        afterwards = ending.notes + [
            f"Batch {name} has rows with the provider. Collect them: batchrun resume {folder.name}/{name}"
            for name in submissions.left_behind(db, summary["batch"])
        ]
        _tell(afterwards if request.progress else ())
        notes += afterwards
    batch = Batch(folder, summary, plan.job.source, notes + watch.problems)
    batch.news = watch.news
    if frame is not None or request.command == "run":
        batch._remember(frame)
    if ending.signals:
        raise Interrupted(ending.signals[0], batch)
    return batch


@contextlib.contextmanager
def _listening(request: Request, watch: Watch, delivery: Delivery | None) -> Iterator[Listener]:
    listeners: list[Listener] = [watch, Progress(sys.stderr)] if request.progress else [watch]
    listeners += [delivery] if delivery else []
    with contextlib.ExitStack() as stack:
        if request.log:
            listeners.append(stack.enter_context(contextlib.closing(EventLog(request.log))))
        yield Listeners(listeners)


def _tell(lines: Iterable[str]) -> None:
    with contextlib.suppress(OSError):
        sys.stderr.writelines(f"{inert(line)}\n" for line in lines)
