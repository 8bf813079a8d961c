"""A job that fails before it has a plan: find its folder and whom to tell, from what can still be read."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..checkpoint.batches import find_batches
from ..checkpoint.database import open_checkpoint
from ..checkpoint.folder import JobFolder, find_state, jobs_in
from ..checkpoint.owner import is_same_file, read_owner
from ..errors import UsageError, WriteError
from ..job import values
from ..job.load import JobSource, is_job_file, load_job, salvage
from ..job.notify_settings import NotifySettings, notify_settings
from ..job.settings import FolderName
from ..review.locate import State
from ..sources.registry import named_after
from ..text import timestamp
from .ledger import FOLDER, Ledger
from .watch import Watch

_UNREADABLE = (UsageError, WriteError, OSError)


@contextlib.contextmanager
def telling_of_failure(
    find_source: Callable[[], JobSource | None],
    state: State,
    command: str,
    *,
    input: Path | None = None,
    folder: JobFolder | None = None,
) -> Iterator[None]:
    """`folder` is the job's, where that is known."""
    try:
        yield
    except BaseException as error:
        # Whatever goes wrong here must not hide the error itself.
        with contextlib.suppress(*_UNREADABLE):
            if source := find_source():
                folder = folder or _folder_of(source, state, input.parent if input else None)
                if watch := _watch_for(source, folder, command):
                    watch.failed(error)
        raise


def source_of(job: Any, input: Path | None) -> JobSource:
    """As `JobSource.of`, but a file may be missing."""
    if isinstance(job, str | os.PathLike):
        return JobSource.at(Path(job).expanduser())
    return JobSource.of(job, input and named_after(input))


def source_named(batch: object) -> JobSource | None:
    """Where BATCH is a job's file."""
    return source_of(batch, None) if isinstance(batch, str | os.PathLike) and is_job_file(batch) else None


def _watch_for(source: JobSource, folder: JobFolder | None, command: str) -> Watch | None:
    is_sound = _loads(source)
    if not is_sound and source.overrides and _loads(dataclasses.replace(source, overrides={})):
        return None  # The job is in order, and an option was mistyped.
    notify = _notify_of(source)
    if not notify and not is_sound and folder and (last_good := _last_good_source(folder)):
        notify = _notify_of(dataclasses.replace(last_good, file=None))
    # A name that was mistyped, or a trial with options alone, leaves no folder behind.
    is_known = (folder and folder.path.exists()) or (source.file and source.file.exists())
    if not (notify or is_known):
        return None
    return Watch(folder.name if folder else source.name, folder, notify, source.folder, command)


def _loads(source: JobSource) -> bool:
    try:
        load_job(source)
    except UsageError:
        return False
    return not source.file or source.file.is_file()


def _notify_of(source: JobSource) -> tuple[NotifySettings, ...]:
    with contextlib.suppress(UsageError):
        return notify_settings(salvage(source, "notify") or [], "notify")
    return ()


def _last_good_source(folder: JobFolder) -> JobSource | None:
    with contextlib.suppress(*_UNREADABLE), open_checkpoint(folder.checkpoint) as db:
        return next((JobSource.from_json(batch.job) for batch in find_batches(db) if batch.job), None)
    return None


def _folder_of(source: JobSource, state: State, near: Path | None) -> JobFolder | None:
    try:
        state_folder = find_state(state, source.folder if source.file else near)
    except _UNREADABLE:
        return None
    with contextlib.suppress(UsageError):
        return JobFolder(state_folder / values.check(FolderName, salvage(source, "name"), "name"))
    if source.file and not _loads(source):  # Its name may be in the part that is lost.
        for folder in jobs_in(state_folder):
            with contextlib.suppress(*_UNREADABLE), open_checkpoint(folder.checkpoint) as db:
                if is_same_file(read_owner(db), source.file, state_folder):
                    return folder
    return JobFolder(state_folder / source.name)


def standing(folder: JobFolder) -> dict[str, Any]:
    """The fields that `status` has about alerts."""
    ledger = Ledger(folder)
    memory = ledger.read()
    failed = memory.failed_start
    return {
        "failed_start": failed and {"at": timestamp(failed.at), "error": failed.error},
        "undelivered": sum(len(ledger.undelivered(recipient)) for recipient in memory.recipients),
    }


def not_started(reference: str | None, state: State) -> list[JobFolder]:
    """The jobs whose last run could not start: the one that is named, or with no name, all."""
    if source := source_named(reference):
        folders = [_folder_of(source, state, None)]
    else:
        folders = [JobFolder(path.parent) for path in sorted(find_state(state).glob(f"*/{FOLDER}"))]
        folders = [folder for folder in folders if folder and reference in (None, folder.name)]
    return [folder for folder in folders if folder and Ledger(folder).read().failed_start]
