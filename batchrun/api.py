"""What the commands and library users call."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .checkpoint import outcomes, staging
from .checkpoint.batches import StoredBatch, find_batches
from .checkpoint.database import Checkpoint, open_checkpoint
from .checkpoint.folder import JobFolder, find_state
from .checkpoint.queue import Selection
from .engine import admission
from .engine.admission import Choices
from .engine.plan import Plan
from .engine.session import Request, run_batch
from .errors import ERROR_TYPES, Interrupted, UsageError, nearest
from .files.folder import find_file_set
from .files.formats import check_room, output_format
from .files.source import STDIN, Data, named_after
from .job import values
from .job.load import Job, JobSource, is_job_file, load_job
from .review import policy
from .review.exports import check_target, export_to
from .review.locate import State, locate
from .review.summary import Summary, summarize
from .tasks.context import Context

if TYPE_CHECKING:
    import pandas as pd

    from .engine.rehearsal import Rehearsal

__all__ = ["Batch", "Context", "load", "resolve", "resume", "retry", "run"]

PathLike = str | os.PathLike[str]
JobLike = PathLike | Mapping[str, Any] | Callable[..., Any] | JobSource
Input = PathLike | Iterable[Any] | None


class Batch:
    """A batch as it stood when this was returned. Its rows are read from the checkpoint on demand."""

    def __init__(self, folder: JobFolder, summary: Summary, source: JobSource | None = None) -> None:
        self._folder, self._source = folder, source
        self.summary = summary
        self.id: str = summary["batch"]
        self.job: str = summary["job"]
        self.state: str = summary["state"]
        self.stop_reason: str | None = summary["stop_reason"]
        self.counts: dict[str, int] = summary["counts"]
        self.files = {name: Path(path) for name, path in summary["files"].items()}

    def __repr__(self) -> str:
        return f"<Batch {self.job}/{self.id} {self.state} {self.counts}>"

    @contextmanager
    def _opened(self) -> Iterator[tuple[Checkpoint, StoredBatch]]:
        with open_checkpoint(self._folder.checkpoint) as db:
            yield db, find_batches(db, name=self.id)[0]

    def to_pandas(self) -> "pd.DataFrame":
        """The columns of results.csv, with values as they were and nothing escaped."""
        from .files.frames import results_frame

        with self._opened() as (db, batch), db.transaction():
            return results_frame(outcomes.results(db, batch), outcomes.result_columns(db, batch))

    def export(self, path: PathLike, status: str | None = None) -> None:
        """Write the results as .csv, .tsv, .jsonl, .xlsx or .parquet."""
        with self._opened() as (db, batch):
            check_target(Path(path), "-o", batch.input_path)
            export_to(Path(path), db, batch, status and values.one_of(*outcomes.STATUSES)(status, "status"))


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
    log: PathLike | None = None,
    progress: bool = False,
    **settings: Any,
) -> Batch:
    """Start or continue a batch. The same call is always safe to make again.

    `job` is a job file, its settings as a dict, or a function. `data` is a file, a folder, a glob, rows as
    dicts, or a DataFrame. Other keywords are job keys, as in `retry={"attempts": 5}`, or `key` and
    `concurrency`.
    """
    plan, rows, folder = _prepare(job, data, state, settings)
    request = Request("run", Choices(batch, keep, redo), _selection(limit), progress=progress)
    request = _with_targets(request, output, log, rows if isinstance(rows, Path) else None)
    with folder.locked(), open_checkpoint(folder.checkpoint, write=True) as db:
        return _work(folder, db, plan, admission.from_input(db, plan, rows, request.choices), request)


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
    fallbacks: bool = False,
    limit: int | None = None,
    **options: Any,
) -> Batch:
    """Failed and pending items again, or those picked by error type, by key, or as a fallback's."""
    errors, keys = (
        (chosen,) if isinstance(chosen, str) else tuple(map(str, chosen)) for chosen in (error, key)
    )
    selection = dataclasses.replace(
        _selection(limit), failed=True, errors=errors, keys=keys, fallbacks=fallbacks
    )
    return _continue(batch, Request("retry", Choices(keep=True), selection), **options)


def resolve(
    key: str, batch: Batch | PathLike | None = None, *, done: bool, output: Any = None, state: State = None
) -> Batch:
    """A person's verdict on a failed item: it is done, with this output, or it is to be skipped."""
    from .engine.verdicts import resolve_item

    folder, stored = _locate(batch, state)
    with folder.locked(), open_checkpoint(folder.checkpoint, write=True) as db:
        summary = resolve_item(folder, db, stored, str(key), done=done, output=output)
    return Batch(folder, summary, batch._source if isinstance(batch, Batch) else None)


def load(batch: Batch | PathLike | None = None, *, state: State = None) -> Batch:
    """A batch by its id, or a job's latest by its name or file. It only reads, so it works during a run."""
    folder, stored = _locate(batch, state)
    with open_checkpoint(folder.checkpoint) as db:
        return Batch(
            folder, summarize(folder, db, stored), batch._source if isinstance(batch, Batch) else None
        )


