"""The versions of a job's task, which say what made each result."""

import json
from typing import Any, NamedTuple

from .. import jsontext
from ..job.load import Job
from .database import Checkpoint
from .results_view import WORK_OUTPUT

# In a schema that batchrun has made itself, what to tell a person whose answer does not fit.
IN_WORDS = "x-batchrun-in-words"


class TaskFacts(NamedTuple):
    """The model and the description are None where there is none, or format 1 did not record it."""

    version: str
    model: str | None
    task: str | None


class AnswerTerms(NamedTuple):
    """What a task means for the answers of people."""

    schema: dict[str, Any] | None
    # Then two rows that read the same may still differ.
    has_attachments: bool


def answer_terms(db: Checkpoint, version: str) -> AnswerTerms:
    query = "SELECT output_schema, has_attachments FROM tasks WHERE version = ?"
    schema, has_attachments = db.execute(query, (version,)).fetchone()
    if "task.embed" in stored_parts(db, version):
        return AnswerTerms(_vector_schema(db, version), bool(has_attachments))
    return AnswerTerms(json.loads(schema or "null"), bool(has_attachments))


def _vector_schema(db: Checkpoint, version: str) -> dict[str, Any]:
    """A list of as many numbers as the task has given, once it has given any."""
    query = f"""SELECT json_array_length({WORK_OUTPUT}) AS size FROM work
        WHERE version = ? AND fallback IS NULL AND size > 0 LIMIT 1"""
    schema: dict[str, Any] = {"type": "array", "items": {"type": "number"}}
    if not (found := db.execute(query, (version,)).fetchone()):
        return schema | {"minItems": 1, IN_WORDS: "a vector is a list of numbers"}
    (size,) = found
    return schema | {"minItems": size, "maxItems": size, IN_WORDS: f"a vector is a list of {size:,} numbers"}


def known_version(db: Checkpoint, job: Job) -> str | None:
    """The version that this task has run under.

    Format 1 saw less of a task. The first to run that looks the same to it is taken for that version.
    """
    if found := db.execute("SELECT version FROM tasks WHERE fingerprint = ?", (job.fingerprint,)).fetchone():
        return str(found[0])
    if not db.has("SELECT 1 FROM tasks WHERE fingerprint IS NULL"):
        return None
    version = jsontext.digest(job.format_1_parts)[:12]
    return version if is_from_format_1(db, version) else None


def is_from_format_1(db: Checkpoint, version: str) -> bool:
    """True only until the task runs again."""
    return db.has("SELECT 1 FROM tasks WHERE version = ? AND fingerprint IS NULL", (version,))


def put_task(db: Checkpoint, version: str, job: Job) -> None:
    # A schema may have an infinite bound, which only the standard library's JSON keeps.
    parts, schema = jsontext.dumps(job.parts), json.dumps(job.output_schema, default=str)
    db.execute(
        "INSERT OR REPLACE INTO tasks VALUES (?, ?, ?, ?, ?, ?, ?)",
        (version, job.fingerprint, parts, job.model, job.description, schema, job.has_attachments),
    )


def has_other_versions(db: Checkpoint, version: str) -> bool:
    return db.has("SELECT 1 FROM tasks WHERE version != ?", (version,))


def stored_parts(db: Checkpoint, version: str) -> dict[str, str]:
    """A digest of each part of that version."""
    (parts,) = db.execute("SELECT parts FROM tasks WHERE version = ?", (version,)).fetchone()
    return dict(jsontext.loads(parts))


def versions_with_part(db: Checkpoint, name: str) -> set[str]:
    query = "SELECT version FROM tasks, json_each(parts) part WHERE part.key = ?"
    return {version for (version,) in db.execute(query, (name,))}


def changed_parts(db: Checkpoint, version: str, job: Job) -> list[str]:
    """The names of the parts in which today's task differs from that version."""
    before = stored_parts(db, version)
    now = job.format_1_parts if is_from_format_1(db, version) else job.parts
    return sorted(part for part in before | now if before.get(part) != now.get(part))


def task_facts(db: Checkpoint) -> dict[str, TaskFacts]:
    """By version."""
    return {row[0]: TaskFacts(*row) for row in db.execute("SELECT version, model, description FROM tasks")}
