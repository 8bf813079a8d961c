"""The headers that say who is calling: the key, and the job's own."""

import asyncio
import contextlib
import os
import shutil
import signal
from collections.abc import Callable
from pathlib import Path
from subprocess import DEVNULL, PIPE

from ..errors import Failure, UsageError
from ..job import command_line
from ..job.request_headers import VARIABLE, filled_in, read_variable
from ..job.task_settings import TaskSettings
from .wire import Wire

COMMAND_TIMEOUT = 60.0


class Credentials:
    def __init__(self, settings: TaskSettings, wire: Wire, folder: Path, where: str) -> None:
        if settings.api_key_env and settings.api_key_command:
            raise UsageError(f"{where} has both api_key_env and api_key_command. Keep one.")
        self._wire, self._folder, self._where = wire, folder, where
        # Those from the environment.
        self.secrets: list[str] = []
        self._hide: Callable[[str], None] = self.secrets.append
        self._own = {name: self._filled(name, value) for name, value in (settings.headers or {}).items()}
        self._command = self._find_command(settings.api_key_command) if settings.api_key_command else ()
        self._renewing = asyncio.Lock()
        # None until the command has run, which a run that only replays never needs.
        self.headers: dict[str, str] | None = None
        if not self._command:
            variable = wire.deployment.key_variable
            key = read_variable(variable, wire.deployment.model) if variable else None
            self.headers = self._with_key(key)
            self.secrets += filter(None, [key])

    @property
    def can_renew(self) -> bool:
        return bool(self._command)

    def hide_with(self, hide: Callable[[str], None]) -> None:
        """`hide` is given every secret, now and whenever there is a new one."""
        self._hide = hide
        for secret in self.secrets:
            hide(secret)

    async def renew(self, stale: dict[str, str] | None) -> dict[str, str]:
        """Calls that were turned away together share one run of the command."""
        async with self._renewing:
            if self.headers is None or self.headers is stale:
                token = await self._run_command()
                self._hide(token)
                self.headers = self._with_key(token)
            return self.headers

    def _with_key(self, key: str | None) -> dict[str, str]:
        usual, key_header = dict(self._wire.headers), self._wire.key_header
        if not (key_header or self._command):
            key_header = self._wire.deployment.provider.key_header
        if key and key_header:
            usual[key_header] = key
        # Clouds and gateways take a token that expires only as a bearer token.
        if key and (self._command or not key_header):
            usual["Authorization"] = f"Bearer {key}"
        replaced = {name.lower() for name in self._own}
        return {name: value for name, value in usual.items() if name.lower() not in replaced} | self._own

    def _filled(self, name: str, written: str) -> str:
        where = f"{self._where}.headers.{name}"
        self.secrets += [read_variable(variable, where) for variable in VARIABLE.findall(written)]
        return filled_in(written, where)

    def _find_command(self, written: str | tuple[str, ...]) -> tuple[str, ...]:
        where = f"{self._where}.api_key_command"
        program, *arguments = command_line.split(written, where)
        if not (found := shutil.which(self._folder / program if "/" in program else program)):
            raise UsageError(
                f"{where}: there is no executable {program!r}. Check its name, or give its path."
            )
        return (os.path.abspath(found), *arguments)

    async def _run_command(self) -> str:
        try:
            process = await asyncio.create_subprocess_exec(
                *self._command,
                stdin=DEVNULL,
                stdout=PIPE,
                stderr=PIPE,
                cwd=self._folder,
                start_new_session=True,
            )
        except OSError as error:
            raise self._no_key(f"cannot be started: {error.strerror}") from None
        try:
            printed, complaint = await asyncio.wait_for(process.communicate(), COMMAND_TIMEOUT)
        except (TimeoutError, asyncio.CancelledError) as error:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
            if isinstance(error, TimeoutError):
                raise self._no_key(f"did not end within {COMMAND_TIMEOUT:g}s") from None
            raise
        token = printed.decode(errors="replace").strip()
        if process.returncode:
            self._hide(token)
            said = complaint.decode(errors="replace").strip() or "no message"
            raise self._no_key(f"ended with exit {process.returncode}: {said}")
        if not (token and token.isascii() and token.isprintable()):
            raise self._no_key("must print the key, on one line, and nothing else")
        return token

    def _no_key(self, problem: str) -> Failure:
        return Failure("Auth", f"{self._where}.api_key_command {problem}", unsent=True)
