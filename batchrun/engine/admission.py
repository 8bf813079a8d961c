"""Which batch an input is, and which earlier work it builds on."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .. import jsontext
from ..checkpoint import batches, calls, identities, input_rows, staging, stale, versions
from ..checkpoint.actions import has_acted
from ..checkpoint.batches import Lineage, StoredBatch
from ..checkpoint.database import Checkpoint
from ..checkpoint.owner import put_owner
from ..checkpoint.stale import Today
from ..errors import UsageError
from ..job.load import Job
from ..job.row import Row, find_column
from ..layout import Layout
from ..sources.attached import attachments_of
from ..sources.copies import Data, storable_input
from ..sources.folder import find_file_set
from ..sources.registry import copy_input, refuse_lost_plugin
from ..sources.rows import check_no_rows, input_digest, read_rows, with_keys_in_digests
from . import earlier_work, guards, naming
from .choices import Choices
from .plan import Plan

DRIFT_SAMPLE = 500


@dataclass(frozen=True)
class Candidate:
    """A batch that is stored already, or whose rows are staged. Finding one writes nothing."""

    lineage: Lineage
    stored: StoredBatch | None
    digest: str
    path: str | None
    layout: Layout
    today: Today
    notes: Sequence[str] = ()


def from_input(
    db: Checkpoint, plan: Plan, data: Data, choices: Choices, *, always_stage: bool = False
) -> Candidate:
    job, settings, name = plan.job, plan.job.settings.input, choices.lineage_name()
    refuse_lost_plugin(data, settings, batches.source_plugins(db))
    if not choices.take_over:
        naming.check_owner(db, job)
    today = _today(db, job)
    lineage = _current_lineage(db, name, today.version)
    notes = plan.notes()
    if choices.go_back:
        if not (earlier := batches.lineage_for_task(db, name, today.version)):
            raise UsageError(
                "--go-back: no batch of this job has had this task, or it was pruned. Use --keep or --redo."
            )
        lineage = earlier
    latest = batches.latest_batch(db, name)
    unpatched = None
    if latest and job.settings.task.workspace == "git" and isinstance(data, Path) and find_file_set(data):
        from .stale_patches import rows_before_patches

        unpatched = rows_before_patches(db, latest, plan, is_redo=choices.redo)
    with copy_input(data, settings, job.source.folder, unpatched) as source:
        digest, attached = input_digest(source, settings), attachments_of(job)
        if choices.redo:
            of_this_input = batches.latest_batch(db, name, input_digest=digest)
            lineage, note = _redo(db, lineage, [latest, of_this_input], job, today.version)
            notes.append(note)
        # The same rows may name files that have changed, so only reading them tells which batch this is.
        stored = None if attached else _find(db, lineage, digest)
        if stored and stored.layout.is_checked and not always_stage:
            layout = stored.layout
            input_rows.use_batch(db, stored)
        else:
            layout, rows = read_rows(source, settings)
            # An action follows the key, so rows that differ only in an ignored key each need their own.
            if find_column(settings.key, settings.ignore) and (plan.declares_actions or has_acted(db, name)):
                rows = with_keys_in_digests(rows)
            staging.stage_rows(db, attached.identify(rows) if attached else rows, layout, latest)
        check_no_rows(source, layout, latest.layout.columns if latest else [])
        if attached:
            digest = jsontext.digest([digest, attached.digest])
            stored = _find(db, lineage, digest)
        # An earlier release may have misread this same file, and then its batch is not the one to go on with.
        if stored and not stored.layout.is_checked and not staging.is_staged(db, stored):
            digest = jsontext.digest([digest, "read again"])
            stored = _find(db, lineage, digest)
    path = storable_input(data)
    notes += layout.notes
    if settings.key and not stored:
        notes += _drift(db, lineage)
    return _checked(db, plan, Candidate(lineage, stored, digest, path, layout, today, notes), choices)


def _drift(db: Checkpoint, lineage: Lineage) -> Iterator[str]:
    """A column such as an export's date changes every row, and so every row is paid for again."""
    earlier = [batch for batch in batches.find_batches(db, lineage_id=lineage.id) if batch.layout.rows]
    pairs = staging.sample_known_keys(db, earlier[0], DRIFT_SAMPLE) if earlier else []
    changed = Counter[str]()
    for before, after in pairs:
        was, now = Row(jsontext.loads(before)), Row(jsontext.loads(after))
        changed.update(name for name in now if name in was and was[name] != now[name])
    if len(pairs) > 2 and (
        columns := sorted(name for name, count in changed.items() if count > len(pairs) / 2)
    ):
        names = ", ".join(columns[:5])
        yield (
            f"Most known keys have changed in {names}, so they run again. If the task does not need "
            f"that, set `input.ignore: [{names}]`. Rows then run once more, which repeats no action "
            "and no model call, and after that such changes cost nothing."
        )


