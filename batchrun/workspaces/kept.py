"""Each row's patch or folder among its batch's files. They are written from the checkpoint."""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ..checkpoint import snapshots
from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint
from ..errors import WriteError
from .folders import name_for, remove


class _Form(NamedTuple):
    # In results and stories.
    field: str
    folder: str
    suffix: str


FORMS = {"git": _Form("patch", "patches", ".patch"), "empty": _Form("files", "files", "")}
# Apart from the others, so that `git apply patches/*.patch` does not meet them again.
_COMMITTED = _Form("patch", "patches/committed", ".patch")
_TEMPORARY = ".writing"


def kept_path(db: Checkpoint, batch: StoredBatch, kept: snapshots.Kept) -> Path:
    return _path(db, batch, kept.key, _COMMITTED if kept.is_committed else FORMS[batch.workspace or ""])


def _path(db: Checkpoint, batch: StoredBatch, key: str, form: _Form) -> Path:
    return db.path.parent / batch.name / form.folder / (name_for(key) + form.suffix)


def write_kept(db: Checkpoint, batch: StoredBatch) -> bool:
    """Returns whether any was written.

    Each gets its outcome's date. So a person's changes to one stay until the row has a newer outcome.
    """
    current, has_written = set(), False
    for kept in snapshots.kept(db, batch):
        current.add(path := kept_path(db, batch, kept))
        if not path.exists() or path.stat().st_mtime < kept.finished_at - 0.001:
            snapshot = snapshots.of_outcome(db, batch, kept.row)
            assert snapshot
            _write(path, snapshot, kept.finished_at)
            has_written = True
    remove_kept(db, batch, but=current)
    return has_written


def _write(path: Path, snapshot: snapshots.Snapshot, date: float) -> None:
    from .empty import unpack

    temporary = path.with_name(_TEMPORARY)
    try:
        remove(temporary)
        path.parent.mkdir(parents=True, exist_ok=True)
        if snapshot.kind == "git":
            with temporary.open("wb") as file:
                file.write(snapshot.content)
                file.flush()
                os.fsync(file.fileno())
        else:
            unpack(snapshot.content, temporary)
        os.utime(temporary, (date, date))
        remove(path)
        temporary.rename(path)
    except OSError as error:
        raise WriteError(f"{path} cannot be written: {error.strerror}.") from None


def remove_kept(db: Checkpoint, batch: StoredBatch, but: Collection[Path] = ()) -> None:
    """A person's own files stay."""
    for form in (_COMMITTED, *FORMS.values()):
        if (folder := db.path.parent / batch.name / form.folder).is_dir():
            paths = (_path(db, batch, key, form) for key in snapshots.keys_with_snapshots(db, batch))
            remove(folder / _TEMPORARY, *(path for path in paths if path not in but))
            with contextlib.suppress(OSError):
                folder.rmdir()
