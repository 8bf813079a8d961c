"""Where state lives, and the lock that gives a job one writer."""

import errno
import fcntl
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..errors import JobLocked, UsageError, WriteError
from ..sources.folder import STATE_MARKER
from .leftovers import end_leftovers

FRAME_SHAPE = "frame.json"
# What a run keeps up to date in each batch's folder.
BATCH_FILES = ("results.csv", "results.jsonl", "failures.csv", "summary.json", FRAME_SHAPE)
# The copies of a remote folder's files.
DOWNLOADS = "downloads"
# The scratch checkpoints of `compare`, while it runs.
SCRATCH = ".compare"
MOUNTS = Path("/proc/self/mounts")
# SQLite's log needs memory that all its users share, so a second machine, even reading, can ruin it.
_NETWORK_FILE_SYSTEM = re.compile(
    r"nfs4?|cifs|smb.*|afs|ceph|lustre|gpfs|beegfs|fuse\.(sshfs|glusterfs|ceph.*|s3fs|gcsfuse|rclone|juicefs)"
)
# How long a run waits for a brief holder of the lock, in seconds. A large batch's files take minutes.
BRIEF_HOLD = 600.0


class _Hold(NamedTuple):
    lock: int
    holder: str
    is_brief: bool


# The system's lock belongs to a process, and closing any handle on the file would drop it.
_held: dict[Path, _Hold] = {}
_held_guard = threading.Lock()


def find_state(explicit: str | os.PathLike[str] | None, start: Path | None = None) -> Path:
    """The nearest state folder at or above `start`, else where a first run would make one."""
    if chosen := explicit or os.environ.get("BATCHRUN_STATE"):
        return Path(chosen).expanduser().resolve()
    here = Path.cwd().resolve()
    start = (start or here).resolve()
    for folder in (start, *start.parents):
        if os.path.exists(folder / "batches" / STATE_MARKER):
            return folder / "batches"
    state = (here if start.is_relative_to(here) else start) / "batches"
    if _has_other_files(state):
        raise UsageError(f"{state} is not batchrun's, and holds other files. Name a folder with --state DIR.")
    return state


def _has_other_files(state: Path) -> bool:
    return state.is_dir() and any(state.iterdir()) and not (state / STATE_MARKER).exists()


def _refuse_network(path: Path) -> None:
    kinds = {}
    with suppress(OSError):  # only Linux has the table
        for line in MOUNTS.read_bytes().splitlines():
            _, place, kind, *_ = line.split(b" ")
            kinds[Path(os.fsdecode(place.decode("unicode_escape").encode("latin-1")))] = os.fsdecode(kind)
    path = path.resolve()
    found = next((kinds[folder] for folder in (path, *path.parents) if folder in kinds), "")
    if _NETWORK_FILE_SYSTEM.fullmatch(found):
        raise UsageError(
            f"{path} is on a network file system ({found}), where a checkpoint is not safe. Name a folder "
            "on a local disk with --state DIR or BATCHRUN_STATE; the input and -o may stay where they are."
        )


def _is_locked(lock: int, length: int) -> bool:
    """Whether another process has locked any of that many bytes. A length of 0 is the whole file."""
    try:
        os.lockf(lock, os.F_TEST, length)
    except OSError:
        return True
    return False


def _read_holder(lock: int) -> str:
    return os.read(lock, 200).decode(errors="replace").strip()


def jobs_in(state: Path) -> list[JobFolder]:
    return [JobFolder(path.parent) for path in sorted(state.glob("*/checkpoint.db"))]


