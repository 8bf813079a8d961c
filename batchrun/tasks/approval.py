"""A route that waits for a person's word: when it does, and what exactly that word is asked for."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .. import jsontext
from ..job.approve import ApproveIf
from ..job.fingerprint.parts import comparable_parts
from ..job.step_outputs import element_of
from ..job.task_settings import TaskSettings
from .call import Call
from .task import Task

if TYPE_CHECKING:
    from .tools.tool import Tool


class Approval:
    def __init__(
        self,
        task: Task,
        settings: TaskSettings,
        where: str,
        tool: Tool | None,
        fallbacks: dict[str, TaskSettings],
        folder: Path,
    ) -> None:
        """`fallbacks` are those that may do the same in its place, and so share the person's word."""
        self._task, self._tool, self._fallbacks = task, tool, list(fallbacks)
        written = settings.approve
        self.condition = ApproveIf(written, f"{where}.approve") if isinstance(written, str) else None
        self._code = _code_digest([settings, *fallbacks.values()], tool, folder)

    def is_needed(self, call: Call) -> bool:
        """Raises whatever the expression does."""
        if not self.condition:
            return True
        arguments = None
        if self._tool:
            arguments = {"tool": self._tool.spec.name, **self._tool.with_defaults(call.step.arguments)}
        return self.condition.holds(call.row(), call.step.outputs, arguments)

    def describe(self, call: Call) -> str:
        """What would be done. Raises Failure if the row cannot be filled in."""
        text = self._task.describe(call)
        if (element := element_of(call.step.outputs)) and not (self._tool or self._task.templates):
            text += f" for the item {jsontext.dumps(element.value)}"
        if call.step.outputs and not (self._tool or self._task.templates):
            text += f" after the steps {jsontext.dumps(call.step.outputs)}"
        if self._fallbacks:
            text += f", or if that fails, use the fallback {' or '.join(self._fallbacks)}"
        return text

    def digest(self, call: Call, description: str, files: str | None) -> str:
        """It changes with what would be done, but for two things that actions compare in their own way.

        Those are a tool's arguments, however they are spelt, and the row, whatever columns it gains.
        `files` is a digest of the row's workspace.
        """
        return jsontext.digest(
            [self._code, files, "" if self._tool else description.replace(call.step.input, "")]
        )


def _code_digest(tasks: Sequence[TaskSettings], tool: Tool | None, folder: Path) -> str:
    """What only judges the output is left out."""
    doing = (dataclasses.replace(task, check=None, output=None) for task in tasks)
    return jsontext.digest([tool and tool.server, *(comparable_parts(task, folder) for task in doing)])
