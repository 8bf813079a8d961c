"""Check every variant, and then run each on the sample, in a scratch checkpoint of its own."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..checkpoint import batches, versions
from ..checkpoint.batches import StoredBatch
from ..checkpoint.calls import CallStore
from ..checkpoint.database import Checkpoint, open_checkpoint
from ..checkpoint.folder import SCRATCH, JobFolder
from ..checkpoint.history import History, Record
from ..checkpoint.input_rows import runnable_rows
from ..checkpoint.journal import Spending
from ..checkpoint.owner import Owner, put_owner, read_owner
from ..checkpoint.queue import Selection
from ..checkpoint.sampling import draw_sample
from ..checkpoint.shared_calls import SharedCalls, end_comparison
from ..engine import admission, earlier_work, naming
from ..engine.choices import Choices
from ..engine.forecast import forecast_calls
from ..engine.plan import Plan
from ..engine.processes import ending_its_processes
from ..engine.session import Request, run_batch
from ..errors import Interrupted, UsageError, WriteError
from ..events import Listener
from ..job.variants import AS_WRITTEN, Variant, blaming, varied
from ..policy.stop import Stop, StopReason
from ..rehearsal import Projection, hold_back_actions, project
from ..review.progress import Progress
from ..sources.copies import Data
from ..sources.registry import refuse_lost_plugin
from ..tasks.prompt.replies import StoredReplies
from ..text import one_line, plural
from ..workspaces.folders import remove
from .judge import Judge


@dataclass(frozen=True)
class Trial:
    """One variant's run on the sample."""

    name: str
    plan: Plan
    # In its scratch checkpoint, which is gone.
    batch: StoredBatch
    items: list[Record]
    stop: Stop | None
    spent: Spending
    projected: Projection
    # Of each row whose time is known.
    latencies: list[float]


def run_trials(
    plan: Plan,
    data: Data,
    folder: JobFolder,
    variants: Sequence[Variant],
    size: int,
    judge: Judge,
    *,
    progress: bool,
) -> list[Trial]:
    """The job as written comes first."""
    plans = [(AS_WRITTEN, plan)]
    for variant in variants:
        with blaming(variant.name):
            plans.append((variant.name, Plan(varied(plan.job, variant))))
    with (
        folder.locked(),
        open_checkpoint(folder.checkpoint, write=True) as job_db,
        _scratch_folder(folder) as scratch,
        open_checkpoint(scratch / "input.db", write=True) as input_db,
    ):
        naming.check_owner(job_db, plan.job)
        refuse_lost_plugin(data, plan.job.settings.input, batches.source_plugins(job_db))
        # The input is read once, as it may be a pipe, or change meanwhile.
        candidate = admission.from_input(input_db, plan, data, Choices())
        batch, _ = admission.admit(input_db, plan, candidate, Choices(), "compare")
        sample = draw_sample(input_db, batch.layout, size, plan.read_columns)
        if not sample:
            raise UsageError("The input has no row to run, so there is nothing to compare.")
        judge.read_gold(batch.layout, History(input_db, batch).rows(sample))
        for name, each in plans:
            with blaming(name):
                each.check_columns(batch.layout.columns, batch.layout.hidden)
                judge.check(each)
                _check_servers(each, folder, batch)
        _prepare_job(job_db, [each for _, each in plans])
        runner = _Runner(folder, job_db, input_db, batch, sample, progress)
        trials = [runner.run(name, each) for name, each in plans]
        if not any(trial.stop and trial.stop.reason is StopReason.MAX_COST for trial in trials):
            end_comparison(job_db)
    return trials


@contextlib.contextmanager
def _scratch_folder(folder: JobFolder) -> Iterator[Path]:
    """It is in the job's folder, so that the next command can remove what a killed one has left."""
    path = folder.path / SCRATCH
    remove(path)
    try:
        path.mkdir()
    except OSError as error:
        raise WriteError(f"{path} cannot be written: {error.strerror}.") from None
    try:
        yield path
    finally:
        remove(path)


def _check_servers(plan: Plan, folder: JobFolder, batch: StoredBatch) -> None:
    """An MCP server or a cluster shows its faults only when it is opened, and a plan opens only once."""
    if plan.is_slow_to_open:
        spare = Plan(plan.job)
        spare.check_columns(batch.layout.columns, batch.layout.hidden)
        with ending_its_processes(folder, spare), spare.opened():
            pass


def _prepare_job(job_db: Checkpoint, plans: Sequence[Plan]) -> None:
    """So that the trials find all that the job has paid for, and a later run of any variant finds theirs."""
    with job_db.transaction():
        for plan in plans:
            if version := versions.known_version(job_db, plan.job):
                earlier_work.store_replies(job_db, plan, version)
        if read_owner(job_db) == Owner():
            owners = [naming.owner_for(plan.job, job_db.state_folder) for plan in plans]
            traits = {trait for owner in owners for trait in owner.traits or ()}
            put_owner(job_db, owners[0]._replace(traits=sorted(traits) or owners[0].traits))


@dataclass(frozen=True)
class _Runner:
    folder: JobFolder
    job_db: Checkpoint
    # It has the batch, with every row pending.
    input_db: Checkpoint
    batch: StoredBatch
    sample: list[int]
    progress: bool

    def run(self, name: str, plan: Plan) -> Trial:
        hold_back_actions(plan, {})
        shared, path = SharedCalls(self.job_db), self.input_db.path.with_name("variant.db")
        request = Request("compare", Choices(), Selection(rows=tuple(self.sample)), kept_calls=shared)
        listener = _TrialProgress(name) if self.progress else Listener()
        self.input_db.save_as(path)
        with open_checkpoint(path, write=True) as db, blaming(name):
            candidate = admission.from_batch(db, plan, self.batch, request.choices)
            with run_batch(self.folder, db, plan, candidate, request, listener, self.job_db) as ending:
                items = History(db, ending.batch).rows(self.sample)
            if ending.signals:
                raise Interrupted(ending.signals[0])
            finished = [item for item in items if item["status"] != "pending"]
            rows, share = sum(1 for _ in runnable_rows(db)), _share_paid_for(db, plan)
        remove(path)
        projected = project(plan, finished, rows, shared.without_cost, shared.without_seconds, share)
        latencies = [
            item["seconds"]
            for item in finished
            if item["seconds"] and item["status"] != "skipped"
            if item["work_id"] not in shared.without_seconds
        ]
        stop = ending.stop if ending.is_unfinished else None
        return Trial(name, plan, ending.batch, items, stop, shared.spent(), projected, latencies)


def _share_paid_for(scratch: Checkpoint, plan: Plan) -> float:
    """Of the whole input's calls. A sample has fewer repeats, so it cannot show what `dedupe` saves."""
    if not plan.job.settings.task.dedupe:
        return 1.0
    nothing_stored = StoredReplies(CallStore(scratch, 0), "", dedupe=True)
    calls = forecast_calls(plan, nothing_stored, runnable_rows(scratch))
    return calls.paid / (calls.paid + calls.replayed) if calls.paid else 1.0


class _TrialProgress(Progress):
    def __init__(self, name: str) -> None:
        super().__init__(sys.stderr)
        self._name = name

    def heading(self, job: str, batch: str, total: int, to_do: int) -> str:
        return f"{job}: trying {plural(to_do, 'row')}, {one_line(self._name, 60)}"
