"""What a job's last run may have left running, which the next one must end before it does anything.

The note's first line says which run it was. Each further line is a thread that the run had to give up on.
"""

import contextlib
import time
from collections.abc import Iterable
from pathlib import Path

from .. import marks
from ..errors import JobLocked, WriteError

NOTE = "processes"


def _identity(folder: Path) -> list[int]:
    """A copy of the folder has another, and so leaves the original's run alone."""
    status = folder.stat()
    return [status.st_dev, status.st_ino]


def _line(*numbers: int) -> str:
    return " ".join(map(str, numbers)) + "\n"


def note_run(folder: Path, mark: int, owner: marks.Process) -> None:
    """It is not synced, since no process survives a power cut."""
    try:
        (folder / NOTE).write_text(_line(mark, owner.pid, owner.started, owner.session, *_identity(folder)))
    except OSError as error:
        raise WriteError(f"{folder / NOTE} cannot be written: {error.strerror}.") from None


def note_threads(folder: Path, ids: Iterable[int]) -> None:
    with contextlib.suppress(OSError), (folder / NOTE).open("a") as note:
        note.writelines(_line(thread.pid, thread.started) for thread in map(marks.look_up, ids) if thread)


def end_leftovers(folder: Path) -> None:
    """Only for the holder of the job's lock. Raises JobLocked if something is still alive."""
    try:
        first, *threads = [list(map(int, line.split())) for line in (folder / NOTE).read_text().splitlines()]
        mark, pid, started, session, *identity = first
    except FileNotFoundError, ValueError:  # a note that was cut off had no process behind it yet
        return
    if identity != _identity(folder):
        return
    if alive := marks.end_run(mark, marks.Process(pid, started, session)):
        pids = " ".join(str(process.pid) for process in alive[:10])
        raise JobLocked(
            f"An earlier run of job {folder.name!r} left a process that cannot be ended (pid {pids}). It may "
            f"be another user's, or be waiting for a disk. End it (`sudo kill -9 {pids}`) or let it finish, "
            "then run this again."
        )
    deadline = time.monotonic() + marks.ENDING_TIME
    while any(map(_is_alive, threads)):
        if time.monotonic() > deadline:
            raise JobLocked(
                f"A call from an earlier run of job {folder.name!r} is still running in a thread of pid "
                f"{pid}, and may yet act. Let it finish or end that program, then run this again."
            )
        time.sleep(0.02)


def _is_alive(noted: list[int]) -> bool:
    thread = marks.look_up(noted[0]) if noted else None
    return bool(thread and thread.is_alive and [thread.pid, thread.started] == noted)
