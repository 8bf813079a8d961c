"""The kinds of task. Each is a subclass of tasks.task.Task, or of tasks.steps.Workflow."""

from collections.abc import Collection, Mapping
from typing import Any

from ..errors import UsageError
from ..plugins import Registry, nearest_or_install

# A plug-in's name is also its key in the job file, and what stands under that key is its options.
TASK_KINDS = Registry(
    "batchrun.tasks",
    {
        "prompt": "batchrun.tasks.prompt.task:PromptTask",
        "embed": "batchrun.tasks.embed.task:EmbedTask",
        "messages": "batchrun.tasks.prompt.messages:MessagesTask",
        "python": "batchrun.tasks.python:PythonTask",
        "command": "batchrun.tasks.command:CommandTask",
        "steps": "batchrun.tasks.sequence:SequenceWorkflow",
        "samples": "batchrun.tasks.samples.workflow:SamplesWorkflow",
        "agent": "batchrun.tasks.agent.workflow:AgentWorkflow",
    },
    "batchrun.tasks.task:Task",
    "batchrun.tasks.steps:Workflow",
)


def plugin_keys(written: Any, known: Collection[str], where: str) -> list[str]:
    """The key of a task as written that names a plug-in, if any. Packages are asked only of unknown ones."""
    keys = [str(key) for key in written if key not in known] if isinstance(written, Mapping) else []
    if "for_each" in keys:
        raise UsageError(
            f"{where} cannot have `for_each`; only a step can. Write "
            '`steps: [{name: parts, for_each: "text|chunks(8000)", prompt: ...}]`.'
        )
    for key in (key for key in keys if key in TASK_KINDS.built_in or key not in TASK_KINDS):
        plugins = [name for name in TASK_KINDS.installed if name not in TASK_KINDS.built_in]
        raise UsageError(f"Unknown key '{where}.{key}'. {nearest_or_install(key, [*plugins, *known])}")
    if len(keys) > 1:
        raise UsageError(f"{where} has {' and '.join(keys)}, but can be only one kind of task. Use `steps`.")
    return keys


def name_clashes(taken: Collection[str]) -> str:
    """To end an error in a job with, since its cause may be a plug-in that no job can name."""
    return "".join(
        f"\nThe plug-in {name!r} cannot be used, as that key is batchrun's own. Rename its entry point."
        for name in TASK_KINDS.installed
        if name in taken or name in TASK_KINDS.built_in
    )


def load_kind(name: str) -> Any:
    return TASK_KINDS.load(name)
