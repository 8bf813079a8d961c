"""Going through the tasks within a task."""

from collections.abc import Iterable, Iterator

from .task_settings import FallbackSettings, ModelCascadeSettings, TaskSettings


def parts_of(task: TaskSettings) -> Iterator[TaskSettings]:
    """The task and its steps."""
    yield task
    yield from (step.task for step in task.steps)


def every_task(task: TaskSettings, fallbacks: Iterable[FallbackSettings] = ()) -> Iterator[TaskSettings]:
    yield task
    for inner in filter(None, [task.reflect, *(fallback.task for fallback in fallbacks)]):
        yield from every_task(inner)
    for part in (*task.steps, *task.tools):
        yield from every_task(part.task, part.fallbacks)
    if isinstance(task.cascade, ModelCascadeSettings):
        yield task.cascade.task
