"""A command's process: give it its row, collect what it prints, and notice its exit."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, NamedTuple

from ..job.storable import OUTPUT_LIMIT
from . import children
from .execution import Execution
from .processes import kill_group

# Far more than is shown, so that a key which is partly in view is known as a whole.
STDERR_KEPT = 16_000
# After a command exits, a filter such as `tee` may still be passing its output on. A background process
# that merely holds stdout open is told apart by printing nothing for this long.
QUIET_TIME = 1.0
# Watching a pipe is much of what a quick command costs, so for this long its output waits in the pipes.
UNWATCHED_TIME = 0.005
_CHUNK = 1 << 16
# No pipe holds more.
_CHUNKS_IN_A_PIPE = 16


class Finished(NamedTuple):
    # None if it has printed too much.
    code: int | None
    stdout: bytearray
    # Only its end.
    stderr: bytes


async def run_command(
    call: Execution, arguments: Sequence[str], env: Mapping[bytes, bytes], given: bytes, **options: Any
) -> Finished:
    """Raises OSError if it cannot be started. If it fails or is cut off, all that it has started is ended."""
    started, pipe = children.current(), subprocess.PIPE
    mark = started.new_mark()
    process = started.start(mark, arguments, env, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0, **options)
    running, has_succeeded = CommandProcess(process), False
    try:
        if (code := await running.exit_code(given)) == 0:
            # A command that has exited in time must not time out in the wait for its output.
            call.allow_at_least(2 * QUIET_TIME)
            await running.rest_of_stdout()
            has_succeeded = not running.is_too_long
    finally:
        # The row may be tried again, so nothing of this attempt may go on. Stopping the command
        # rather than killing it keeps its children its own until they have been found.
        if call.ends_programs or not has_succeeded:
            if process.returncode is None:
                kill_group(process.pid, signal.SIGSTOP)
            call.abandoned = started.end(mark, process.pid)
            call.abandoned.add_done_callback(lambda _: process.poll())
        running.close()
    if call.ends_programs and call.abandoned:
        await asyncio.wait([call.abandoned])
        call.abandoned = None
    return Finished(None if running.is_too_long else code, running.stdout, running.stderr)


class CommandProcess:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin and process.stdout and process.stderr
        self.stdout, self.stderr = bytearray(), b""
        self._process, self._loop = process, asyncio.get_running_loop()
        self._stdin, self._stdout, self._stderr = process.stdin, process.stdout, process.stderr
        # For each pipe that the event loop watches, the method that makes it stop.
        self._watched: dict[IO[bytes], Callable[[int], object]] = {}
        self._exit_handle: int | None = None
        self._changed = asyncio.Event()

    @property
    def is_too_long(self) -> bool:
        return len(self.stdout) > OUTPUT_LIMIT

    async def exit_code(self, given: bytes) -> int | None:
        """None if it has printed too much to be waited for."""
        for pipe in (self._stdin, self._stdout, self._stderr):
            os.set_blocking(pipe.fileno(), False)
        self._write(memoryview(given))
        self._watch_exit()
        timer = self._loop.call_later(UNWATCHED_TIME, self._watch_output)
        try:
            await self._change()
            while self._process.poll() is None and not self.is_too_long:
                await self._change()
        finally:
            timer.cancel()
        for pipe in (self._stdout, self._stderr):
            self._drain(pipe)
        return self._process.returncode

    async def rest_of_stdout(self) -> None:
        self._watch_output()
        while not (self._stdout.closed or self.is_too_long):
            size = len(self.stdout)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(QUIET_TIME):
                    while len(self.stdout) == size and not self._stdout.closed:
                        await self._change()
            self._read(self._stdout)
            if len(self.stdout) == size:
                return

    async def _change(self) -> None:
        await self._changed.wait()
        self._changed.clear()

    def _watch_output(self) -> None:
        for pipe in (self._stdout, self._stderr):
            if not (pipe.closed or pipe in self._watched):
                self._loop.add_reader(pipe.fileno(), self._read, pipe)
                self._watched[pipe] = self._loop.remove_reader

    def _watch_exit(self) -> None:
        if sys.platform == "linux":
            with contextlib.suppress(AttributeError, OSError):
                self._exit_handle = os.pidfd_open(self._process.pid)
                self._loop.add_reader(self._exit_handle, self._note_exit)
                return

        def wait() -> None:
            self._process.wait()
            with contextlib.suppress(RuntimeError):  # the run is over
                self._loop.call_soon_threadsafe(self._changed.set)

        threading.Thread(target=wait, daemon=True).start()

    def _note_exit(self) -> None:
        if self._exit_handle is not None:
            self._loop.remove_reader(self._exit_handle)
            os.close(self._exit_handle)
            self._exit_handle = None
        self._changed.set()

    def _write(self, rest: memoryview) -> None:
        try:
            rest = rest[os.write(self._stdin.fileno(), rest) :]
        except BlockingIOError:
            pass
        except BrokenPipeError:  # a command need not read its row
            rest = rest[:0]
        if rest:
            self._loop.add_writer(self._stdin.fileno(), self._write, rest)
            self._watched[self._stdin] = self._loop.remove_writer
        else:
            self._close(self._stdin)

    def _drain(self, pipe: IO[bytes]) -> None:
        """Take what is in it now. A background process may go on filling it."""
        for _ in range(_CHUNKS_IN_A_PIPE):
            if not self._read(pipe):
                return

    def _read(self, pipe: IO[bytes]) -> bool:
        """Returns whether there was anything."""
        if pipe.closed:
            return False
        try:
            data = os.read(pipe.fileno(), _CHUNK)
        except BlockingIOError:
            return False
        if not data:
            self._close(pipe)
        elif pipe is self._stderr:
            self.stderr = (self.stderr + data)[-STDERR_KEPT:]
        elif not self.is_too_long:
            self.stdout += data
        self._changed.set()
        return bool(data)

    def _close(self, pipe: IO[bytes]) -> None:
        if stop_watching := self._watched.pop(pipe, None):
            stop_watching(pipe.fileno())
        pipe.close()

    def close(self) -> None:
        for pipe in (self._stdin, self._stdout, self._stderr):
            self._close(pipe)
        self._note_exit()
