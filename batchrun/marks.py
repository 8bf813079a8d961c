"""Find and end the processes that descend from a run, by a mark that they inherit.

A mark is a random number, so no pid is ever trusted. It travels in two ways. One is an environment variable.
The other is the limit on file locks, which Linux has long ignored and which a process keeps even if it
clears its environment, closes its files and leaves its session.

A run's watcher runs this file as a script, so it imports only the standard library.
"""

import contextlib
import os
import resource
import signal
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

# It lists marks, with the outermost run's first.
VARIABLE = "BATCHRUN_MARKS"
# A run's mark is a multiple of this. Each of its commands and workers has one of the numbers that follow.
MARKS_PER_RUN = 1 << 22
# How long processes that were killed are waited for.
ENDING_TIME = 10.0
HAS_PROC = sys.platform == "linux" and os.path.exists("/proc/self/stat")
_RLIMIT_LOCKS = 10
# A machine that never stops starting processes must not keep one look going for ever.
_MOST_LISTINGS = 100


class Process(NamedTuple):
    pid: int
    # In clock ticks since the machine started, or 0 if the system does not say.
    started: int
    session: int
    parent: int = 0
    group: int = 0
    is_alive: bool = True
    limit: int = resource.RLIM_INFINITY
    marks: tuple[int, ...] = ()


def new_mark() -> int:
    # The top bit keeps it far from any limit that a person would set.
    return (1 << 62) + int.from_bytes(os.urandom(5)) * MARKS_PER_RUN


def run_of(mark: int) -> int:
    return mark - mark % MARKS_PER_RUN


def own_limit() -> int:
    return resource.getrlimit(_RLIMIT_LOCKS)[0] if HAS_PROC else resource.RLIM_INFINITY


