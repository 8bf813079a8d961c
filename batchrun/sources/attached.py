"""A row's attachments are part of what it is: a new image under the old name is a changed row."""

import contextlib
import functools
import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from .. import jsontext
from ..errors import Failure
from ..job.attachments import Attachments
from ..job.load import Job
from ..job.row import Row
from ..job.task_parts import parts_of
from .rows import InputRow, row_digest


class Attached:
    def __init__(self, attachments: list[Attachments]) -> None:
        self._attachments = attachments
        self._all = hashlib.sha256()
        # One file may be attached to every row.
        self._content = functools.lru_cache(256)(_content)

    @property
    def digest(self) -> str:
        """Of every file that `identify` has met."""
        return self._all.hexdigest()

    def identify(self, rows: Iterable[InputRow]) -> Iterator[InputRow]:
        for number, line, key, digest, text, ignored, verdict, reason in rows:
            contents = b""
            for attachments in () if verdict else self._attachments:
                # A name that cannot be filled in yet comes from a step, or fails when its row runs.
                with contextlib.suppress(Failure):
                    places = attachments.places(Row(jsontext.loads(text)))
                    contents += b"".join(self._content(place) for place in places if isinstance(place, Path))
            self._all.update(contents)
            whole = row_digest(digest + contents) if contents else digest
            yield number, line, key, whole, text, ignored, verdict, reason


def _content(path: Path) -> bytes:
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
    return b"missing"


def attachments_of(job: Job) -> Attached | None:
    written = [name for part in parts_of(job.settings.task) for name in part.attachments]
    each = [Attachments([name], job.source.folder, "task.attachments") for name in written]
    return Attached(each) if each else None
