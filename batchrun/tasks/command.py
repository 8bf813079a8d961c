"""A program, run once for each row."""

import errno
import os
import shlex
import shutil
import signal
import subprocess
from collections.abc import Callable
from typing import Any

from ..errors import Failure, UsageError
from ..executors import children
from ..executors.command_process import QUIET_TIME, STDERR_KEPT, CommandProcess
from ..executors.executor import Executor
from ..executors.processes import describe_death, kill_group
from ..job.command_line import CommandLine
from ..job.settings import TaskSettings
from ..job.storable import OUTPUT_LIMIT
from .call import Call
from .task import Setup, Task

TRANSIENT_EXIT = 75
LAST_WORDS = 1_500


class CommandTask(Task):
    gives_text = True
    concurrency: int = os.cpu_count() or 1

    def __init__(self, settings: TaskSettings, setup: Setup) -> None:
        super().__init__(settings, setup)
        assert settings.command
        where, folder = f"{setup.where}.command", setup.folder
        self._line, self._folder = CommandLine(settings.command, where, folder), folder
        self.templates = self._line.templates
        self.allowed_empty = () if settings.output else ("",)
        if settings.model:
            # It mostly waits for the model.
            self.concurrency = max(self.concurrency, Executor.concurrency)
        program = self._line.words[0]
        self._program_varies = "{{" in program or "{%" in program
        # Both once: doing it for each row would cost as much as a quick program does.
        self._environment = dict(os.environb)
        found = (
            None if self._program_varies else shutil.which(folder / program if "/" in program else program)
        )
        self._executable = found and os.path.abspath(found)
        if not (found or self._program_varies):
            place = f"in {folder}" if "/" in program else "on the PATH"
            raise UsageError(
                f"{where}: there is no executable {program!r} {place}. Check its name and mode, "
                "or give its full path."
            )

    async def run(self, call: Call) -> Any:
        call.reached = False
        arguments, variables = self._line.render(call.row(), call.step.outputs)
        variables |= {
            "BATCHRUN_ATTEMPT": str(call.attempt),
            "BATCHRUN_IDEMPOTENCY_KEY": call.step.idempotency_key,
        }
        environment = self._environment | {name.encode(): value.encode() for name, value in variables.items()}
        for name, value in call.metering.environment.items() if call.metering else ():
            environment.pop(name.encode(), None)
            if value is not None:
                environment[name.encode()] = value.encode()
        started = children.current()
        mark = started.new_mark()
        try:
            process = started.start(
                mark,
                arguments,
                environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
                cwd=self._folder,
                executable=self._executable,
            )
        except OSError as error:
            is_the_rows = self._program_varies or error.errno == errno.E2BIG
            raise Failure(
                "BadRow" if is_the_rows else "Fatal", f"{arguments[0]} cannot be started: {error.strerror}"
            ) from None
        call.reached = True
        running = CommandProcess(process)
        try:
            code = await running.exit_code(call.step.input.encode() + b"\n")
            if code == 0:
                # A command that has exited in time must not time out in the wait for its output.
                call.allow_at_least(2 * QUIET_TIME)
                await running.rest_of_stdout()
            elif self.settings.cost:
                call.answer = running.stdout.decode(errors="replace")
            return _output(running, code, self.setup.redact)
        except BaseException:
            # The row may be tried again, so nothing of this attempt may go on. Stopping the command
            # rather than killing it keeps its children its own until they have been found.
            if process.returncode is None:
                kill_group(process.pid, signal.SIGSTOP)
            call.abandoned = started.end(mark, process.pid)
            call.abandoned.add_done_callback(lambda _: process.poll())
            raise
        finally:
            running.close()

    def describe(self, call: Call) -> str:
        arguments, variables = self._line.render(call.row(), call.step.outputs)
        return " ".join(
            [
                "run",
                *(f"{name}={shlex.quote(value)}" for name, value in variables.items()),
                shlex.join(arguments),
            ]
        )


def _output(running: CommandProcess, code: int | None, redact: Callable[[str], str]) -> str:
    if code is None or running.is_too_long:
        raise Failure("Invalid", f"the command printed over {OUTPUT_LIMIT:,} bytes", uncertain=True)
    if code:
        said = (running.stderr.strip() or running.stdout[-STDERR_KEPT:].strip()).decode(errors="replace")
        # It is cut afterwards, since the end of a key could not be told from other text.
        said = redact(said)[-LAST_WORDS:]
        kind = "Transient" if code == TRANSIENT_EXIT else "Crash" if code < 0 else "CommandFailed"
        ending = f"the command {describe_death(code)}" if code < 0 else f"exit {code}"
        if said:
            ending += f": {said}" if running.stderr.strip() else f" after printing: {said}"
        raise Failure(kind, ending, uncertain=code < 0)
    try:
        return running.stdout.decode().rstrip("\r\n")
    except UnicodeDecodeError:
        raise Failure(
            "Invalid", "the command's output is not UTF-8 text; have it write a file instead"
        ) from None