def from_batch(db: Checkpoint, plan: Plan, batch: StoredBatch, choices: Choices) -> Candidate:
    lineage, today, notes = batches.lineage_of(db, batch), _today(db, plan.job), []
    if choices.redo:
        current = _current_lineage(db, lineage.name, today.version)
        lineage, note = _redo(db, current, [batch], plan.job, today.version)
        notes.append(note)
    if stored := _find(db, lineage, batch.input_digest):
        input_rows.use_batch(db, stored)
    else:
        staging.stage_batch(db, batch)
    candidate = Candidate(lineage, stored, batch.input_digest, batch.input_path, batch.layout, today, notes)
    return _checked(db, plan, candidate, choices, is_resumed=True)


def admit(
    db: Checkpoint, plan: Plan, candidate: Candidate, choices: Choices, command: str
) -> tuple[StoredBatch, int]:
    """Store the batch if it is new, and begin a run on it."""
    job, lineage, version = plan.job, candidate.lineage, candidate.today.version
    with db.transaction():
        earlier_work.store_replies(db, plan, version)
        if earlier_work.record_actions(db, plan, version):
            identities.link_rows(db, lineage.name, candidate.layout)
        earlier_work.note_code(db, plan)
        versions.put_task(db, version, job)
        latest = batches.latest_batch(db, lineage.name)
        batch = candidate.stored or batches.add_batch(
            db, lineage, candidate.digest, candidate.path, candidate.layout
        )
        run_id = batches.begin_run(db, batch, command)
        if not candidate.stored:
            batch = staging.store_staged(db, batch, run_id)
        input_rows.use_batch(db, batch)
        if latest and not candidate.stored:
            identities.note_last_seen(db, batch)
            calls.follow_renamed_rows(db, lineage.name, latest, batch)
        # What --keep allowed holds only for as long as that task is the one in use.
        if choices.keep or lineage.kept_for != version:
            batches.keep_results(db, batch.lineage_id, version if choices.keep else None)
        # `retry` runs the rows that it is told to, so a changed task alone reopens none for it.
        stale.reopen_stale(db, batch, candidate.today, only_questions=command == "retry")
        batch = batches.update_batch(db, batch, version=version)
        if command == "run":
            put_owner(db, naming.owner_for(job, db.state_folder))
            batch = batches.update_batch(db, batch, used_at=batches.next_use(db), input_path=candidate.path)
    return batch, run_id


def _today(db: Checkpoint, job: Job) -> Today:
    return Today(
        versions.known_version(db, job) or job.fingerprint, job.settings.task.on_change, job.approval_rules
    )


def _find(db: Checkpoint, lineage: Lineage, digest: str) -> StoredBatch | None:
    return next(iter(batches.find_batches(db, lineage_id=lineage.id, input_digest=digest)), None)


def _current_lineage(db: Checkpoint, name: str, version: str) -> Lineage:
    """That of the latest batch. A redo that came to nothing under another task is passed over."""
    known = [lineage for lineage in batches.lineages(db) if lineage.name == name]
    for lineage in known:
        if lineage.version == version or batches.has_paid(db, lineage):
            return lineage
    return known[0] if known else Lineage(None, name, version)


def _redo(
    db: Checkpoint, current: Lineage, before: list[StoredBatch | None], job: Job, version: str
) -> tuple[Lineage, str]:
    """The lineage for --redo after those batches, and what to say of it."""
    if current.is_open_redo and current.version == version:
        return current, "--redo goes on with the redo that is not complete yet."
    earlier = list(filter(None, before))
    has_changed = any({batch.version, *batches.good_by_version(db, batch)} != {version} for batch in earlier)
    note = "--redo starts a new redo: every row runs again."
    if job.model and has_changed:
        note += " A model call that is the same as before is replayed, at no cost."
    elif job.model and earlier:
        note += " The task has not changed, so every model call is made and paid for afresh."
    if has_acted(db, current.name):
        note += " Finished actions are not repeated: their recorded results are used."
    replays_from = 0 if has_changed else batches.next_run_id(db)
    return Lineage(None, current.name, version, is_open_redo=True, replays_from=replays_from), note


def _checked(
    db: Checkpoint, plan: Plan, candidate: Candidate, choices: Choices, *, is_resumed: bool = False
) -> Candidate:
    job, lineage, layout = plan.job, candidate.lineage, candidate.layout
    if layout.rows or layout.columns:  # JSON with no rows names no columns either.
        plan.check_columns(layout.columns, layout.hidden)
    if not (choices.keep or choices.go_back):
        guards.check_task(db, job, candidate.today.version, lineage, candidate.stored, is_resumed=is_resumed)
    identities.link_rows(db, lineage.name, layout)
    guards.check_edits(db, job, batches.latest_batch(db, lineage.name), layout)
    return candidate
