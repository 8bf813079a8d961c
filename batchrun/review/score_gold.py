"""A job's gold column: remembering which it is, and whether the task gets to see it."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoint.batches import StoredBatch
from ..checkpoint.folder import JobFolder
from ..errors import UsageError, WriteError
from ..job import values
from ..job.load import JobSource
from ..job.templates import Template
from ..sinks.atomic import replacing

_TEMPLATE_KEYS = ("prompt", "system", "embed", "command")


class Gold(NamedTuple):
    """As a person has asked for it."""

    column: str
    field: str | None = None


def _file(folder: JobFolder) -> Path:
    # It is not in the checkpoint, which a run may hold.
    return folder.path / "gold.json"


def remember(folder: JobFolder, gold: Gold) -> None:
    """For the report and the live page. A state folder that is read-only can still be scored."""
    with suppress(WriteError), replacing(_file(folder)) as file:
        json.dump(gold._asdict(), file)


def remembered(folder: JobFolder) -> Gold | None:
    with suppress(OSError, ValueError):
        match json.loads(_file(folder).read_bytes()):
            case {"column": str(column), "field": str() | None as field}:
                return Gold(column, field)
    return None


def template_reading(batch: StoredBatch, column: str) -> str | None:
    """The key of a template that puts this column before the task. What a function reads is not known."""
    if not batch.job or column.casefold() not in batch.layout.visible_columns:
        return None
    source = JobSource.from_json(batch.job).with_commands()
    settings = dict(_settings_in(source.written.get("task"), "task"))
    for key, value in source.overrides.items():
        settings |= _settings_in(value, key)
    for key, value in settings.items():
        if not key.startswith("task.") or key.rpartition(".")[2] not in _TEMPLATE_KEYS:
            continue
        # A file that it includes may be gone by now.
        with suppress(UsageError):
            words = value if isinstance(value, list) else [value]
            text = " ".join(values.check(values.TemplateText, word, key) for word in words if word != "")
            # A template that reads no one column reads the whole row.
            read = {(read.column or column).casefold() for read in Template(text, key, source.folder).reads}
            if column.casefold() in read:
                return key
    return None


def _settings_in(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Each one under its dotted key."""
    if key.rpartition(".")[2] in _TEMPLATE_KEYS:
        yield key, value
    elif isinstance(value, dict | list):
        for name, entry in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _settings_in(entry, f"{key}.{name}")
