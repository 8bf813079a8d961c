"""From what a person typed for BATCH to a batch."""

import os
from pathlib import Path

from ..checkpoint.batches import StoredBatch, find_batches
from ..checkpoint.database import open_checkpoint
from ..checkpoint.folder import JobFolder, find_state, jobs_in
from ..checkpoint.owner import is_same_file, read_owner
from ..errors import UsageError, nearest
from ..job.load import JobSource, is_job_file, load_job

State = str | os.PathLike[str] | None


def find_jobs(reference: str | None, state: State) -> list[JobFolder]:
    """The job that a file or a name stands for; for anything else, every job."""
    if reference and is_job_file(reference):
        job = load_job(JobSource.from_file(Path(reference)))
        folder = JobFolder(find_state(state, job.source.folder) / job.name)
        if not folder.checkpoint.exists():
            raise UsageError(f"Job {job.name!r} has not run yet. Start it with `batchrun run {reference}`.")
        with open_checkpoint(folder.checkpoint) as db:
            owner = read_owner(db)
        # Where the job's own file is gone, this one is most likely the same, moved.
        is_another = owner.relative_file and not is_same_file(owner, Path(reference), folder.path.parent)
        if is_another and os.path.exists(owner.file or ""):
            raise UsageError(
                f"{reference} has not run yet: the name {job.name!r} belongs to the job in {owner.file}. "
                "Give it a `name` of its own, and run it."
            )
        return [folder]
    jobs = jobs_in(find_state(state))
    return [job for job in jobs if job.name == reference] or jobs


def batches_of(folder: JobFolder) -> list[StoredBatch]:
    with open_checkpoint(folder.checkpoint) as db:
        return find_batches(db)


def is_reference(word: str, state: State) -> bool:
    """Whether it names a job file, a job or a batch."""
    if is_job_file(word) and os.path.isfile(word):
        return True
    for folder in jobs_in(find_state(state)):
        names = [batch.name for batch in batches_of(folder)]
        if word in (folder.name, *names, *(f"{folder.name}/{name}" for name in names)):
            return True
    return False


def locate(reference: str | None, state: State) -> tuple[JobFolder, StoredBatch]:
    jobs = {folder: batches for folder in find_jobs(reference, state) if (batches := batches_of(folder))}
    if not jobs:
        raise UsageError(
            f"There is no batch in {find_state(state)}. Start one with `batchrun run`, "
            "or name a job file or --state."
        )
    if not reference or is_job_file(reference) or [folder.name for folder in jobs] == [reference]:
        if len(jobs) > 1:
            raise UsageError(
                f"There are several jobs here. Name one: {', '.join(folder.name for folder in jobs)}."
            )
        return next((folder, batches[0]) for folder, batches in jobs.items())
    named = {f"{folder.name}/{batch.name}": (folder, batch) for folder in jobs for batch in jobs[folder]}
    found = [name for name, (_, batch) in named.items() if reference in (name, batch.name)]
    if len(found) > 1:
        raise UsageError(f"Several jobs have a batch {reference!r}. Name one: {', '.join(found)}.")
    if not found:
        known = [*(folder.name for folder in jobs), *(batch.name for _, batch in named.values())]
        raise UsageError(f"There is no batch or job {reference!r}. {nearest(reference, known)}")
    return named[found[0]]
