"""The tasks that `task.samples` and `task.vote_on` can go with."""

from ..errors import UsageError, nearest
from .task_settings import TaskSettings


def check_samples(task: TaskSettings, where: str) -> None:
    fields = list((task.output or {}).get("properties", ()))
    for name in (name for name in task.vote_on if name not in fields):
        hint = nearest(name, fields) if fields else "Give the output fields, or remove vote_on."
        raise UsageError(f"{where}.vote_on names {name!r}, which is no field of {where}.output. {hint}")
    if task.samples == 1:
        return
    if not task.prompt:
        kind = task.kind
        raise UsageError(
            f"{where}.samples is only for a single prompt, and this task has `{kind}`. Remove it."
        )
    clashes = {
        "tools": task.tools,
        "reflect": task.reflect,
        "via: batch": task.via == "batch",
        "cascade": task.cascade,
        "approve": task.approve,
        "idempotent: false": not task.idempotent,
        "workspace": task.workspace,
    }
    for key in (key for key, is_set in clashes.items() if is_set):
        raise UsageError(
            f"{where}.samples asks one plain prompt until most answers agree, so it cannot go with `{key}`. "
            "Remove one."
        )
