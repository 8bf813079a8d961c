"""Which job a name stands for, so that two jobs never take each other's results for their own."""

import functools
import inspect
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from .. import jsontext
from ..checkpoint import actions, batches, versions
from ..checkpoint.database import Checkpoint, open_checkpoint
from ..checkpoint.folder import JobFolder, jobs_in
from ..checkpoint.owner import Owner, is_same_file, read_owner
from ..errors import UsageError
from ..job.code import located
from ..job.load import Job
from ..job.setting_types import Code
from ..job.task_parts import every_task
from ..job.task_settings import PluginTaskSettings
from .choices import Choices


def owner_for(job: Job, state: Path) -> Owner:
    if job.source.file:
        return Owner.of_file(job.source.file, state)
    return Owner(traits=sorted(_traits(job, state))) if job.is_unnamed else Owner()


def check_owner(db: Checkpoint, job: Job) -> None:
    """Raises UsageError if the job's name belongs to another file."""
    owner, file = read_owner(db), job.source.file
    if not owner.file or (file and is_same_file(owner, file, db.state_folder)):
        return
    # Format 1 did not say where the file lay beside its state, so a copy of both looks like another file.
    if not owner.relative_file and (not os.path.exists(owner.file) or versions.known_version(db, job)):
        return
    naming = f"add a line such as `name: {file.resolve().parent.name}` to it" if file else "--set name=NAME"
    raise UsageError(
        f"The name {job.name!r} belongs to the job in {owner.file}, and this is "
        f"{file or 'a job with no file'}.\n"
        f"  If it is another job, give it its own name: {naming}.\n"
        "  If it is that job, moved, add --take-over once. Its results and actions carry over."
    )


def name_unnamed(job: Job, state: Path, choices: Choices, *, can_act: bool) -> str:
    """For a library job with no `name`: that of the job which it is an edit of, or else a free one.

    It is an edit if the two share a prompt, a command or a function, or if `keep` or `redo` says so.
    """
    traits, others = set(_traits(job, state)), list[tuple[float, str, bool]]()
    folders = [folder for folder in jobs_in(state) if _is_numbered(folder.name, job.name)]
    unclaimed = None
    for folder in folders:
        with open_checkpoint(folder.checkpoint) as db:
            owner = read_owner(db)
            if owner.file:
                continue
            if traits.intersection(owner.traits or ()) or versions.known_version(db, job):
                return folder.name
            if owner.traits is not None:
                others.append((batches.last_use(db), folder.name, actions.has_acted(db, "")))
            elif folder.name == job.name:
                unclaimed = folder.name
    if unclaimed:
        return unclaimed
    if others and choices.keep:
        return max(others)[1]
    for _, name, has_acted in others:
        if has_acted and can_act:
            raise UsageError(
                f"This job has no name, and may be an edit of job {name!r}, which has acted on its rows. "
                f"If it is, pass name={name!r}, and no action is repeated. If not, pass another name."
            )
    if others and choices.redo:
        return max(others)[1]
    names = itertools.chain([job.name], (f"{job.name}-{number}" for number in itertools.count(2)))
    return next(name for name in names if JobFolder(state / name) not in folders)


def _is_numbered(name: str, stem: str) -> bool:
    return name == stem or (name.startswith(f"{stem}-") and name.removeprefix(f"{stem}-").isdecimal())


def _traits(job: Job, state: Path) -> Iterator[str]:
    for task in every_task(job.settings.task):
        if task.python:
            yield jsontext.digest(_origin(task.python, job.source.folder, state))
        elif text := task.prompt or task.embed or task.command:
            yield jsontext.digest(text)
        elif isinstance(task, PluginTaskSettings):
            yield jsontext.digest([task.plugin, task.options])


def _origin(code: Code, folder: Path, state: Path) -> list[str]:
    """Where a function is written, which stays the same when it is edited."""
    if isinstance(code, str):
        target, _, name = str(located(code, folder)).rpartition(":")
        return [os.path.relpath(target, state) if target.endswith(".py") else target, name]
    while isinstance(code, functools.partial):
        code = code.func
    function = inspect.unwrap(getattr(code, "__func__", code))
    if not inspect.isfunction(function):
        named = function if hasattr(function, "__qualname__") else type(function)
        return [str(getattr(named, "__module__", "")), named.__qualname__]
    # A notebook has no file, and its cells' names change with every edit.
    file = function.__globals__.get("__file__")
    origin = [os.path.relpath(file, state) if file else "", function.__qualname__]
    if function.__name__ == "<lambda>":  # only what it says tells it from the next one
        body = function.__code__
        constants = [constant for constant in body.co_consts if isinstance(constant, str | int | float)]
        origin += [body.co_code.hex(), ascii([body.co_names, body.co_freevars, constants])]
    return origin
