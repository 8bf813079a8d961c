"""A job's command line, made ready to run for any row. It is a `command` task's, or a `check`'s."""

import errno
import os
import shlex
import shutil
from pathlib import Path

from ..errors import Failure, UsageError
from ..executors.command_process import Finished, run_command
from ..job.command_line import CommandLine
from ..job.fingerprint.scripts import scripts_behind
from ..layout import PATH_COLUMN
from ..workspaces.folders import REPOSITORY_VARIABLES
from .call import Call
from .task import Setup

LAST_ERROR = "BATCHRUN_LAST_ERROR"
# How much of what a failed command has printed goes into the message.
LAST_WORDS = 1_500


class Program:
    def __init__(self, command: str | tuple[str, ...], setup: Setup, key: str) -> None:
        """`key` is the setting that names it. Raises UsageError."""
        where, folder = f"{setup.where}.{key}", setup.folder
        self._line, self._folder, self._workspaces = (
            CommandLine(command, where, folder),
            folder,
            setup.workspaces,
        )
        self.templates = self._line.templates
        program = self._line.words[0]
        self._program_varies = "{{" in program or "{%" in program
        # Both once: doing it for each row would cost as much as a quick program does.
        self._environment = dict(os.environb)
        self._environment.pop(LAST_ERROR.encode(), None)
        found = (
            None if self._program_varies else shutil.which(folder / program if "/" in program else program)
        )
        self._executable = found and os.path.abspath(found)
        if not (found or self._program_varies):
            place = f"in {folder}" if "/" in program else "on the PATH"
            hint = " A function is named as file.py:function." if key == "check" else ""
            raise UsageError(
                f"{where}: there is no executable {program!r} {place}. Check its name and mode, "
                f"or give its full path.{hint}"
            )
        # By position, the words that name a script which no workspace has, with its full path.
        self._full_paths: dict[int, str] = {}
        if self._workspaces:
            self._find_scripts()

    def _find_scripts(self) -> None:
        assert self._workspaces
        words = self._line.words
        scripts = scripts_behind(words, self._folder)
        copied = self._workspaces.take_scripts(scripts)
        for index, word in enumerate(words):
            path, is_program = Path(os.path.normpath(self._folder / word)), index == 0 and "/" in word
            if path in copied and is_program:
                self._executable = None
            elif path in scripts.keys() - copied or (is_program and not self._program_varies):
                self._full_paths[index] = str(path)
        for name in REPOSITORY_VARIABLES:
            self._environment.pop(name, None)

    async def run(self, call: Call, given: str, variables: dict[str, str]) -> Finished:
        """`given` is for its stdin. Raises Failure if it cannot be started."""
        arguments, values = self._render(call)
        variables = variables | values
        variables["BATCHRUN_ATTEMPT"] = str(call.attempt)
        variables["BATCHRUN_IDEMPOTENCY_KEY"] = call.step.idempotency_key
        folder = self._folder
        if self._workspaces and call.step.workspace:
            folder = call.step.workspace.folder
            variables["PWD"], variables["BATCHRUN_JOB_FOLDER"] = str(folder), str(self._folder)
            variables["GIT_CEILING_DIRECTORIES"] = str(self._workspaces.root)
        environment = self._environment | {
            name.encode(): value.encode(errors="surrogateescape") for name, value in variables.items()
        }
        for name, value in call.metering.environment.items() if call.metering else ():
            environment.pop(name.encode(), None)
            if value is not None:
                environment[name.encode()] = value.encode()
        try:
            return await run_command(
                call, arguments, environment, given.encode() + b"\n", cwd=folder, executable=self._executable
            )
        except OSError as error:
            is_the_rows = self._program_varies or error.errno == errno.E2BIG
            # An agent may have deleted the script that is to check it.
            if self._workspaces and error.errno in (errno.ENOENT, errno.EACCES):
                is_the_rows = True
            raise Failure(
                "BadRow" if is_the_rows else "Fatal",
                f"{arguments[0]} cannot be started: {error.strerror}",
            ) from None

    def _render(self, call: Call) -> tuple[list[str], dict[str, str]]:
        row = call.row()
        if self._workspaces and self._workspaces.kind == "empty" and {PATH_COLUMN, "sha256"} <= row.keys():
            # The row is a file, and its path starts from the job's folder.
            row[PATH_COLUMN] = str(self._folder / str(row[PATH_COLUMN]))
        arguments, variables = self._line.render(row, call.step.outputs)
        for index, path in self._full_paths.items():
            arguments[index] = path
        return arguments, variables

    def describe(self, call: Call) -> str:
        arguments, variables = self._render(call)
        assignments = (f"{name}={shlex.quote(value)}" for name, value in variables.items())
        return " ".join(["run", *assignments, shlex.join(arguments)])