def set_limit(pid: int, mark: int) -> None:
    """Where this is refused, the variable alone carries the mark."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, ValueError):
            resource.prlimit(pid, _RLIMIT_LOCKS, (mark, resource.RLIM_INFINITY))


def this_process() -> Process:
    return look_up(os.getpid()) or Process(os.getpid(), 0, os.getsid(0))


def look_up(pid: int) -> Process | None:
    """A process or a thread, without its marks."""
    if not (HAS_PROC and (stat := _read(pid, "stat"))):
        return None
    fields = stat.rpartition(b")")[2].split()
    parent, group, session = map(int, fields[1:4])
    # A process is shown as dead once its first thread is, though others may still run.
    is_alive = fields[0] not in (b"Z", b"X") or int(fields[17]) > 1
    return Process(pid, int(fields[19]), session, parent, group, is_alive)


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except FileNotFoundError, ProcessLookupError, PermissionError:
        return b""


def _marks_in(variables: list[bytes]) -> tuple[int, ...]:
    prefix = f"{VARIABLE}=".encode()
    value = next((entry.removeprefix(prefix) for entry in variables if entry.startswith(prefix)), b"")
    return tuple(int(word) for word in value.split(b",") if word.isdigit() and len(word) < 20)


def _with_marks(process: Process) -> Process:
    limit = _read(process.pid, "limits").partition(b"Max file locks")[2].split()[:1]
    return process._replace(
        limit=int(limit[0]) if limit and limit[0].isdigit() else resource.RLIM_INFINITY,
        marks=_marks_in(_read(process.pid, "environ").split(b"\0")),
    )


def _ask_ps() -> Iterator[Process]:
    import subprocess

    command = ["ps", "axeww", "-o", "pid=", "-o", "ppid=", "-o", "pgid=", "-o", "stat=", "-o", "command="]
    listing = subprocess.run(command, capture_output=True, env={"PATH": os.defpath}).stdout
    for words in map(bytes.split, listing.splitlines()):
        with contextlib.suppress(OSError, ValueError, IndexError):
            pid, parent, group = map(int, words[:3])
            is_alive = not words[3].startswith(b"Z")
            yield Process(pid, 0, os.getsid(pid), parent, group, is_alive, marks=_marks_in(words[4:]))


class Table:
    """The processes that may descend from `owner`, which is the process of a run."""

    def __init__(self, owner: Process) -> None:
        self._owner = owner
        # Each is read only once. A pid that is used again has another inode.
        self._too_old: set[tuple[str, int]] = set()

    def read(self) -> list[Process]:
        found = self._read_proc() if HAS_PROC else _ask_ps()
        return [process for process in found if process[:2] != self._owner[:2] and process.pid != os.getpid()]

    def _read_proc(self) -> Iterator[Process]:
        seen = set(self._too_old)
        # A process may fork and exit after it is listed, so the list is read until it has nothing new.
        for _ in range(_MOST_LISTINGS):
            listed = {(entry.name, entry.inode()) for entry in os.scandir("/proc") if entry.name.isdigit()}
            if not (new := listed - seen):
                return
            seen |= new
            for name, inode in new:
                if not (process := look_up(int(name))):
                    continue
                if process.started < self._owner.started:
                    self._too_old.add((name, inode))
                else:
                    yield _with_marks(process)


class Family:
    """The processes that have a mark, and those that provably descend from them."""

    def __init__(self, mark: int, owner: Process, session: int | None = None) -> None:
        """`session` is one that was made for the first of them."""
        self._marks = {mark}
        self._sessions = {session} if session else set()
        # These also hold processes that have nothing to do with the run.
        self._shared_sessions = {owner.session, os.getsid(0)}
        self._has_left_shared_sessions = bool(session)
        self._known: set[tuple[int, int]] = set()

    def _is_ours(self, mark: int) -> bool:
        return mark in self._marks or run_of(mark) in self._marks

    def _includes(self, process: Process, pids: set[int]) -> bool:
        if self._has_left_shared_sessions and process.session in self._shared_sessions:
            return False
        return (
            process.parent in pids
            or process.session in self._sessions
            or (process.pid, process.started) in self._known
            or any(map(self._is_ours, (process.limit, *process.marks)))
        )

    def _learn_from(self, process: Process) -> None:
        self._known.add((process.pid, process.started))
        # A variable may be copied into a service's session, but a limit can only be inherited.
        made_its_session = process.pid == process.session or self._is_ours(process.limit)
        if made_its_session and process.session not in self._shared_sessions:
            self._sessions.add(process.session)
        # The marks that follow one of ours are those of runs that were started inside this one.
        for outer, inner in zip(process.marks, process.marks[1:], strict=False):
            if self._is_ours(outer):
                self._marks.add(run_of(inner))

    def alive(self, table: list[Process]) -> list[Process]:
        # The number of a session that has emptied may be given to a stranger.
        self._sessions &= {process.session for process in table}
        pids, known = set[int](), self._known.copy()
        while new := [other for other in table if other.pid not in pids and self._includes(other, pids)]:
            for process in new:
                pids.add(process.pid)
                self._learn_from(process)
        # One that is first seen dead may have forked just before, so it counts until the next look.
        members = (process for process in table if process.pid in pids)
        return [process for process in members if process.is_alive or process[:2] not in known]

    def kill(self, table: list[Process]) -> list[Process]:
        """Returns those that were alive. They take a moment to die, so ask again until there are none."""
        alive = self.alive(table)
        # A signal to a whole group also reaches what has been forked since the table was read.
        targets = {-process.group if process.session in self._sessions else process.pid for process in alive}
        # All are stopped first, or a script would go on to its next line when its child died.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for target in targets - {0, -1}:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(target, number)
        return alive


def end_run(mark: int, owner: Process, spared: int | None = None) -> list[Process]:
    """Kill what descends from a run and wait for it. Returns the processes that would not die."""
    family, table = Family(mark, owner), Table(owner)
    deadline, pause = time.monotonic() + ENDING_TIME, 0.001
    while alive := family.kill([process for process in table.read() if process.pid != spared]):
        if time.monotonic() > deadline:
            break
        time.sleep(pause)
        pause = min(pause * 2, 0.05)
    return alive


if __name__ == "__main__":
    _mark, _pid, _started, _session = map(int, sys.argv[1:])
    end_run(_mark, Process(_pid, _started, _session))
