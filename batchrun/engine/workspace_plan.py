"""A job's workspaces over one run. Git and tar are imported only for a job that needs them."""

import contextlib
from pathlib import Path

from ..checkpoint.folder import JobFolder
from ..job.load import Job
from ..job.task_parts import every_task
from ..workspaces.folders import ROOT, Workspaces, remove


def workspaces_for(job: Job) -> Workspaces | None:
    """Raises UsageError."""
    source, settings = job.source, job.settings
    if settings.task.workspace == "git":
        from ..workspaces.git import GitWorkspaces

        codes = (
            code for task in every_task(settings.task, job.fallbacks) for code in task.functions.values()
        )
        names = [
            source.file,
            settings.input.path,
            *(c.rpartition(":")[0] for c in codes if isinstance(c, str)),
        ]
        return GitWorkspaces(source.folder, (source.folder / Path(name) for name in names if name))
    if settings.task.workspace == "empty":
        from ..workspaces.empty import EmptyWorkspaces

        return EmptyWorkspaces()
    return None


def opened(workspaces: Workspaces | None, folder: JobFolder) -> contextlib.AbstractContextManager[None]:
    """What a killed run has left goes first, even if the job has no workspace any more."""
    remove(folder.path / ROOT)
    return workspaces.opened(folder.path / ROOT) if workspaces else contextlib.nullcontext()
