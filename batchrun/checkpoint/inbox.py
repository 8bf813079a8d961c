"""How a command reaches a job whose checkpoint another process may be writing.

Only the holder of the job's lock writes to the checkpoint. Others leave a message in a file, which the run
or the next writer takes in. To add a kind, add its class to `Message` and its handling to
engine/inbox_reader.py.
"""

import contextlib
import enum
import os
import secrets
import time
from pathlib import Path

import msgspec

from ..errors import UsageError, WriteError
from ..sinks.atomic import replacing
from .actions import Action


class Approval(msgspec.Struct, tag="approval"):
    """From `approve` or `deny`."""

    is_approved: bool
    reason: str | None
    # Each action's id, and when it was asked about. A question that has replaced it has a later time.
    questions: list[tuple[int, float]]


class Word(enum.StrEnum):
    """What a person can say of a row."""

    ANSWER = "answered"
    UNDO = "unanswered"
    DONE = "done"
    SKIP = "skipped"


class Ruling(msgspec.Struct):
    row: int
    word: Word
    # JSON.
    output: str | None
    # Of the outcome that the person saw. Only an answer counts for a later one too.
    finished_at: float | None
    # The row's actions that it changes, as they are to be.
    actions: list[Action]


class Resolution(msgspec.Struct, tag="resolution"):
    """From `resolve`."""

    batch: str
    rulings: list[Ruling]


# A kill may have a message taken in twice, so the second time must change nothing.
Message = Approval | Resolution


class Inbox:
    def __init__(self, job_folder: Path) -> None:
        self._path = job_folder / "inbox"

    def put(self, message: Message) -> Path:
        """The file is there until the message has been taken in."""
        path = self._path / f"{time.time_ns()}-{secrets.token_hex(4)}.json"
        with replacing(path) as file:
            file.write(msgspec.json.encode(message).decode())
        return path

    def files(self) -> list[Path]:
        """The oldest first."""
        with contextlib.suppress(OSError):
            return [self._path / name for name in sorted(os.listdir(self._path)) if name.endswith(".json")]
        return []

    def read(self, path: Path) -> Message:
        try:
            message: Message = msgspec.json.decode(path.read_bytes(), type=Message)
            return message
        except (OSError, msgspec.DecodeError) as error:
            raise UsageError(
                f"{path} cannot be read: {error}. Delete it, and give its command again."
            ) from None

    def remove(self, path: Path) -> None:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise WriteError(f"{path} cannot be deleted: {error.strerror}.") from None