@dataclass(frozen=True)
class JobFolder:
    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.db"

    def make_downloads(self) -> Path:
        try:
            self.create()
        except OSError as error:
            raise self._unusable(error) from None
        return self.path / DOWNLOADS

    def create(self) -> None:
        _refuse_network(self.path)
        state = self.path.parent
        # A folder that the user filled is theirs; then only the job's own is closed and ignored.
        private = self.path if _has_other_files(state) else state
        private.mkdir(0o700, parents=True, exist_ok=True)
        if not (private / STATE_MARKER).exists():
            (private / STATE_MARKER).touch()
            private.chmod(0o700)
        ignore = private / ".gitignore"
        if not (ignore.exists() and ignore.stat().st_size):  # a full disk leaves it empty
            ignore.write_text("*\n")
        self.path.mkdir(0o700, exist_ok=True)

    @contextmanager
    def locked(self, *, is_brief: bool = False) -> Iterator[None]:
        """The lock dies with the process, and no child inherits it. Nothing of an earlier run is alive.

        A command that runs no rows, such as `resolve`, `is_brief`. A run waits for it to end.
        """
        deadline = time.monotonic() + BRIEF_HOLD
        while not (hold := self._take_lock(is_brief)):
            if time.monotonic() > deadline:
                raise JobLocked(
                    f"Job {self.name!r} is still held by `resolve`, `approve`, `deny` or `prune` "
                    f"({self.describe(self.holder() or '')}). Let that process go on, or end it."
                )
            time.sleep(0.05)
        lock, holder, _ = hold
        try:
            try:
                os.write(lock, holder.ljust(79).encode() + b"\n")
            except OSError as error:
                raise WriteError(f"{self.path} cannot be written: {error.strerror}.") from None
            try:
                end_leftovers(self.path)
            except OSError as error:
                raise self._unusable(error) from None
            yield
        finally:
            with _held_guard:
                os.close(lock)
                del _held[self.path]

    def _take_lock(self, is_brief: bool) -> _Hold | None:
        """None for a run that has to wait for a brief holder."""
        with _held_guard:
            if held := _held.get(self.path):
                if held.is_brief and not is_brief:
                    return None
                raise self._busy(held.holder)
            try:
                self.create()
                lock = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            except OSError as error:
                raise self._unusable(error) from None
            try:
                # A brief holder leaves the first byte unlocked, so the lock itself says which kind has it.
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB, 0, 1 if is_brief else 0)
            except OSError as error:
                is_a_runs, holder = _is_locked(lock, length=1), _read_holder(lock)
                os.close(lock)
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    raise self._unusable(error) from None
                if is_a_runs or is_brief:
                    raise self._busy(holder) from None
                return None
            # The second line tells two runs of one process apart, and those of two containers.
            since = time.strftime("%Y-%m-%d %H:%M:%S")
            holder = f"pid {os.getpid()}, since {since}\n{os.urandom(8).hex()}"
            _held[self.path] = _Hold(lock, holder, is_brief)
            return _held[self.path]

    def _unusable(self, error: OSError) -> Exception:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return WriteError(f"{self.path} cannot be written: {error.strerror}.")
        return UsageError(f"{self.path} cannot be used: {error.strerror}. Name a folder with --state DIR.")

    def _busy(self, holder: str) -> JobLocked:
        error = JobLocked(
            f"Job {self.name!r} is held by another run ({self.describe(holder)}). "
            "`batchrun status` shows its progress, and `batchrun stop` ends it."
        )
        with suppress(OSError):
            error.held_since = (self.path / "lock").stat().st_mtime
        return error

    def is_locked(self) -> bool:
        return self.holder() is not None

    def holder(self) -> str | None:
        """Who has the lock. The text is a new one each time that the lock is taken."""
        with _held_guard:
            if self.path in _held:
                return _held[self.path].holder
            try:
                lock = os.open(self.path / "lock", os.O_RDONLY)
            except OSError:
                return None
            try:
                return _read_holder(lock) if _is_locked(lock, length=0) else None
            finally:
                os.close(lock)

    @staticmethod
    def describe(holder: str) -> str:
        return holder.partition("\n")[0]

    def point_latest_at(self, batch: str) -> None:
        link, temporary = self.path / "latest", self.path / ".latest"
        try:
            (self.path / batch).mkdir(exist_ok=True)
            temporary.unlink(missing_ok=True)
            temporary.symlink_to(batch)
            temporary.replace(link)
        except OSError as error:
            raise WriteError(f"{link} cannot be written: {error.strerror}.") from None
