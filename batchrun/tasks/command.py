"""A program, run once for each row."""

import asyncio
import errno
import os
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Any

from ..errors import Failure, UsageError
from ..job.command_line import CommandLine
from ..job.settings import TaskSettings
from .acceptance import OUTPUT_LIMIT
from .call import Call, Task
from .processes import describe_death, kill_group

TRANSIENT_EXIT = 75
STDERR_KEPT = 1_500


class _Running(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        self.stdout = bytearray()
        self.stderr = b""
        self.over = asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 2:
            self.stderr = (self.stderr + data)[-STDERR_KEPT:]
        elif len(self.stdout) <= OUTPUT_LIMIT:
            self.stdout += data
        else:
            self.over.set()

    def connection_lost(self, error: Exception | None) -> None:
        self.over.set()


class CommandTask(Task):
    def __init__(self, settings: TaskSettings, folder: Path, where: str) -> None:
        assert settings.command
        self._line, self._folder = CommandLine(settings.command, where), folder
        self.templates = self._line.templates
        self.allowed_empty = () if settings.output else ("",)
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
        arguments, variables = self._line.render(call.row(), call.subject.steps)
        variables |= {
            "BATCHRUN_ATTEMPT": str(call.attempt),
            "BATCHRUN_IDEMPOTENCY_KEY": call.subject.idempotency_key,
        }
        try:
            process, running = await asyncio.get_running_loop().subprocess_exec(
                _Running,
                *arguments,
                stdin=subprocess.PIPE,
                cwd=self._folder,
                executable=self._executable,
                env=self._environment | {name.encode(): value.encode() for name, value in variables.items()},
                start_new_session=True,
            )
        except OSError as error:
            is_the_rows = self._program_varies or error.errno == errno.E2BIG
            raise Failure(
                "BadRow" if is_the_rows else "Fatal", f"{arguments[0]} cannot be started: {error.strerror}"
            ) from None
        call.reached = True
        try:
            stdin: Any = process.get_pipe_transport(0)
            stdin.write(call.subject.input.encode() + b"\n")
            stdin.close()
            await running.over.wait()
        finally:
            code = process.get_returncode()
            if code is None or not running.over.is_set():
                kill_group(process.get_pid())
            process.close()
        return _output(running, code)

    def describe(self, call: Call) -> str:
        arguments, variables = self._line.render(call.row(), call.subject.steps)
        return " ".join(
            [
                "run",
                *(f"{name}={shlex.quote(value)}" for name, value in variables.items()),
                shlex.join(arguments),
            ]
        )


def _output(running: _Running, code: int | None) -> str:
    if code is None or len(running.stdout) > OUTPUT_LIMIT:
        raise Failure("Invalid", f"the command printed over {OUTPUT_LIMIT:,} bytes", uncertain=True)
    if code:
        said = (running.stderr.strip() or running.stdout[-STDERR_KEPT:].strip()).decode(errors="replace")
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
