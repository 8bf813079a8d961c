"""Which batches are old enough to go."""

import contextlib
import time
from typing import NamedTuple

from ..checkpoint import batches, pruning
from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint, open_checkpoint
from ..checkpoint.folder import BATCH_FILES, SCRATCH, JobFolder
from ..errors import WriteError
from ..workspaces.folders import ROOT, remove
from ..workspaces.kept import remove_kept
from .downloads import free_downloads

_OWN_FILES = (*BATCH_FILES, "report.html")


class Pruned(NamedTuple):
    job: str
    removed: list[str]
    # Old, but the only place to resolve a row that is in doubt.
    in_doubt: list[str]
    freed_bytes: int


def prune_job(folder: JobFolder, *, keep: int, older_than: float, dry_run: bool) -> Pruned:
    with folder.locked(is_brief=True):
        before, cutoff = _size(folder), time.time() - older_than
        if not dry_run:
            remove(folder.path / ROOT, folder.path / SCRATCH)
        with open_checkpoint(folder.checkpoint, write=True) as db:
            old, in_doubt = _choose(db, keep, cutoff)
            if not dry_run and (old or pruning.has_useless_calls(db, cutoff)):
                # Files first: a batch can write them again, but files without a batch would stay for good.
                for batch in old:
                    _remove_files(folder, db, batch)
                pruning.delete_batches(db, old, cutoff)
            if not dry_run:
                free_downloads(db, folder)
        return Pruned(folder.name, [batch.name for batch in old], in_doubt, max(before - _size(folder), 0))


def _choose(db: Checkpoint, keep: int, cutoff: float) -> tuple[list[StoredBatch], list[str]]:
    found = batches.find_batches(db)
    # A plain `run` goes on from this one, however many named batches have come since.
    current = batches.latest_batch(db, "")
    candidates = [batch for batch in found[keep:] if batch.used_at < cutoff and batch != current]
    reachable = {
        work
        for batch in found
        if candidates and batch not in candidates
        for work in pruning.doubts_in(db, batch)
    }
    old, in_doubt = [], []
    for batch in candidates:
        if doubts := pruning.doubts_in(db, batch) - reachable:
            reachable |= doubts
            in_doubt.append(batch.name)
        else:
            old.append(batch)
    return old, in_doubt


def _remove_files(folder: JobFolder, db: Checkpoint, batch: StoredBatch) -> None:
    home = folder.path / batch.name
    remove_kept(db, batch)
    try:
        for name in _OWN_FILES:
            # A run that was killed while writing it has left a temporary file too.
            for path in (home / name, *home.glob(f".{name}.*.tmp")):
                path.unlink(missing_ok=True)
    except OSError as error:
        raise WriteError(f"{home} cannot be removed: {error.strerror}.") from None
    with contextlib.suppress(OSError):  # a person's own files stay
        home.rmdir()


def _size(folder: JobFolder) -> int:
    return sum(path.lstat().st_size for path in folder.path.rglob("*"))
