"""Which results still hold after patches were applied, or the repository has moved to another commit."""

import functools
import os
from pathlib import Path
from typing import Any

from .. import jsontext
from ..checkpoint import batches, snapshots
from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint
from ..sources.folder import EarlierRows
from ..text import plural
from ..workspaces.git import Applied, GitWorkspaces
from .plan import Plan


def rows_before_patches(db: Checkpoint, latest: StoredBatch, plan: Plan, *, is_redo: bool) -> EarlierRows:
    """In a folder input, applying the job's patches changes the rows. That must not run them again."""
    repository = plan.workspaces
    assert isinstance(repository, GitWorkspaces)
    rows, earlier = dict[Path, dict[str, Any]](), dict[Path, dict[str, Any] | None]()
    uncommitted = set[Path]()
    for text, patch in snapshots.of_lineage(db, latest.lineage_id):
        row = jsontext.loads(text)
        if "sha256" not in row or not isinstance(row.get("path"), str):
            continue  # It is from another kind of input.
        rows[own_file := (plan.job.source.folder / row["path"]).resolve()] = row
        for file, applied in repository.applied_files(patch):
            if applied is Applied.UNTRACKED:
                earlier[file] = None
            elif applied is Applied.UNCOMMITTED:
                uncommitted.add(file)
            # A row that is to run again starts from the commit, and so has to be what that has.
            elif file == own_file and not is_redo:
                earlier[file] = row
    return earlier | {file: rows[file] for file in uncommitted if file in rows}


def reopen_stale(
    db: Checkpoint, batch: StoredBatch, plan: Plan, *, is_new: bool, keeps: bool
) -> tuple[StoredBatch, list[str]]:
    """A result is stale if its row names a file that has changed, or its patch no longer applies.

    A patch that the repository has taken in is done with for good. Also returns what to tell the user.
    """
    repository = plan.workspaces
    assert isinstance(repository, GitWorkspaces)
    changed_since = functools.cache(repository.changed_since)
    stale, bases = [], dict[int, str | None]()
    for work_id, row, base, patch in snapshots.from_other_commits(db, batch, repository.commit):
        names = (os.path.normpath(cell) for cell in jsontext.loads(row).values() if isinstance(cell, str))
        if patch and repository.applies(patch, "--reverse"):
            bases[work_id] = None
        elif changed_since(base).isdisjoint(names) and (not patch or repository.applies(patch)):
            bases[work_id] = repository.commit
        else:
            stale.append(work_id)
    with db.transaction():
        for work_id, commit in bases.items():
            snapshots.set_base(db, work_id, commit)
        for work_id in () if keeps else stale:
            snapshots.reopen(db, batch, work_id)
        if stale and is_new and not keeps:
            batch = batches.update_batch(db, batch, reused=max(batch.reused - len(stale), 0))
    if not stale:
        return batch, []
    then = "A plain `batchrun run` does those again" if keeps else "Their earlier results were set aside"
    return batch, [
        f"The repository is at commit {repository.commit[:7]} now, which has changed the files of "
        f"{plural(len(stale), 'finished row')}. {then}."
    ]
