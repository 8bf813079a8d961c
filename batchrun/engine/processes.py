"""See to it that no process outlives the run that started it."""

import contextlib
from collections.abc import Iterator

from ..checkpoint import leftovers
from ..checkpoint.folder import JobFolder
from ..executors import children, programs
from .plan import Plan


@contextlib.contextmanager
def ending_its_processes(folder: JobFolder, plan: Plan) -> Iterator[None]:
    has_commands = plan.workspaces or any(route.settings.commands for route in plan.routes)
    with children.of_new_run() as started:
        # A job of prompts alone starts no process.
        if not (has_commands or plan.executors.codes or plan.is_slow_to_open):
            yield
            return
        leftovers.note_run(folder.path, started.mark, started.owner)
        started.watch()
        if plan.executors.codes:
            programs.wrap_popen()
        try:
            yield
        finally:
            # A stuck call that is safe to repeat is no reason to make anyone restart their notebook.
            if not all(route.settings.idempotent for route in plan.routes):
                leftovers.note_threads(folder.path, started.busy_threads.copy())
