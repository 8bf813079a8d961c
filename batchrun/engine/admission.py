"""Identity: which batch an input is, and whether earlier results may stand under today's task."""

import dataclasses
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .. import jsontext
from ..checkpoint import batches, staging
from ..checkpoint.batches import Lineage, StoredBatch
from ..checkpoint.database import Checkpoint
from ..errors import UsageError
from ..files.attached import attachments_of
from ..files.records import Layout
from ..files.rows import input_digest, read_rows
from ..files.source import STDIN, Data, copy_input, storable_path
from ..job.load import Job
from ..job.row import Row
from ..job.settings import folder_name
from .plan import Plan

DRIFT_SAMPLE = 500


@dataclass(frozen=True)
class Choices:
    """What the user said about earlier work."""

    name: str | None = None
    keep: bool = False
    redo: bool = False

    def __post_init__(self) -> None:
        if self.keep and self.redo:
            raise UsageError("--keep and --redo are opposites. Choose one.")

    def lineage_name(self) -> str:
        if self.name is None:
            return ""
        name = folder_name(self.name.replace("{date}", time.strftime("%Y-%m-%d")), "--batch")
        if name.casefold() in ("latest", "lock") or name.casefold().startswith("checkpoint.db"):
            raise UsageError(
                f"--batch cannot be {name!r}: batchrun keeps a file of that name. Choose another."
            )
        return name


@dataclass(frozen=True)
class Candidate:
    """A batch that is stored already, or whose rows are staged. Finding one writes nothing."""

    lineage: Lineage
    stored: StoredBatch | None
    digest: str
    path: str | None
    layout: Layout
    notes: Sequence[str] = ()


def from_input(
    db: Checkpoint, plan: Plan, data: Data, choices: Choices, *, always_stage: bool = False
) -> Candidate:
    settings = plan.job.settings.input
    lineage = _choose_lineage(db, choices.lineage_name(), plan.job.version, choices.redo)
    with copy_input(data, settings, plan.job.source.folder) as source:
        digest, attached = input_digest(source, settings), attachments_of(plan.job)
        # The same rows may name files that have changed, so only reading them tells which batch this is.
        stored = None if attached else _find(db, lineage, digest)
        if stored and not always_stage:
            layout = stored.layout
        else:
            layout, rows = read_rows(source, settings)
            staging.stage_rows(db, attached.identify(rows) if attached else rows, keyed=bool(settings.key))
        if attached:
            digest = jsontext.digest([digest, attached.digest])
            stored = _find(db, lineage, digest)
    path = storable_path(data) if isinstance(data, Path) and data != STDIN else None
    notes = list(_drift(db, lineage)) if settings.key and not stored else []
    return _checked(db, plan, Candidate(lineage, stored, digest, path, layout, notes), choices)


def _drift(db: Checkpoint, lineage: Lineage) -> Iterator[str]:
    """A column such as an export's date changes every row, and so every row is paid for again."""
    earlier = batches.find_batches(db, lineage_id=lineage.id)
    pairs = staging.sample_known_keys(db, earlier[0], DRIFT_SAMPLE) if earlier else []
    changed = Counter[str]()
    for before, after in pairs:
        was, now = Row(jsontext.loads(before)), Row(jsontext.loads(after))
        changed.update(
            name for name in {*now, *(old for old in was if old not in now)} if was.get(name) != now.get(name)
        )
    if len(pairs) > 2 and (
        columns := sorted(name for name, count in changed.items() if count > len(pairs) / 2)
    ):
        names = ", ".join(columns[:5])
        yield (
            f"Most known keys have changed in {names}, so they run again. If the task does not need "
            f"that, set `input.ignore: [{names}]`: after one more full run, such changes cost nothing."
        )


def from_batch(db: Checkpoint, plan: Plan, batch: StoredBatch, choices: Choices) -> Candidate:
    lineage = next(lineage for lineage in batches.lineages(db) if lineage.id == batch.lineage_id)
    if choices.redo:
        lineage = _choose_lineage(db, lineage.name, plan.job.version, redo=True)
    stored = _find(db, lineage, batch.input_digest)
    if not stored:
        staging.stage_batch(db, batch)
    return _checked(
        db, plan, Candidate(lineage, stored, batch.input_digest, batch.input_path, batch.layout), choices
    )


def admit(
    db: Checkpoint, job: Job, candidate: Candidate, choices: Choices, command: str
) -> tuple[StoredBatch, int]:
    """Store the batch if it is new, and begin a run on it."""
    with db.transaction():
        batches.add_task(db, job.version, job.parts)
        batch = candidate.stored or batches.add_batch(
            db, candidate.lineage, candidate.digest, candidate.path, candidate.layout
        )
        run_id = batches.begin_run(db, batch, command)
        if not candidate.stored:
            batch = staging.store_staged(db, batch, run_id)
        if choices.keep:
            batches.keep_results(db, batch.lineage_id, job.version)
        if command == "run":
            batch = batches.update_batch(db, batch, used_at=batches.next_use(db), input_path=candidate.path)
    return batch, run_id


def _find(db: Checkpoint, lineage: Lineage, digest: str) -> StoredBatch | None:
    return next(iter(batches.find_batches(db, lineage_id=lineage.id, input_digest=digest)), None)


def _choose_lineage(db: Checkpoint, name: str, version: str, redo: bool) -> Lineage:
    known = [lineage for lineage in batches.lineages(db) if lineage.name == name]
    new = Lineage(None, name, version, redo)
    if redo:  # typed again, it goes on with the same redo
        return known[0] if known and dataclasses.replace(known[0], id=None, kept_for=None) == new else new
    # Going back to an earlier task finds that task's results again.
    fitting = [lineage for lineage in known if version in (lineage.version, lineage.kept_for)]
    return [*fitting, *known, new][0]


def _checked(db: Checkpoint, plan: Plan, candidate: Candidate, choices: Choices) -> Candidate:
    plan.check_columns(candidate.layout.columns, candidate.layout.hidden)
    job, lineage = plan.job, candidate.lineage
    if choices.keep or lineage.kept_for == job.version or not batches.has_other_versions(db, job.version):
        return candidate
    if candidate.stored:
        at_stake = batches.good_by_version(db, candidate.stored)
    else:
        at_stake = staging.staged_good_by_version(db, lineage)
    at_stake.pop(job.version, None)
    if not at_stake:
        return candidate
    before = batches.task_parts(db, max(at_stake, key=at_stake.__getitem__))
    changed = sorted(part for part in before | job.parts if before.get(part) != job.parts.get(part))
    count = sum(at_stake.values())
    raise UsageError(
        f"The task has changed ({', '.join(changed)}) since {count:,} of these rows got a good "
        "result. Add one of:\n"
        "  --keep  those results stand, and only other rows run the new task\n"
        "  --redo  every row runs again, in a new batch"
    )
