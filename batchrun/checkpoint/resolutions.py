"""The rows that `resolve` is given, and recording what a person has said of them."""

import time
from collections.abc import Collection
from typing import NamedTuple

from .. import jsontext
from ..events import Event, EventKind
from . import answers
from .actions import PUT_ACTION
from .batches import StoredBatch
from .database import Checkpoint
from .inbox import Resolution, Ruling, Word
from .journal import Journal


class Target(NamedTuple):
    """A row as it stands."""

    row: int
    key: str
    work_id: int
    status: str
    error_type: str | None
    attempts: int
    input: str
    output: str | None
    given_by: str | None
    finished_at: float | None
    digest: bytes


def targets(db: Checkpoint, batch: StoredBatch, column: str, values: Collection[str | int]) -> list[Target]:
    """The rows that have one of these values as their `key`, `row` or `error_type`."""
    query = f"""SELECT {", ".join(Target._fields[:-1])}, (SELECT digest FROM contents WHERE id = content_id)
        FROM results WHERE batch_id = ? AND {column} IN (SELECT value FROM json_each(?)) ORDER BY row"""
    return list(map(Target._make, db.execute(query, (batch.id, jsontext.dumps(list(values))))))


def record(
    db: Checkpoint, batch: StoredBatch, resolution: Resolution, running: Collection[int] | None
) -> list[int]:
    """Returns the work that is settled by it. `running` is None unless a run is under way."""
    # In the middle of a run, a later run of the batch would pass for one that has reported its failures.
    run_id = db.execute(
        "INSERT INTO runs (batch_id, command, started_at, ended_at) VALUES (?1, 'resolve', ?2, ?2)",
        (batch.id if running is None else None, time.time()),
    ).lastrowid
    journal, settled = Journal(db, run_id or 0, batch.version), []
    now = {each.row: each for each in targets(db, batch, "row", [each.row for each in resolution.rulings])}
    for ruling in resolution.rulings:
        target = now[ruling.row]
        if has_taken_effect(ruling, target):
            continue
        is_as_seen = target.finished_at == ruling.finished_at and target.work_id not in (running or ())
        if is_as_seen:
            db.executemany(PUT_ACTION, ruling.actions)
        if ruling.word is Word.ANSWER:
            assert ruling.output
            answers.put(db, batch, target.row, target.work_id, ruling.output)
            said = "answered by a person"
        elif ruling.word is Word.UNDO:
            answers.take_back(db, target.work_id)
            said = "a person's answer was taken back"
        elif is_as_seen:
            said = _end_by_hand(db, journal, ruling, target)
        else:
            said = f"not marked {ruling.word}, as a run had gone on with the row"
        if ruling.word is Word.ANSWER or (is_as_seen and ruling.word is not Word.UNDO):
            settled.append(target.work_id)
        event = Event(EventKind.RESOLVE, "task", said, time.time(), target.work_id, target.key)
        journal.event(event._replace(answer=target.output))
    journal.commit()
    return settled


def _end_by_hand(db: Checkpoint, journal: Journal, ruling: Ruling, target: Target) -> str:
    """Returns the words for its history."""
    spent = target.attempts, 0, 0, 0, None, None
    if ruling.word is Word.DONE:
        status = "retried" if target.attempts > 1 else "succeeded"
        journal.good(target.work_id, spent, status, ruling.output or "null", None, False)
    else:
        answers.take_back(db, target.work_id)
        reason = "resolved by hand" + (f" after {target.error_type}" if target.error_type else "")
        journal.no_result(target.work_id, spent, "skipped", "Skip", reason, False)
    return f"marked {ruling.word} by hand"


def has_taken_effect(ruling: Ruling, target: Target) -> bool:
    match ruling.word:
        case Word.ANSWER:
            return bool(target.given_by) and target.output == ruling.output
        case Word.UNDO:
            return not target.given_by
        case Word.DONE:
            return target.output is not None
        case Word.SKIP:
            return target.status == "skipped" and target.finished_at != ruling.finished_at
