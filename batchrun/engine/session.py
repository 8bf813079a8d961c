"""One run, from an admitted batch to its files."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..checkpoint import batches, calls, fixes, journal, outcomes, stale, submissions
from ..checkpoint.actions import ActionStore
from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint
from ..checkpoint.folder import JobFolder
from ..checkpoint.queue import Queue, Selection
from ..errors import UsageError, WriteError
from ..job.resolve import parts_of
from ..job.settings import FallbackSettings
from ..job.values import show_duration
from ..publish import publish
from ..review.progress import Progress, progress_for
from ..review.story import event_line
from ..review.summary import Summary, summarize
from .admission import Candidate, admit
from .choices import Choices
from .custody import custody
from .driver import drive, noting_signals
from .floor import Stop
from .forecast import repeat_notes
from .notify import is_news
from .plan import Plan
from .replay import Replays
from .request_takeover import take_over_requests
from .row_actions import ActionRules
from .scheduler import Scheduler


@dataclass(frozen=True)
class Request:
    """What a run is asked to do, besides the job."""

    command: str
    choices: Choices
    selection: Selection
    output: Path | None = None
    log: Path | None = None
    progress: bool = False
    edits: fixes.Edits | None = None
    # For a provider's batch API to finish.
    waits: bool = True


class Ending(NamedTuple):
    summary: Summary
    # The signal that ended the run, if one did.
    signal: int | None
    # It stopped, or has failures, that nobody has been told of.
    is_news: bool
    notes: list[str]


def run_batch(
    folder: JobFolder,
    db: Checkpoint,
    plan: Plan,
    candidate: Candidate,
    request: Request,
    history: Checkpoint | None = None,
) -> Ending:
    """`history` is where `cached` fallbacks look, if not in `db`."""
    job = plan.job
    # A finished batch needs no server and no cluster.
    is_idle = plan.is_slow_to_open and request.command != "retry" and _is_finished(db, candidate)
    with (
        _event_log(request.log) as listener,
        custody(folder, plan),
        contextlib.nullcontext() if is_idle else plan.opened(),
    ):
        batch, run_id = admit(db, plan, candidate, request.choices, request.command)
        with noting_signals() as signals:
            # Otherwise cron would grind through a batch that is known to be failing.
            stays_stopped = (request.command, batch.stop_reason, batch.signature) == (
                "run",
                "failure_rate",
                job.signature,
            )
            stop, unfinished = Stop("failure_rate", batch.stop_message or "") if stays_stopped else None, True
            try:
                batch = _prepare(folder, db, plan, batch, request, stays_stopped)
                if not stays_stopped:
                    records = journal.Journal(db, run_id, batch.version, listener)
                    if request.edits:
                        batch = fixes.apply_edits(db, batch, request.edits, records)
                    scheduler = _scheduler(db, plan, batch, candidate, request, records, history or db)
                    with contextlib.closing(_progress(folder, batch, scheduler, request)) as progress:
                        drive(scheduler, signals, db.sync, progress)
                    records.commit()
                    stop, unfinished = scheduler.tally.final(scheduler.floor.stop), scheduler.left_work
                    if stop and stop.reason == "outage":
                        scheduler.queue.defer_the_rest()
            except WriteError as error:
                stop = _write_failed(error)
            state = "partial" if not unfinished else "interrupted" if signals else "stopped"
            summary = _finish(folder, db, batch, run_id, state, stop if state == "stopped" else None)
    if stays_stopped and summary["stop_reason"] == "failure_rate":
        summary["stop_message"] += "\nNothing has changed since, so nothing was run."
    signal = signals[0] if signals else None
    notes = [*_repeat_notes(db, plan, run_id), *filter(None, [plan.executors.blocking.hint])]
    return Ending(summary, signal, is_news(summary) and not stays_stopped, notes)


def _is_finished(db: Checkpoint, candidate: Candidate) -> bool:
    if not (batch := candidate.stored) or stale.has_stale(db, batch, candidate.today):
        return False
    return not (outcomes.totals(db, batch).counts["pending"] or submissions.standing(db, batch).rows)


def _repeat_notes(db: Checkpoint, plan: Plan, run_id: int) -> list[str]:
    if not plan.job.model or plan.job.settings.task.dedupe:
        return []
    return repeat_notes(*calls.count_repeats(db, run_id))


def _prepare(
    folder: JobFolder, db: Checkpoint, plan: Plan, batch: StoredBatch, request: Request, stays_stopped: bool
) -> StoredBatch:
    job = plan.job
    if any(
        fallback.kind == "cached"
        for chain in plan.chains
        for fallback in chain.fallbacks
        if isinstance(fallback, FallbackSettings)
    ):
        with db.transaction():
            journal.index_keys(db)
    # `resume` and `retry` keep the file that `run` was given up to date.
    output = request.output or (batch.output_path if request.command != "run" else None)
    batch = batches.update_batch(
        db,
        batch,
        **{} if stays_stopped else {"state": "running", "stop_reason": None, "stop_message": None},
        signature=job.signature,
        job=job.source.to_json(),
        fields=list((job.settings.task.output or {}).get("properties", ())),
        output_path=output and str(output),
        is_exact=job.settings.results.exact,
        escaped=batch.escaped if batch.is_exact == job.settings.results.exact else None,
    )
    folder.point_latest_at(batches.find_batches(db)[0].name)
    return batch


def _scheduler(
    db: Checkpoint,
    plan: Plan,
    batch: StoredBatch,
    candidate: Candidate,
    request: Request,
    records: journal.Journal,
    history: Checkpoint,
) -> Scheduler:
    settings, queue = plan.job.settings, Queue(db, batch, request.selection)
    if (age := settings.input.max_age) and batch.created_at < time.time() - age:
        queue.skip_stale(
            time.time() - age, records.run_id, f"read more than {show_duration(age)} ago (input.max_age)"
        )
    scope = candidate.lineage.name
    replays_from = records.run_id if request.selection.wants_fresh_answers else batch.replays_from
    action_rules = ActionRules(
        ActionStore(db),
        records,
        plan.job.name,
        scope,
        batch.layout.key_column,
        settings.task.on_change,
        request.selection.overruled,
        {(chain.kind, chain.name): chain.main.code_digest for chain in plan.chains if chain.acts},
        has_attachments=any(part.attachments for part in parts_of(settings.task)),
    )
    scheduler = Scheduler(
        plan,
        queue,
        records,
        functools.partial(journal.last_good_output, history),
        outcomes.totals(db, batch).counts,
        journal.ledger_of(db, batch.id),
        action_rules,
        Replays(calls.CallStore(db, replays_from), scope, dedupe=settings.task.dedupe),
    )
    if plan.main.prompt and not replays_from and submissions.left_behind(db, batch.name):
        take_over_requests(db, batch, plan.main.prompt, scope, batch.version)
    if (settings.task.via == "batch" and not plan.stage) or submissions.standing(db, batch).rows:
        from .courier import Courier

        scheduler.courier = Courier(db, batch, queue, scheduler.floor, scheduler.tally, waits=request.waits)
    return scheduler


def _progress(folder: JobFolder, batch: StoredBatch, scheduler: Scheduler, request: Request) -> Progress:
    if not (request.progress and scheduler.queue.size):
        return Progress()
    return progress_for(
        sys.stderr, folder.name, batch.name, scheduler.tally.counts["total"], scheduler.queue.size
    )


def _write_failed(error: WriteError) -> Stop:
    return Stop("write_failed", f"{error}\nWhat was recorded is safe. Make room or fix the permissions.")


def _finish(
    folder: JobFolder, db: Checkpoint, batch: StoredBatch, run_id: int, state: str, stop: Stop | None
) -> Summary:
    def ended(state: str, stop: Stop | None) -> dict[str, str | None]:
        return {"state": state, "stop_reason": stop and stop.reason, "stop_message": stop and stop.message}

    totals = outcomes.totals(db, batch)
    if db.is_gone:
        values = ended("stopped", Stop("write_failed", f"{db.path} was deleted or replaced during the run."))
        summary = summarize(folder, db, batches.update_batch(db, batch, **values), totals)
        return summary | {"stop_message": f"{values['stop_message']}\n{_put_back(folder, db, run_id)}"}
    if state == "partial" and not totals.counts["pending"]:
        state = "complete"
    try:
        with db.transaction():
            batch = batches.update_batch(db, batch, **ended(state, stop))
            batches.end_run(db, run_id)
        db.sync()
        summary = publish(folder, db, batch, totals)
        if state == "complete" and batch.layout.rows:
            batches.close_redo(db, batch.lineage_id)
        return summary
    except WriteError as error:
        failed = ended("stopped", _write_failed(error))
        if batch.stop_reason != "failure_rate":
            with contextlib.suppress(WriteError):
                batches.update_batch(db, batch, **failed)
        return summarize(folder, db, batch, totals) | failed


def _put_back(folder: JobFolder, db: Checkpoint, run_id: int) -> str:
    """This process has the only copy of results that were paid for. Returns what became of it."""
    is_replaced = db.path.exists()
    path = db.path.with_name(f"rescued-{os.getpid()}.db") if is_replaced else db.path
    try:
        folder.create()
        batches.end_run(db, run_id)
        # A log that is left of the old file would be taken for the new one's.
        for suffix in ("-wal", "-shm"):
            Path(f"{path}{suffix}").unlink(missing_ok=True)
        db.save_as(path)
    except (OSError, WriteError) as error:
        return f"What it held could not be saved: {error}"
    if is_replaced:
        return f"What it held is saved as {path}."
    return "It has been put back, with every result. Run again to go on, or delete it again to start afresh."


@contextlib.contextmanager
def _event_log(path: Path | None) -> Iterator[Callable[[journal.Event], None] | None]:
    if path is None:
        yield None
        return
    try:
        file = path.open("ab", buffering=0)
    except OSError as error:
        raise UsageError(f"--log {path} cannot be written: {error.strerror}. Choose another path.") from None

    def write(event: journal.Event) -> None:
        try:
            file.write(event_line(event._asdict()))
        except OSError as error:
            raise WriteError(f"{path} cannot be written: {error.strerror}.") from None

    with file:
        yield write
