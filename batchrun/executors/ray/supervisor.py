"""The one actor on each Ray node. It supervises that node's workers, and runs no row itself.

So a worker's death is its row's doing, and the actor's never is.
"""

import asyncio
import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from ... import __version__
from ...errors import Failure
from ...marks import MARKS_PER_RUN
from ..children import Children
from ..processes import Died, LocalWorker, cannot_start
from ..worker import MIRROR_VARIABLE
from . import direct
from .code_files import unpack

_OUTPUT_CHUNK = 1 << 20


class Supervisor:
    def __init__(self, files: dict[str, bytes] | None, current_folder: str, mark: int) -> None:
        """`files` is None on the run's own machine, where the code stays in place."""
        self._workers: dict[int, LocalWorker] = {}
        self._outputs: dict[int, asyncio.StreamReader] = {}
        self._folder, self._environment = current_folder, dict(os.environb)
        self._started = Children(mark)
        self._cleaner: subprocess.Popen[bytes] | None = None
        if files is None:
            return
        mirror = tempfile.mkdtemp(prefix="batchrun-code-")
        self._environment[MIRROR_VARIABLE.encode()] = os.fsencode(mirror)
        owner = self._started.owner
        numbers = map(str, (owner.pid, owner.started, owner.session))
        self._cleaner = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.cleaner", mirror, *numbers],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        unpack(files, Path(mirror))
        if not os.access(current_folder, os.X_OK):
            self._folder = mirror

    async def version(self) -> str:
        return __version__

    async def listen(self, host: str) -> direct.Address | None:
        """Accept direct connections, if this node lets it."""
        try:
            self._server, address = await direct.listen(host, self.exchange)
        except OSError:
            return None
        return address

    async def start(self, number: int) -> Failure | None:
        self._tell_cleaner("started", number)
        try:
            worker = self._workers[number] = LocalWorker(
                self._started,
                self._mark_of(number),
                self._environment,
                cwd=self._folder,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except OSError as error:
            return cannot_start(error)
        output = self._outputs[number] = asyncio.StreamReader(_OUTPUT_CHUNK)
        await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(output), worker.process.stdout
        )
        return None

    async def exchange(self, number: int, message: bytes) -> bytes:
        if not (worker := self._workers.get(number)):  # `end` has overtaken this message
            return b""
        try:
            return await worker.exchange(message)
        except Died as death:
            return pickle.dumps(death)

    async def prints(self, number: int) -> bytes:
        """What the worker prints next; empty once it is dead."""
        if chunk := await self._outputs[number].read(_OUTPUT_CHUNK):
            return chunk
        del self._outputs[number]
        # A task may close its streams and go on.
        while (worker := self._workers.get(number)) and worker.is_alive:
            await asyncio.sleep(0.05)
        return b""

    async def end(self, number: int) -> None:
        if worker := self._workers.pop(number, None):
            await worker.interrupt()
            self._tell_cleaner("ended", number)

    def _mark_of(self, number: int) -> int:
        # The run gives out its marks from the first up, and may be on this node too.
        return self._started.mark + MARKS_PER_RUN - 1 - number

    def _tell_cleaner(self, event: str, number: int) -> None:
        if self._cleaner and self._cleaner.stdin:
            with contextlib.suppress(BrokenPipeError):
                self._cleaner.stdin.write(f"{event} {self._mark_of(number)}\n".encode())
