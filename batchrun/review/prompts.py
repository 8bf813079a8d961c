"""What a plain prompt said for a row. It is not stored, so it is filled in again."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from .. import jsontext
from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint
from ..checkpoint.versions import stored_parts
from ..errors import Failure, UsageError
from ..job import values
from ..job.includes import included_files
from ..job.load import JobSource
from ..job.row import Row
from ..job.templates import Template
from .narrative import Line


def prompt_lines(db: Checkpoint, batch: StoredBatch, item: dict[str, Any]) -> Iterator[Line]:
    """Only where the template, and each file that it includes, is still the one that the row ran with."""
    if not batch.job or not item["version"] or item["status"] == "pending" or item["step"] == "input":
        return
    source = JobSource.from_json(batch.job)
    parts = stored_parts(db, item["version"])
    for key in ("system", "prompt", "embed"):
        where = f"task.{key}"
        if where not in parts:
            continue
        with suppress(UsageError, Failure):
            written = source.overrides.get(where) or source.written.get("task", {}).get(key)
            text = values.check(values.TemplateText, written, where)
            files = included_files(text, source.folder, where)
            texts = {where: text} | {f"{where} ({name})": content for name, content in files.items()}
            if all(parts.get(name) == jsontext.digest(content) for name, content in texts.items()):
                row = Row(jsontext.loads(item["input"]))
                yield Line(key.capitalize(), Template(text, where, source.folder).render(row))
