"""What stops a run before any call: a changed task, and edits that cannot be told from new rows."""

from ..checkpoint import batches, identities, staging, versions
from ..checkpoint.actions import has_acted
from ..checkpoint.batches import Lineage, StoredBatch
from ..checkpoint.database import Checkpoint
from ..errors import UsageError
from ..job.load import Job
from ..layout import UNRECORDED_KEY, Layout
from ..text import plural


def check_task(
    db: Checkpoint, job: Job, version: str, lineage: Lineage, stored: StoredBatch | None, *, is_resumed: bool
) -> None:
    """Raises UsageError if another task gave good results to these rows, or to the job's latest batch."""
    if lineage.id is None or lineage.kept_for == version or not versions.has_other_versions(db, version):
        return
    at_stake = batches.good_by_version(db, stored) if stored else staging.staged_good_by_version(db, lineage)
    at_stake.pop(version, None)
    rows = f"{sum(at_stake.values()):,} of these rows"
    if not (at_stake or is_resumed):
        # A batch with no good result says nothing about the task that is wanted.
        for batch in batches.find_batches(db, lineage_id=lineage.id):
            if at_stake := batches.good_by_version(db, batch):
                at_stake.pop(version, None)
                rows = f"{plural(sum(at_stake.values()), 'row')} of batch {batch.name}"
                break
    if not at_stake:
        return
    before = max(at_stake, key=at_stake.__getitem__)
    parts = ", ".join(versions.changed_parts(db, before, job))
    lines = [f"The task has changed ({parts}) since {rows} got a good result."]
    model = versions.task_facts(db)[before].model
    if model and job.model and model != job.model:
        lines.append(f"The model was {model}, and is now {job.model}.")
    lines += [
        "If that is meant, add one of:",
        "  --keep     those results stand, and only other rows run the new task",
        "  --redo     every row runs again, in a new batch; a model call that is the same costs nothing",
    ]
    if not is_resumed and batches.lineage_for_task(db, lineage.name, version) not in (None, lineage):
        lines.append("  --go-back  this task has run before: its own results stand, and only other rows run")
    if has_acted(db, lineage.name):
        lines.append("No finished action is repeated. If this is another job, give it its own `name`.")
    raise UsageError("\n".join(lines))


def check_edits(db: Checkpoint, job: Job, latest: StoredBatch | None, layout: Layout) -> None:
    """Raises UsageError if a new row may be an edit of one that has acted. The rows must be linked."""
    if not latest or job.settings.task.on_change == "act":
        return
    has_key = layout.key_column is not None
    # A key follows every edit, except in the first input that has it.
    if has_key and latest.layout.key_column in (layout.key_column, UNRECORDED_KEY):
        return
    if not (lost := identities.count_lost(db)) or not (gained := identities.gained_rows(db, latest, layout)):
        return
    if has_key:
        cause = f"The key {layout.key_column!r} is new, so"
        remedy = "first run the rows of the last batch, unedited, with the new key"
    else:
        cause, remedy = "With no key,", "set input.key to the column that names each row"
    raise UsageError(
        f"This input lacks {plural(lost, 'row')} that the job has acted on, and has "
        f"{plural(len(gained), 'new row')} (the first is row {gained[0]:,}). {cause} an edit cannot be told "
        "from a new row, and would act twice. Nothing was run.\n"
        f"  To follow rows through edits, {remedy}.\n"
        "  To act on every new or changed row, set `task.on_change: act`."
    )
