"""A file of requests for OpenAI's batch API, which says for itself what its task, model and key are."""

import contextlib
import gzip
import json
import zlib
from pathlib import Path
from typing import Any

from ..errors import UsageError
from .kinds import TASK_KINDS
from .load import JobSource, salvage
from .locations import location_of
from .task_settings import TASK_KEYS

_LONGEST_LINE = 64_000_000
# Or blank ones, before the first request.
_MOST_BROKEN_LINES = 10


def first_request(path: Path) -> dict[str, Any] | None:
    """None unless it is such a file. A pipe is left unread, and damage is for the source to report."""
    with contextlib.suppress(OSError, EOFError, zlib.error):
        if path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson")) and path.is_file():
            match line := _first_value(path):
                case {"custom_id": _, "url": str(), "body": dict()}:
                    return dict(line)
    return None


def _first_value(path: Path) -> Any:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as file:
        encoding = json.detect_encoding(file.read(4))
    with opener(path, "rt", encoding=encoding, errors="replace") as file:
        for _ in range(_MOST_BROKEN_LINES + 1):
            with contextlib.suppress(ValueError, RecursionError):
                return json.loads(file.readline(_LONGEST_LINE))
    return None


def with_request_defaults(source: JobSource, path: Path | None) -> JobSource:
    """Fill in what the job leaves unsaid, unless it has a task of its own for the lines."""
    task = salvage(source, "task") or {}
    if not isinstance(task, dict) or task.get("messages", "body") not in ("body", "body.messages"):
        return source
    has_own_task = any(
        key not in TASK_KEYS or key in TASK_KINDS.built_in for key in task.keys() - {"messages"}
    )
    if has_own_task or not isinstance(reading := salvage(source, "input") or {}, dict):
        return source
    if not path and isinstance(reading.get("path"), str):
        with contextlib.suppress(UsageError):
            location = location_of(reading["path"], source.folder, "input.path")
            path = location if isinstance(location, Path) else None
    if not (path and (request := first_request(path))):
        return source
    defaults = {"task.messages": "body"}
    if "key" not in reading:
        defaults["input.key"] = "custom_id"
    if "model" not in task and "model" in request["body"]:
        defaults["task.model"] = f"openai/{request['body']['model']}"
    if "protocol" not in task and request["url"].endswith("/responses"):
        defaults["task.protocol"] = "responses"
    return source.overridden(defaults)
