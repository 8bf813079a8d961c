"""`workspace: empty`. A row starts with nothing, and a snapshot is a tar archive of what it has written."""

import asyncio
import io
import os
import tarfile
from pathlib import Path

from .folders import Workspaces

# In bytes. The archive passes through memory on its way to the checkpoint.
SIZE_LIMIT = 500_000_000


class EmptyWorkspaces(Workspaces):
    kind = "empty"

    async def create(self, top: Path, snapshot: bytes) -> None:
        await asyncio.to_thread(unpack, snapshot, top)

    async def fits(self, snapshot: bytes) -> bool:
        return True

    async def snapshot(self, top: Path) -> bytes:
        return await asyncio.to_thread(_pack, top)


def _pack(folder: Path) -> bytes:
    buffer = io.BytesIO()

    def entry_for(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if buffer.tell() + entry.size > SIZE_LIMIT:
            raise OSError(f"they are over {SIZE_LIMIT:,} bytes")
        # Whole seconds need no extra header, and a folder's date changes when a check leaves a file in it.
        entry.mtime = 0 if entry.isdir() else int(entry.mtime)
        return None if entry.isdev() else entry

    if not (names := sorted(os.listdir(folder))):
        return b""
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name in names:
            archive.add(folder / name, name, filter=entry_for)
    return buffer.getvalue()


def unpack(snapshot: bytes, folder: Path) -> None:
    folder.mkdir(parents=True)
    if snapshot:
        with tarfile.open(fileobj=io.BytesIO(snapshot)) as archive:
            # `_pack` has made it and follows no link, so each entry lies inside the folder.
            archive.extraction_filter = lambda entry, _: entry
            archive.extractall(folder)


def listing(snapshot: bytes) -> list[str]:
    if not snapshot:
        return []
    with tarfile.open(fileobj=io.BytesIO(snapshot)) as archive:
        return [os.fsencode(entry.name).decode(errors="replace") for entry in archive if not entry.isdir()]
