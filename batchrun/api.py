"""What the commands and library users call."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .alerts.failed_starts import source_named, source_of, telling_of_failure
from .batch import Batch, PathLike
from .checkpoint.batches import StoredBatch, find_batches
from .checkpoint.database import Checkpoint, open_checkpoint
from .checkpoint.folder import JobFolder
from .checkpoint.queue import Selection
from .engine import admission
from .engine.choices import Choices
from .engine.downloads import restore_downloads
from .engine.plan import Plan
from .engine.session import Request
from .errors import UsageError
from .executors.context import Context
from .job import values
from .job.load import JobSource, is_job_file, load_job
from .job.locations import is_stored_url, stored_location
from .preparing import Input, JobLike, check_targets, prepare, with_targets
from .review import picking
from .review.edited_file import take_reading
from .review.edits import read_edits
from .review.locate import State, locate
from .review.summary import summarize
from .review.targets import inputs
from .running import tell, work_on
from .sources.copies import RemoteInput
from .sources.registry import path_for_naming

if TYPE_CHECKING:
    from .comparing.comparison import Comparison
    from .job.variants import WrittenVariant
    from .rehearsal import Rehearsal


__all__ = [
    "Batch",
    "Context",
    "approve",
    "compare",
    "deny",
    "load",
    "resolve",
    "resume",
    "retry",
    "run",
    "stop",
]


def run(
    job: JobLike,
    data: Input = None,
    *,
    state: State = None,
    output: PathLike | None = None,
    limit: int | None = None,
    sample: int | None = None,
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
    request = Request("run", choices, _selection(limit, sample), progress=progress, waits=wait)
    path = path_for_naming(data) if isinstance(data, str | os.PathLike) else None
    with telling_of_failure(lambda: source_of(job, path).with_settings(settings), state, "run", input=path):
        plan, rows, folder = prepare(job, data, state, settings, choices, progress=progress)
        place = rows.url if isinstance(rows, RemoteInput) else rows if isinstance(rows, Path) else None
        request = with_targets(request, output, log, plan.job, place)
    frame = rows.copy(deep=False) if hasattr(rows, "itertuples") else None  # type: ignore[union-attr, call-overload]
    return work_on(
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
            check_targets(request, inputs(Path(edited).expanduser()))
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


def forecast(
    job: JobLike,
    data: Input,
    choices: Choices,
    *,
    state: State,
    sample: int | None,
    progress: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    from . import dry_run

    return dry_run.forecast(*prepare(job, data, state, settings, choices, progress=progress), choices, sample)


def rehearse(
    job: JobLike,
    data: Input,
    *,
    state: State,
    selection: Selection,
    inject: Mapping[str, float],
    **settings: Any,
) -> Rehearsal:
    from . import rehearsal

    plan, rows, folder = prepare(job, data, state, settings, Choices(), progress=True)
    done = rehearsal.rehearse(plan, rows, folder, selection, inject)
    tell(plan.notes())
    return done


def compare(
    job: JobLike,
    data: Input = None,
    *,
    variants: Iterable[WrittenVariant],
    sample: int = 100,
    gold: str | None = None,
    field: str | None = None,
    state: State = None,
    progress: bool = False,
    **settings: Any,
) -> Comparison:
    """Try the job as written, and then each variant, on one sample. It takes no action, and makes no batch.

    A variant is job keys with their values, as in `{"task.model": "ollama/qwen3"}`. Other keywords are job
    keys for all of them. The model calls are stored, and later runs replay them.
    """
    from .comparing import comparison
    from .comparing.judge import Judge

    size = values.check(values.Count, sample, "sample")
    # Failures are among the things that are measured, so no share of them ends a variant's run.
    prepared = prepare(job, data, state, settings | {"stop.failure_rate": 1}, Choices(), progress=progress)
    return comparison.compare(*prepared, variants, size, Judge(gold, field), progress=progress)


def _one_or_many(chosen: Any) -> tuple[str, ...]:
    return (
        tuple(map(str, chosen))
        if isinstance(chosen, Iterable) and not isinstance(chosen, str)
        else (str(chosen),)
    )


def _selection(limit: int | None, sample: int | None = None) -> Selection:
    return Selection(
        limit=None if limit is None else values.check(values.Count, limit, "limit"),
        sample=None if sample is None else values.check(values.Count, sample, "sample"),
    )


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
    request = with_targets(request, output, log, plan.job, stored.input_path)

    def find(db: Checkpoint) -> tuple[admission.Candidate, Request]:
        found = admission.from_batch(db, plan, stored, request.choices), pick(db, stored, request)
        every_row = request.command == "retry" or request.choices.redo
        restore_downloads(db, stored, plan.job, folder, every_row=every_row, progress=progress)
        return found

    return work_on(folder, plan, request.command, find, batch._frame if isinstance(batch, Batch) else None)
