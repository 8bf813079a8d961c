"""One row's workspace, kept in step with its calls.

The files go with the last snapshot that counts. When a call leaves them half done, or a kill takes them
away, the workspace is made again from that snapshot before the next call.
"""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from ..checkpoint.journal import Journal
from ..checkpoint.queue import QueuedItem
from ..checkpoint.snapshots import Snapshot
from ..errors import REJECTED_TYPES, Failure
from ..limits.endpoints import STUCK_GRACE
from ..tasks.call import Call
from ..workspaces.folders import Workspaces, name_for, paths_in, remove
from .records import Records


class RowWorkspace:
    def __init__(
        self, workspaces: Workspaces, journal: Journal, queued: QueuedItem, records: Records
    ) -> None:
        self._workspaces, self._journal, self._queued, self._records = workspaces, journal, queued, records
        self._top = workspaces.root / name_for(queued.key)
        self.folder = workspaces.working_folder(self._top)
        # Snapshots: as of the last recorded step; what the next call starts from; and the last one taken.
        self._recorded = self._current = self._last_taken = b""
        self._is_restored = self._is_ready = False
        # A call that was cut off, and may still be writing.
        self._abandoned: asyncio.Future[None] | None = None
        # An agent's tools run side by side.
        self._lock = asyncio.Lock()

    async def around[T](self, call: Call, work: Coroutine[Any, Any, T], *, can_undo: bool) -> T:
        """Await a call's work here. With `can_undo`, what it leaves half done is thrown away."""
        call.ends_programs = True
        try:
            with call.deadline_paused():
                await self._make_ready()
        except BaseException:
            work.close()
            raise
        try:
            output = await work
        except BaseException as error:
            if isinstance(error, Failure) and error.type in REJECTED_TYPES:
                await self._snapshot_after(call)
            elif can_undo:
                self._is_ready, self._abandoned = False, call.abandoned or self._abandoned
            raise
        await self._snapshot_after(call)
        return output

    async def _snapshot_after(self, call: Call) -> None:
        with call.deadline_paused():
            await self.take_snapshot()

    @contextlib.asynccontextmanager
    async def checking(self, call: Call) -> AsyncIterator[None]:
        """What a check leaves behind is no part of the row's work, and must not mislead the next check."""
        call.ends_programs = True
        with call.deadline_paused():
            await self._make_ready()
            await self.take_snapshot()
            before, paths = self._current, await asyncio.to_thread(paths_in, self._top)
        yield
        with call.deadline_paused():
            await asyncio.to_thread(lambda: remove(*paths_in(self._top) - paths))
            await self.take_snapshot()
        if self._current != before:
            self._current = self._last_taken = before
            self._is_ready = False

    def undo_step(self) -> None:
        """Whatever follows starts from the last recorded step."""
        self._current, self._is_ready = self._recorded, False

    async def undo_call(self) -> None:
        """For a call that starts again within one attempt."""
        self._is_ready = False
        await self._make_ready()

    async def _make_ready(self) -> None:
        async with self._lock:
            if self._is_ready:
                return
            if not self._is_restored:
                self._workspaces.check_row(self._queued.input)
                await self._restore()
            if self._abandoned and (await asyncio.wait([self._abandoned], timeout=STUCK_GRACE))[1]:
                raise Failure("Permanent", "a call that has timed out still runs in the workspace")
            await asyncio.to_thread(remove, self._top)
            try:
                await self._workspaces.create(self._top, self._current)
            except OSError as error:
                raise Failure("Fatal", f"the workspace {self._top} cannot be made: {error}") from None
            self._is_ready = True

    async def digest(self) -> str:
        """Of the files as the last recorded step has left them."""
        await self._make_ready()
        return hashlib.sha256(self._recorded).hexdigest()

    async def _restore(self) -> None:
        """Steps from an earlier run are replayed only if their files can be put back too."""
        earlier, records = self._journal.snapshot_after_last_step(self._queued.work_id), self._records
        is_usable = earlier and earlier.kind == self._workspaces.kind and records.all_hold
        if earlier and is_usable and await self._workspaces.fits(earlier.content):
            self._recorded = self._current = self._last_taken = earlier.content
        else:
            self._journal.put_snapshot(self._queued.work_id, "step", None)
            for record in records:
                records.forget(record)
        self._is_restored = True

    async def take_snapshot(self) -> None:
        """Raises Failure."""
        async with self._lock:
            if not self._is_ready:
                return
            try:
                self._current = self._last_taken = await self._workspaces.snapshot(self._top)
            except OSError as error:
                self._is_ready = False
                raise Failure("Permanent", f"the workspace's files cannot be kept: {error}") from None

    def record_step(self, *, has_changed_files: bool = True) -> None:
        """It is committed together with the step."""
        if has_changed_files:
            self._recorded = self._current
        self._journal.put_snapshot(self._queued.work_id, "step", self._stored(self._recorded))

    def record_result(self, *, is_constant: bool) -> None:
        """A fallback's constant owes nothing to the files."""
        content = b"" if is_constant else self._current
        self._journal.put_snapshot(self._queued.work_id, "outcome", self._stored(content))
        self._journal.put_snapshot(self._queued.work_id, "step", None)

    def record_failure(self) -> None:
        """For `show`, which tells what the row had tried."""
        self._journal.put_snapshot(self._queued.work_id, "outcome", self._stored(self._last_taken))

    def _stored(self, content: bytes) -> Snapshot:
        return Snapshot(self._workspaces.kind, self._workspaces.commit, content)

    async def remove(self) -> None:
        await asyncio.to_thread(remove, *self._workspaces.files_of(self._top))
