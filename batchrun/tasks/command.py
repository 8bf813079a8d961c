"""A program, run once for each row."""

import os
from collections.abc import Callable
from typing import Any

from ..errors import Failure
from ..executors.command_process import STDERR_KEPT, Finished
from ..executors.executor import Executor
from ..executors.processes import describe_death
from ..job.storable import OUTPUT_LIMIT
from ..job.task_settings import TaskSettings
from .call import Call
from .program import LAST_ERROR, LAST_WORDS, Program
from .task import Setup, Task

TRANSIENT_EXIT = 75


class CommandTask(Task):
    gives_text = True
    concurrency = os.cpu_count() or 1

    def __init__(self, settings: TaskSettings, setup: Setup) -> None:
        super().__init__(settings, setup)
        assert settings.command
        self._program = Program(settings.command, setup, "command")
        self.templates = self._program.templates
        self.allowed_empty = () if settings.output else ("",)
        if settings.model:
            # It mostly waits for the model.
            self.concurrency = max(self.concurrency, Executor.concurrency)

    async def run(self, call: Call) -> Any:
        variables = {LAST_ERROR: _told(call.error)} if call.error else {}
        try:
            done = await self._program.run(call, call.step.input, variables)
        except Failure:
            call.reached = False
            raise
        if done.code != 0 and self.settings.cost:
            call.answer = done.stdout.decode(errors="replace")
        return _output(done, self.setup.redact)

    def describe(self, call: Call) -> str:
        return self._program.describe(call)


def _told(error: Failure) -> str:
    """As a variable can hold it."""
    return f"{error}\n\n{error.traceback or ''}".strip().replace("\0", "")


def _output(done: Finished, redact: Callable[[str], str]) -> str:
    if (code := done.code) is None:
        raise Failure("Invalid", f"the command printed over {OUTPUT_LIMIT:,} bytes", uncertain=True)
    if code:
        said = (done.stderr.strip() or done.stdout[-STDERR_KEPT:].strip()).decode(errors="replace")
        # It is cut afterwards, since the end of a key could not be told from other text.
        said = redact(said)[-LAST_WORDS:]
        kind = "Transient" if code == TRANSIENT_EXIT else "Crash" if code < 0 else "CommandFailed"
        ending = f"the command {describe_death(code)}" if code < 0 else f"exit {code}"
        if said:
            ending += f": {said}" if done.stderr.strip() else f" after printing: {said}"
        printed = redact(done.stdout[-STDERR_KEPT:].decode(errors="replace"))[-LAST_WORDS:]
        raise Failure(kind, ending, uncertain=code < 0, printed=printed if done.stderr.strip() else "")
    try:
        return done.stdout.decode().rstrip("\r\n")
    except UnicodeDecodeError:
        raise Failure(
            "Invalid", "the command's output is not UTF-8 text; have it write a file instead"
        ) from None