def forecast(
    job: JobLike, data: Input, *, state: State, batch: str | None, keep: bool, redo: bool, **settings: Any
) -> dict[str, Any]:
    """What `run` would find and how it would treat errors. Nothing is called or stored."""
    plan, rows, folder = _prepare(job, data, state, settings)
    with open_checkpoint(folder.checkpoint) as db:
        candidate = admission.from_input(db, plan, rows, Choices(batch, keep, redo), always_stage=True)
        counts = staging.forecast(db, candidate.lineage, candidate.stored)
    calls, seconds = policy.worst_item(plan.job)
    return {
        "job": plan.job.name,
        "batch": candidate.stored and candidate.stored.name,
        "rows": {"total": sum(counts), **counts._asdict()},
        "policy": policy.policy_table(plan.job),
        "fallbacks": [fallback.name for fallback in plan.job.fallbacks],
        "timeout": plan.job.settings.task.timeout,
        "idempotent": plan.job.settings.task.idempotent,
        **{section: vars(getattr(plan.job.settings, section)) for section in ("stop", "breaker", "limits")},
        "worst_case": {"calls": calls, "seconds": seconds},
    }


def rehearse(
    job: JobLike, data: Input, *, state: State, limit: int, inject: Mapping[str, float], **settings: Any
) -> "Rehearsal":
    from .engine import rehearsal

    return rehearsal.rehearse(*_prepare(job, data, state, settings), limit, inject)


def _prepare(
    job: JobLike, data: Input, state: State, settings: Mapping[str, Any]
) -> tuple[Plan, Data, JobFolder]:
    path = Path(data).expanduser() if isinstance(data, str | os.PathLike) else None
    loaded = load_job(JobSource.of(job, path and named_after(path)).with_settings(settings))
    rows = _input_of(loaded) if data is None else path or data
    assert not isinstance(rows, str | os.PathLike) or isinstance(rows, Path)
    home = _home_of(rows) if isinstance(rows, Path) and rows != STDIN else None
    near = loaded.source.folder if loaded.source.file else home
    return Plan(loaded), rows, JobFolder(find_state(state, near) / loaded.name)


def _home_of(path: Path) -> Path | None:
    """The folder that an input lies in; a pipe has none."""
    if files := find_file_set(path):
        return files.root
    if not os.path.exists(path):
        raise UsageError(f"There is no input file {path}. Check the path.")
    return path.parent if path.is_file() else None


def _input_of(job: Job) -> Path:
    if not (path := job.settings.input.path):
        raise UsageError("There is no input. Name a file after the job, or set input.path.")
    return STDIN if path == "-" else job.source.folder / Path(path).expanduser()


def _selection(limit: int | None) -> Selection:
    return Selection(limit=None if limit is None else values.count(limit, "limit"))


def _with_targets(
    request: Request, output: PathLike | None, log: PathLike | None, source: PathLike | None
) -> Request:
    targets = {
        name: Path(path).expanduser().absolute() for name, path in (("output", output), ("log", log)) if path
    }
    for name, path in targets.items():
        check_target(path, f"--{name}", source)
    if output:
        output_format(targets["output"])
    return dataclasses.replace(request, output=targets.get("output"), log=targets.get("log"))


def _locate(batch: Batch | PathLike | None, state: State) -> tuple[JobFolder, StoredBatch]:
    if isinstance(batch, Batch):
        with batch._opened() as (_, stored):
            return batch._folder, stored
    return locate(None if batch is None else os.fspath(batch), state)


def _continue(
    batch: Batch | PathLike | None,
    request: Request,
    *,
    job: JobLike | None = None,
    state: State = None,
    output: PathLike | None = None,
    log: PathLike | None = None,
    progress: bool = False,
    settings: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Batch:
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
    if fixed := [name for name in settings if name.partition(".")[0] in ("input", "key", "name")]:
        raise UsageError(
            f"{fixed[0]} cannot change in a batch that has been read. Give it to `run`, "
            "which starts a new one."
        )
    plan = Plan(dataclasses.replace(load_job(source.with_settings(settings)), name=folder.name))
    request = _with_targets(dataclasses.replace(request, progress=progress), output, log, stored.input_path)
    with folder.locked(), open_checkpoint(folder.checkpoint, write=True) as db:
        _check_selection(db, stored, request.selection)
        return _work(folder, db, plan, admission.from_batch(db, plan, stored, request.choices), request)


def _check_selection(db: Checkpoint, batch: StoredBatch, selection: Selection) -> None:
    can_run = outcomes.runnable_keys(db, batch, selection.keys) if selection.keys else {}
    for key in selection.keys:
        if key not in can_run:
            raise UsageError(
                f"Key {key!r} is not in batch {batch.name}. `batchrun failures` lists the failed ones."
            )
        if not can_run[key]:
            raise UsageError(f"Key {key!r} was turned away as the input was read. Fix its row and use `run`.")
    present = [kind for kind, *_ in outcomes.commonest_errors(db, batch, -1)] if selection.errors else []
    for kind in selection.errors:
        if kind not in present and kind not in ERROR_TYPES and not kind.endswith(("Error", "Exception")):
            raise UsageError(
                f"--error {kind} is no error type. {nearest(kind, [*present, *sorted(ERROR_TYPES)])}"
            )


def _work(
    folder: JobFolder, db: Checkpoint, plan: Plan, candidate: admission.Candidate, request: Request
) -> Batch:
    if request.output:
        check_room(request.output, candidate.layout)
    summary, signal = run_batch(folder, db, plan, candidate, request)
    batch = Batch(folder, summary, plan.job.source)
    if signal:
        raise Interrupted(signal, batch)
    return batch
