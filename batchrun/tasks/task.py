"""What a kind of task has to provide. Each kind is registered in job/kinds.py, or as an entry point."""

import enum
import functools
from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..executors.executors import Executors
from ..job.plugin_options import with_credentials
from ..job.task_settings import PluginTaskSettings, TaskSettings
from ..plugin_guard import code_digests
from ..workspaces.folders import Workspaces
from .call import Call
from .packer import Packer

if TYPE_CHECKING:
    from ..job.templates import Template


class Role(enum.Enum):
    # No row can do without it, so rows wait when it is down.
    REQUIRED = enum.auto()
    # An optional step or a tool: the row goes on if it fails.
    OPTIONAL = enum.auto()
    # A fallback, or a part of one.
    FALLBACK = enum.auto()


class Setup(NamedTuple):
    """What a task is made with, besides its settings."""

    # Its place in the job file, such as task.steps.1, for messages.
    where: str
    role: Role
    # The job's folder, which relative paths start from.
    folder: Path
    executors: Executors
    # Takes API keys out of a text.
    redact: Callable[[str], str]
    workspaces: Workspaces | None = None


class TaskKind:
    """What a task and a workflow have in common."""

    settings: TaskSettings
    # Outputs that would count as empty, but are its normal result.
    allowed_empty: tuple[Any, ...] = ()

    @functools.cached_property
    def options(self) -> Any:
        """For a plug-in, what the job has written under its name."""
        if not isinstance(self.settings, PluginTaskSettings):
            return None
        return with_credentials(self.settings.options, self.settings.where)

    @classmethod
    def fingerprint(cls, options: Any, folder: Path) -> Any:
        """For a plug-in, what shapes its answers besides its options, as JSON. A change makes a new task."""
        return code_digests(cls)


class Task(TaskKind):
    """Something that is called once for each attempt. One object serves all rows, many at once."""

    setup: Setup
    templates: Sequence[Template] = ()
    # Whether it returns text, in which `task.output` has to find the JSON.
    gives_text = False
    # Whether it gives the user's code a `ctx`.
    takes_context = False
    # How many calls go at once unless the job says. None leaves that to the pacer to find out.
    concurrency: int | None = 8
    # For a task whose rows share requests.
    packer: Packer | None = None

    def __init__(self, settings: TaskSettings, setup: Setup) -> None:
        """Raises UsageError for settings that would fail every row."""
        self.settings, self.setup = settings, setup

    def check_columns(self, columns: Collection[str], hidden: Collection[str]) -> None:
        """Raises UsageError if the task does not fit an input with these columns."""
        for template in self.templates:
            template.check_columns(columns, hidden)

    def go_on_from(self, output: str) -> None:
        """Before a run, a task with a `packer` is shown a result that it has given in this batch, as JSON."""

    @abstractmethod
    async def run(self, call: Call) -> Any:
        """The output. What it raises is classified, as an exception from a job's own function is."""

    def describe(self, call: Call) -> str:
        """What `run` would do, for `try`."""
        return f"run {self.setup.where} on {call.step.input}"

    async def close(self) -> None:
        pass
