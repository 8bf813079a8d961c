"""The copies of a remote folder's files that stored batches name: which can go, and which must come back."""

from pathlib import Path

from ..checkpoint.batches import StoredBatch, find_batches
from ..checkpoint.database import Checkpoint
from ..checkpoint.folder import DOWNLOADS, JobFolder
from ..checkpoint.input_rows import file_paths
from ..job.load import Job
from ..job.locations import Url, is_stored_url, stored_location
from ..sources.copies import RemoteInput
from ..workspaces.folders import remove


def remote_input(url: Url, job: Job, folder: JobFolder, *, progress: bool) -> RemoteInput:
    """A command runs in the job's folder, unless it has a workspace."""
    paths_from = None if job.settings.task.workspace else job.source.folder
    return RemoteInput(url, folder.make_downloads, paths_from, progress)


def restore_downloads(
    db: Checkpoint, batch: StoredBatch, job: Job, folder: JobFolder, *, every_row: bool, progress: bool
) -> None:
    """Download again what has been pruned or deleted. A file that has changed since then stays missing."""
    if all((job.source.folder / path).exists() for path in _copies(db, batch, every_row)):
        return
    from ..sources.remote import Remote

    url = stored_location(batch.input_path or "", "The input")
    if isinstance(url, Url) and not (remote := Remote(url)).is_one_file:
        list(remote.cached(folder.make_downloads(), progress=progress))


def free_downloads(db: Checkpoint, folder: JobFolder) -> None:
    """The files of rows that are still to be done stay, since the remote ones may be gone by then."""
    if (cache := folder.path / DOWNLOADS).is_dir():
        needed = {path.parent.name for batch in find_batches(db) for path in _copies(db, batch, False)}
        remove(*(version for version in cache.iterdir() if version.name not in needed))


def _copies(db: Checkpoint, batch: StoredBatch, every_row: bool) -> list[Path]:
    if not (is_stored_url(batch.input_path) and "sha256" in batch.layout.columns):
        return []
    paths = map(Path, file_paths(db, batch, every_row=every_row))
    return [path for path in paths if path.parent.parent.name == DOWNLOADS]
