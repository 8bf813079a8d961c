"""One run, from an admitted batch to its ending."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ..checkpoint import audits, batches, calls, fixes, outcomes, stale, submissions
from ..checkpoint.actions import ActionStore
from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint
from ..checkpoint.folder import JobFolder
from ..checkpoint.journal import Journal, index_keys, last_good_output
from ..checkpoint.kept_calls import KeptCalls
from ..checkpoint.live import StatusFile, StopRequest
from ..checkpoint.queue import Queue, Selection
from ..errors import WriteError
from ..events import Listener, Listeners
from ..feeds.feed import Feed
from ..feeds.provider_batches.takeover import take_over_requests
from ..feeds.run_state import RunState
from ..job.locations import Location
from ..job.table_target import TableTarget
from ..job.task_settings import FallbackSettings
from ..job.values import show_duration
from ..limits.control import Control
from ..limits.pause import JobPause
from ..policy.stop import Stop, StopReason
from ..tasks.prompt.replies import StoredReplies
from ..tasks.steps import Route
from . import driver, function_steps, workspace_plan
from .admission import Candidate, admit
from .answers import carry_answers
from .choices import Choices
from .deadlines import Deadlines
from .forecast import repeat_notes
from .guess_review import reopen_unproven_guesses
from .inbox_reader import InboxReader
from .meter import Meter
from .plan import Plan
from .processes import ending_its_processes
from .row_actions import ActionRules
from .run import Run
from .scheduler import Scheduler
from .signals import noting_signals
from .tally import Tally


@dataclass(frozen=True)
class Request:
    """What a run is asked to do, besides the job."""

    command: Literal["run", "resume", "retry", "try", "compare"]
    choices: Choices
    selection: Selection
    output: Location | None = None
    table: TableTarget | None = None
    log: Path | None = None
    progress: bool = False
    edits: fixes.Edits | None = None
    # For a provider's batch API to finish.
    waits: bool = True
    kept_calls: KeptCalls = field(default_factory=KeptCalls)

    @property
    def is_rehearsal(self) -> bool:
        return self.command in ("try", "compare")


@dataclass
class Ending:
    """How a run has ended. The checkpoint is yet to be told."""

    batch: StoredBatch
    run_id: int
    # The signals that have come, which more may join.
    signals: list[int]
    # The failure rate had stopped the batch, and nothing has changed since, so nothing was run.
    stays_stopped: bool
    stop: Stop | None = None
    # Whether rows that this run was to do are left because it was cut short.
    is_unfinished: bool = True
    notes: list[str] = field(default_factory=list)

    @property
    def state(self) -> Literal["partial", "interrupted", "stopped"]:
        """`partial` is a run that did what it was asked. The summary says if that completes the batch."""
        if not self.is_unfinished:
            return "partial"
        return "interrupted" if self.signals else "stopped"


@contextlib.contextmanager
def run_batch(
    folder: JobFolder,
    db: Checkpoint,
    plan: Plan,
    candidate: Candidate,
    request: Request,
    listener: Listener,
    history: Checkpoint | None = None,
) -> Iterator[Ending]:
    """Yields once the run has ended, while signals are still held off, so that its files can be written.

    `history` is where `cached` fallbacks look, if not in `db`.
    """
    # A finished batch needs no server and no cluster.
    may_reopen_rows = request.command == "retry" or plan.workspaces or audits.count_audits(db)
    is_idle = plan.is_slow_to_open and not may_reopen_rows and _is_finished(db, candidate)
    with (
        workspace_plan.opened(plan.workspaces, folder),
        ending_its_processes(folder, plan),
        contextlib.nullcontext() if is_idle else plan.opened(),
    ):
        batch, run_id = admit(db, plan, candidate, request.choices, request.command)
        with noting_signals() as signals:
            ending = Ending(batch, run_id, signals, _stays_stopped(batch, plan, request))
            try:
                ending.batch = _prepare(folder, db, plan, ending, request)
                ending.notes += _carry_answers(db, ending, candidate, request)
                if ending.stays_stopped:
                    ending.stop = Stop(StopReason.FAILURE_RATE, batch.stop_message or "")
                else:
                    _run(folder, db, plan, candidate, request, ending, listener, history or db)
            except WriteError as error:
                ending.stop = Stop.for_write_error(error)
            if plan.job.model and not (plan.job.settings.task.dedupe or plan.gateway):
                ending.notes += repeat_notes(*calls.count_repeats(db, run_id))
            ending.notes += [line for endpoint in plan.endpoints for line in endpoint.troubles()]
            if plan.first_model:
                ending.notes += plan.first_model.notes()
            if hint := plan.executors.blocking.hint:
                ending.notes.append(hint)
            yield ending


def _is_finished(db: Checkpoint, candidate: Candidate) -> bool:
    if not (batch := candidate.stored) or stale.has_stale(db, batch, candidate.today):
        return False
    return not (outcomes.totals(db, batch).counts["pending"] or submissions.standing(db, batch).rows)


def _stays_stopped(batch: StoredBatch, plan: Plan, request: Request) -> bool:
    """Otherwise cron would grind through a batch that is known to be failing."""
    is_failing = batch.stop_reason == StopReason.FAILURE_RATE
    return is_failing and request.command == "run" and batch.signature == plan.job.signature


def _prepare(folder: JobFolder, db: Checkpoint, plan: Plan, ending: Ending, request: Request) -> StoredBatch:
    job, batch, results = plan.job, ending.batch, plan.job.settings.results
    fallbacks = (fallback for step in plan.steps for fallback in step.fallbacks)
    if any(isinstance(fallback, FallbackSettings) and fallback.kind == "cached" for fallback in fallbacks):
        with db.transaction():
            index_keys(db)
    # `resume` and `retry` keep the file that `run` was given up to date.
    output = request.output or (batch.output_path if request.command != "run" else None)
    batch = batches.update_batch(
        db,
        batch,
        **{} if ending.stays_stopped else {"state": "running", "stop_reason": None, "stop_message": None},
        signature=job.signature,
        job=batches.storable_job(job.source),
        fields=list((job.settings.task.output or {}).get("properties", ())),
        output_path=output and str(output),
        results_table=request.table,
        table_writes=None,
        workspace=job.settings.task.workspace,
        is_exact=results.exact,
        explode=results.explode,
        cascade_target=job.settings.task.cascade and job.settings.task.cascade.agreement,
        escaped=batch.escaped
        if (batch.is_exact, batch.explode) == (results.exact, results.explode)
        else None,
    )
    if not request.is_rehearsal:
        folder.point_latest_at(batches.find_batches(db)[0].name)
    return batch


def _carry_answers(db: Checkpoint, ending: Ending, candidate: Candidate, request: Request) -> list[str]:
    keeps = request.choices.keep or candidate.lineage.kept_for == ending.batch.version
    journal = Journal(db, ending.run_id, ending.batch.version)
    with db.transaction():
        _, notes = carry_answers(db, ending.batch, keeps=keeps, journal=journal)
        journal.commit()
    return notes


def _run(
    folder: JobFolder,
    db: Checkpoint,
    plan: Plan,
    candidate: Candidate,
    request: Request,
    ending: Ending,
    listener: Listener,
    history: Checkpoint,
) -> None:
    job, scope, kept_calls = plan.job, candidate.lineage.name, request.kept_calls
    journal = kept_calls.journal(db, ending.run_id, ending.batch.version, listener)
    if request.edits:
        ending.batch = fixes.apply_edits(db, ending.batch, request.edits, journal)
    if job.settings.task.workspace == "git":
        from .stale_patches import reopen_stale

        ending.batch, notes = reopen_stale(
            db, ending.batch, plan, is_new=not candidate.stored, keeps=request.choices.keep
        )
        ending.notes += notes
    if not request.selection.is_partial:
        ending.batch, notes = reopen_unproven_guesses(db, ending.batch)
        ending.notes += notes
    batch = ending.batch
    queue = _queue(db, batch, plan, request, ending.run_id)
    replays_from = ending.run_id if request.selection.wants_fresh_answers else batch.replays_from
    replies = StoredReplies(kept_calls.store(db, replays_from), scope, dedupe=job.settings.task.dedupe)
    if plan.step.prompt and not replays_from and submissions.left_behind(db, batch.name):
        take_over_requests(db, batch, plan.step.prompt, scope, batch.version)
    main = plan.step.main
    if isinstance(main, Route) and main.packer and (output := outcomes.own_result(db, batch)):
        main.task.go_on_from(output)
    store = ActionStore(db)
    action_rules = ActionRules(
        store,
        journal,
        job.name,
        scope,
        batch.layout.key_column,
        job.settings.task.on_change,
        request.selection.overruled,
        {(step.kind, step.name): step.code_digest for step in plan.steps if step.acts},
        has_attachments=job.has_attachments,
        approval_rules=job.approval_rules,
        has_denials=store.has_denials(),
    )
    tally = Tally(job, journal, outcomes.totals(db, batch).counts)
    with driver.new_loop() as loop:
        control = Control(loop)
        meter = Meter(job.settings.limits.max_cost, kept_calls.spent_before(db, batch.id), control)
        state = RunState(db, batch, job, control, journal, meter.budget, replies, plan.redactor, tally)
        feed = _feed(queue, state, plan, request, lambda: run)
        run: Run = Run(
            plan,
            feed,
            control,
            JobPause(control, journal.event),
            Deadlines(plan.executors.blocking, control.now()),
            journal,
            meter,
            replies,
            action_rules,
            action_rules.store.rows_in_doubt(),
            functools.partial(last_good_output, history),
            function_steps.serve,
            is_rehearsal=request.is_rehearsal,
            kept_calls=kept_calls,
        )
        if not request.is_rehearsal:
            listener = Listeners([listener, StatusFile(folder)])
        listener.started(job.name, batch.name, tally.counts["total"], feed.size)
        takes_any_row = not (request.selection.is_partial or feed.holds_rows_back)
        inbox = InboxReader(db, run, queue, tally, adds_rows=takes_any_row)
        try:
            scheduler = Scheduler(run, tally, inbox)
            sync = functools.partial(kept_calls.sync, db)
            driver.drive(loop, scheduler, ending.signals, StopRequest(folder), sync, listener)
            journal.commit()
            ending.stop = tally.final(control.stop)
            ending.is_unfinished = tally.finished < feed.size and bool(control.stop or ending.signals)
            ending.notes += meter.notes(relies_on_charges=tally.finished > 0 and not plan.job.model)
            for line in feed.finish(ending.stop):
                listener.say(line)
        finally:
            listener.ended()


def _feed(queue: Queue, state: RunState, plan: Plan, request: Request, run: Callable[[], Run]) -> Feed:
    task, is_real = plan.job.settings.task, not request.is_rehearsal
    if (task.via == "batch" and is_real) or submissions.standing(state.db, state.batch).rows:
        from ..feeds.provider_batches.feed import ProviderBatchFeed

        return ProviderBatchFeed(queue, state, plan.step.prompt, waits=request.waits)
    # Rows that were picked, or drawn as a sample, are there to show what the job's own model does.
    if task.cascade and is_real and not request.selection.is_partial:
        from .cascade import cascade_feed

        return cascade_feed(queue, state, plan, run)
    return Feed(queue, state.control)


def _queue(db: Checkpoint, batch: StoredBatch, plan: Plan, request: Request, run_id: int) -> Queue:
    queue = Queue(db, batch, request.selection, plan.read_columns)
    if (age := plan.job.settings.input.max_age) and batch.created_at < time.time() - age:
        queue.skip_stale(
            time.time() - age, run_id, f"read more than {show_duration(age)} ago (input.max_age)"
        )
    return queue
