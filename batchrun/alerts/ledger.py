"""What alerts remember between runs.

It is kept beside the checkpoint, which on a bad night may be missing, damaged or held by another run. A file
that cannot be read or written never holds an alert back: at worst, someone is told twice.
"""

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from ..checkpoint.folder import JobFolder
from ..errors import UsageError, WriteError
from ..sinks.atomic import replacing

FOLDER = ".alerts"
# Of the messages that one recipient has missed, only the latest are kept.
MOST_KEPT = 10
LONGEST_KEPT = 60 * 86400
_UNREADABLE = (OSError, ValueError, msgspec.ValidationError)


class FailedStart(msgspec.Struct):
    at: float
    error: str


class Told(msgspec.Struct):
    at: float
    size: int


class Memory(msgspec.Struct):
    failed_start: FailedStart | None = None
    # The troubles of the last run, by key.
    told: dict[str, Told] = {}
    # When each run began that has died, and that nobody has been told of.
    deaths: list[float] = []
    # The share of results that came from a fallback, in the last run that had enough to tell.
    fallback_share: float = 0.0
    # The ids of those whom `notify` last named. What others have missed will not be sent.
    recipients: list[str] = []


class Message(msgspec.Struct):
    at: float
    text: str
    summary: dict[str, Any]
    # A command that has failed may have done its work all the same, so it gets the message only once more.
    is_last_try: bool = False


class Ledger:
    def __init__(self, folder: JobFolder | None) -> None:
        """With no folder, nothing is remembered."""
        self._folder = folder
        self._path = folder.path / FOLDER if folder else Path(os.devnull)

    def exists(self) -> bool:
        return os.path.isdir(self._path)

    def read(self) -> Memory:
        try:
            return msgspec.convert(json.loads((self._path / "memory.json").read_bytes()), Memory)
        except _UNREADABLE:
            return Memory()

    @contextlib.contextmanager
    def changing(self) -> Iterator[Memory]:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, UsageError):
                self._create()
                fcntl.flock(stack.enter_context(open(self._path / "lock", "wb")), fcntl.LOCK_EX)
            memory = self.read()
            before = msgspec.to_builtins(memory)
            yield memory
            if msgspec.to_builtins(memory) != before:
                _write(self._path / "memory.json", memory)

    def _create(self) -> None:
        if self._folder and not self.exists():
            self._folder.create()
            self._path.mkdir(exist_ok=True)

    @contextlib.contextmanager
    def marking_run(self) -> Iterator[None]:
        """For the holder of the job's lock. A mark that is still there is that of a run which has died."""
        mark = self._path / "running"
        with self.changing() as memory, contextlib.suppress(OSError):
            if mark.exists():
                memory.deaths.append(mark.stat().st_mtime)
            mark.touch()
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                mark.unlink()

    def keep(self, recipient: str, message: Message) -> Path | None:
        """Until it has been delivered. Returns its file, if that could be written."""
        path = self._path / f"{time.time_ns()}-{recipient}.message"
        with contextlib.suppress(OSError):
            expired = [old for old in self.undelivered() if old.stat().st_mtime < message.at - LONGEST_KEPT]
            for old in {*expired, *self.undelivered(recipient)[: 1 - MOST_KEPT]}:
                old.unlink()
        return path if _write(path, message) else None

    def undelivered(self, recipient: str = "*") -> list[Path]:
        """The oldest first."""
        with contextlib.suppress(OSError):
            return sorted(self._path.glob(f"*-{recipient}.message"))
        return []

    @contextlib.contextmanager
    def claimed(self, path: Path) -> Iterator[Message | None]:
        """None if another process is sending it, or has sent it."""
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(open(path, "rb"))
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                message = msgspec.convert(json.loads(path.read_bytes()), Message)
            except _UNREADABLE:
                message = None
            yield message

    def settle(self, path: Path, again: Message | None) -> None:
        """Forget a message, or keep it as `again`."""
        if again:
            _write(path, again)
        else:
            with contextlib.suppress(OSError):
                path.unlink()


def _write(path: Path, value: msgspec.Struct) -> bool:
    if not os.path.isdir(path.parent):
        return False
    try:
        with replacing(path) as file:
            # msgspec refuses a path whose bytes are no text.
            json.dump(msgspec.to_builtins(value), file)
    except WriteError:
        return False
    return True
