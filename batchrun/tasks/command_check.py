"""A `check` that is a command, such as the tests. Exit 0 accepts the output."""

import contextlib

from .. import jsontext
from ..errors import Failure
from ..executors.command_process import STDERR_KEPT
from ..executors.processes import describe_death
from .call import Call
from .program import LAST_WORDS, Program
from .task import Setup

# How much of each of its two streams the next attempt is told.
FEEDBACK = 6_000


class CommandCheck:
    def __init__(self, command: tuple[str, ...], setup: Setup) -> None:
        self._program, self._redact = Program(command, setup, "check"), setup.redact
        self.templates = self._program.templates

    async def apply(self, call: Call, output: str) -> None:
        """Raises Failure unless it accepts the output."""
        workspace = call.step.workspace
        async with workspace.checking(call) if workspace else contextlib.nullcontext():
            done = await self._program.run(call, jsontext.as_text(jsontext.loads(output)), {})
        if done.code is None:
            raise Failure("Invalid", "check: it printed too much to be read")
        if done.code:
            # Test runners differ in which stream they report on. The cut comes after keys are taken out.
            streams = (each[-STDERR_KEPT:].decode(errors="replace") for each in (done.stderr, done.stdout))
            said = "\n".join(self._redact(text).strip()[-FEEDBACK:] for text in streams).strip()
            ending = f"it {describe_death(done.code)}" if done.code < 0 else f"exit {done.code}"
            message = f"check: {ending}: {said[-LAST_WORDS:]}".removesuffix(": ")
            raise Failure("Invalid", message, traceback=said if len(said) > LAST_WORDS else None)
