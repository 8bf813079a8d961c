"""The kinds of task. Each is a subclass of tasks.task.Task, or of tasks.steps.Workflow."""

from collections.abc import Collection, Mapping
from typing import Any

from ..errors import UsageError
from ..plugins import Registry

# A plug-in's name is also its key in the job file, and what stands under that key is its options.
TASK_KINDS = Registry(
    "batchrun.tasks",
    {
        "prompt": "batchrun.tasks.prompt.task:PromptTask",
        "python": "batchrun.tasks.python:PythonTask",
        "command": "batchrun.tasks.command:CommandTask",
        "steps": "batchrun.tasks.sequence:SequenceWorkflow",
        "agent": "batchrun.tasks.agent.workflow:AgentWorkflow",
    },
)


def plugin_keys(written: Any, known: Collection[str]) -> list[str]:
    """The keys of a task as written that name a plug-in. Packages are asked only about unknown ones."""
    unknown = [key for key in written if key not in known] if isinstance(written, Mapping) else []
    return [key for key in unknown if key not in TASK_KINDS.built_in and key in TASK_KINDS]


def load_kind(name: str) -> Any:
    kind = TASK_KINDS.load(name)
    if not (isinstance(kind, type) and hasattr(kind, "fingerprint")):
        raise UsageError(
            f"The plug-in {name!r} is {kind!r}, which is no subclass of Task or Workflow. "
            "Correct its entry point."
        )
    return kind
