"""The processes that one run starts. Each is marked, so that it can be ended with all that it has started."""

import asyncio
import atexit
import contextlib
import contextvars
import itertools
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .. import marks
from ..errors import UsageError
from ..marks import Family

FIRST_PAUSE, LONGEST_PAUSE = 0.002, 0.25
# The shell waits for its stdin to close, which happens however batchrun dies. It starts far faster than
# Python, and its command line names neither Python nor batchrun, so a kill by either name misses it.
_WATCHER = 'read -r line; exec "$PROGRAM" -I -S "$SCRIPT" "$@"'

_thread = threading.local()
# Set if this process does nothing but one run.
_claimed: Children | None = None
_watchers: set[subprocess.Popen[bytes]] = set()


class _Wait(NamedTuple):
    family: Family
    kills: bool
    over: asyncio.Future[None]


class Children:
    def __init__(self, mark: int | None = None) -> None:
        self.mark, self.owner = mark or marks.new_mark(), marks.this_process()
        # The system's ids of the threads that may be in the job's code. Nothing can end those.
        self.busy_threads: set[int] = set()
        self.is_over = False
        # A run that another run has started stays part of that one.
        self.outer_marks, self.outer_limit = os.environ.get(marks.VARIABLE, ""), marks.own_limit()
        self._numbers = itertools.count()
        self._table = marks.Table(self.owner)
        self._waits: list[_Wait] = []
        self._next_look: asyncio.Handle | None = None
        self._watcher: subprocess.Popen[bytes] | None = None

    def new_mark(self) -> int:
        return self.mark + 1 + next(self._numbers) % (marks.MARKS_PER_RUN - 1)

    def variable(self, mark: int) -> dict[str, str]:
        return {marks.VARIABLE: f"{self.outer_marks},{mark}".lstrip(",")}

    def start(
        self, mark: int, arguments: Sequence[str], env: Mapping[bytes, bytes], **options: Any
    ) -> subprocess.Popen[bytes]:
        """In a session of its own, out of Ctrl-C's reach."""
        env = {**env, marks.VARIABLE.encode(): os.fsencode(self.variable(mark)[marks.VARIABLE])}
        with _passing_on(mark):
            # The empty context keeps it from being taken for a program that the job's code has started.
            process = contextvars.Context().run(
                lambda: subprocess.Popen(arguments, env=env, start_new_session=True, **options)
            )
        marks.set_limit(process.pid, mark)
        return process

    def end(self, mark: int, session: int | None = None) -> asyncio.Future[None]:
        """Kill the processes with this mark or in this session. The future is done once all are dead."""
        return self._wait(Family(mark, self.owner, session), kills=True)

    def ended(self, mark: int) -> asyncio.Future[None]:
        """The future is done once the processes with this mark have ended by themselves."""
        return self._wait(Family(mark, self.owner), kills=False)

    def _wait(self, family: Family, kills: bool) -> asyncio.Future[None]:
        loop = asyncio.get_running_loop()
        self._waits.append(_Wait(family, kills, loop.create_future()))
        # Calls that end together share one reading of the table.
        if self._next_look:
            self._next_look.cancel()
        self._next_look = loop.call_soon(self._look, FIRST_PAUSE)
        return self._waits[-1].over

    def _look(self, pause: float) -> None:
        # With no file handle to spare nothing is known, and the next look tries again.
        with contextlib.suppress(OSError):
            table = self._table.read()
            for family, kills, over in self._waits:
                alive = family.kill(table) if kills else family.alive(table)
                if not (alive or over.done()):
                    over.set_result(None)
        self._waits = [wait for wait in self._waits if not wait.over.done()]
        if self._waits:
            loop = asyncio.get_running_loop()
            self._next_look = loop.call_later(pause, self._look, min(pause * 2, LONGEST_PAUSE))

    def watch(self) -> None:
        """From here on, they are killed if this process dies."""
        numbers = self.mark, self.owner.pid, self.owner.started, self.owner.session
        try:
            self._watcher = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHER, "watcher", *map(str, numbers)],
                env={
                    **os.environ,
                    **self.variable(self.mark),
                    "PROGRAM": sys.executable,
                    "SCRIPT": os.path.abspath(marks.__file__),
                },
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                cwd="/",
                start_new_session=True,
            )
        except OSError as error:
            raise UsageError(
                f"/bin/sh, which ends a killed run's processes, cannot be started: {error.strerror}. "
                "Check that it exists, and that `ulimit -u` and `ulimit -n` leave room."
            ) from None
        _watchers.add(self._watcher)

    def close(self) -> None:
        self.is_over = True
        if not (watcher := self._watcher) or watcher not in _watchers:
            return
        # A thread may start one more program before this process is gone, so then the watcher stays.
        if self is _claimed and self.busy_threads:
            marks.end_run(self.mark, self.owner, spared=watcher.pid)
            return
        _watchers.discard(watcher)
        assert watcher.stdin
        # If this is interrupted, the watcher finds its stdin closed and finishes the work.
        with watcher.stdin, contextlib.suppress(OSError):
            marks.end_run(self.mark, self.owner, spared=watcher.pid)
            watcher.kill()
            watcher.wait()


def current() -> Children:
    """Those of the run that this thread works for."""
    children: Children = _thread.children
    return children


@contextlib.contextmanager
def as_current(children: Children) -> Iterator[None]:
    outer, _thread.children = getattr(_thread, "children", None), children
    try:
        yield
    finally:
        _thread.children = outer


def _forget_runs() -> None:
    """A fork is no run, and if it kept a watcher's pipe open it would hide the run's death."""
    global _claimed
    _claimed = None
    while _watchers:
        if pipe := _watchers.pop().stdin:
            pipe.close()


os.register_at_fork(after_in_child=_forget_runs)


def claim_process() -> None:
    """Say that this process exists for one run, so that whatever it starts in any way is that run's."""
    global _claimed
    _claimed = Children()
    os.environ.update(_claimed.variable(_claimed.mark))
    marks.set_limit(0, _claimed.mark)
    # Handlers run in reverse order, so the job's code can first close its own pools and browsers.
    atexit.register(_claimed.close)


@contextlib.contextmanager
def of_new_run() -> Iterator[Children]:
    children = _claimed if _claimed and not _claimed._watcher else Children()
    try:
        with as_current(children):
            yield children
    finally:
        if children is not _claimed:
            children.close()


@contextlib.contextmanager
def _passing_on(limit: int) -> Iterator[None]:
    """Let a child have this limit from its first instant. In a host program, strangers would get it too."""
    if not _claimed:
        yield
        return
    marks.set_limit(0, limit)
    try:
        yield
    finally:
        marks.set_limit(0, _claimed.mark)


def start_apart(arguments: Sequence[str], env: Mapping[str, str], **options: Any) -> subprocess.Popen[bytes]:
    """Start a program that is no part of this process's run, and so is not ended with it."""
    if not _claimed:
        return subprocess.Popen(arguments, env=env, start_new_session=True, **options)
    env = {**env, marks.VARIABLE: _claimed.outer_marks}
    with _passing_on(_claimed.outer_limit):
        return subprocess.Popen(arguments, env=env, start_new_session=True, **options)
