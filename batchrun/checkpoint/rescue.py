"""Saving a checkpoint that has been deleted or replaced during a run."""

import os
from pathlib import Path

from ..errors import WriteError
from . import batches
from .database import Checkpoint
from .folder import JobFolder


def put_back(folder: JobFolder, db: Checkpoint, run_id: int) -> str:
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
