"""Everything that a run records. It gathers in memory and commits as one group."""

import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .. import jsontext
from .batches import GOOD
from .database import Checkpoint


class Event(NamedTuple):
    kind: str
    step: str
    action: str
    at: float
    work_id: int | None = None
    key: str | None = None
    attempt: int | None = None
    error_type: str | None = None
    rule: str | None = None
    seconds: float | None = None
    wait: float | None = None
    message: str | None = None
    traceback: str | None = None


class Step(NamedTuple):
    """`confirmed` is done by someone's word, so there is no output to check."""

    state: str
    fallback: str | None = None
    output: str | None = None


_SPENT = "attempts = ?, input_tokens = input_tokens + ?, output_tokens = output_tokens + ?"
_ENDED = f"{_SPENT}, version = ?, run_id = ?, finished_at = ?, deaths = 0, deferrals = 0"
_PROGRESS = f"UPDATE work SET {_SPENT}, deferrals = deferrals + ? WHERE id = ?"
_GOOD = f"""UPDATE work SET {_ENDED}, status = ?, output = ?, fallback = ?, provisional = ?,
    step = NULL, error_type = NULL, error = NULL, failing_since = NULL WHERE id = ?"""
_NO_RESULT = f"""UPDATE work SET {_ENDED}, status = ?7, error_type = ?, error = ?, provisional = ?,
    step = 'task', output = NULL, fallback = NULL,
    failing_since = iif(?7 = 'failed', coalesce(failing_since, ?5), NULL) WHERE id = ?"""
_EVENT = f"INSERT INTO events (run_id, {', '.join(Event._fields)}) VALUES (?{', ?' * len(Event._fields)})"
_STEP = "INSERT OR REPLACE INTO steps VALUES (?, ?, ?, ?, ?)"
_FORGET = "DELETE FROM steps WHERE work_key = ? AND name = ?"

# Attempts in all, and the input and output tokens that are not yet recorded.
Spent = tuple[int, int, int]


class Journal:
    def __init__(
        self,
        db: Checkpoint,
        run_id: int,
        version: str | None,
        listener: Callable[[Event], None] | None = None,
    ) -> None:
        self._db, self._run_id, self._version, self._listener = db, run_id, version, listener
        # In this order, an outcome overrules the progress that led to it.
        self._writes: dict[str, list[tuple[Any, ...]]] = {_PROGRESS: [], _GOOD: [], _NO_RESULT: []}
        self._events: list[Event] = []
        self._steps: dict[tuple[str, str], Step | None] = {}
        self._in_flight: list[int] = []

    def progress(self, work_id: int, spent: Spent, defer: bool = False) -> None:
        self._writes[_PROGRESS].append((*spent, defer, work_id))

    def good(
        self, work_id: int, spent: Spent, status: str, output: str, fallback: str | None, provisional: bool
    ) -> None:
        self._writes[_GOOD].append(
            (*spent, self._version, self._run_id, time.time(), status, output, fallback, provisional, work_id)
        )

    def no_result(
        self, work_id: int, spent: Spent, status: str, error_type: str, error: str, provisional: bool
    ) -> None:
        self._writes[_NO_RESULT].append(
            (
                *spent,
                self._version,
                self._run_id,
                time.time(),
                status,
                error_type,
                error,
                provisional,
                work_id,
            )
        )

    def event(self, event: Event) -> None:
        self._events.append(event)

    def set_step(self, work_key: str, name: str, step: Step | None) -> None:
        self._steps[work_key, name] = step

    def step(self, work_key: str, name: str) -> Step | None:
        if (work_key, name) in self._steps:
            return self._steps[work_key, name]
        query = "SELECT state, fallback, output FROM steps WHERE work_key = ? AND name = ?"
        found = self._db.execute(query, (work_key, name)).fetchone()
        return Step(*found) if found else None

    def commit(self, in_flight: Iterable[int] = ()) -> None:
        """Raises WriteError, and then keeps what it had for another try."""
        db, flying = self._db, list(in_flight)
        if flying == self._in_flight and not (any(self._writes.values()) or self._events or self._steps):
            return
        with db.transaction():
            for statement, rows in self._writes.items():
                if rows:
                    db.executemany(statement, rows)
            if self._events:
                db.executemany(_EVENT, [(self._run_id, *event) for event in self._events])
            if self._steps:
                db.executemany(_STEP, [(*key, *step) for key, step in self._steps.items() if step])
                db.executemany(_FORGET, [key for key, step in self._steps.items() if not step])
            db.execute("UPDATE runs SET in_flight = ? WHERE id = ?", (jsontext.as_text(flying), self._run_id))
        self._in_flight = flying
        for rows in self._writes.values():
            rows.clear()
        if self._events:
            events, self._events = self._events, []
            for event in events if self._listener else ():
                self._listener(event)  # type: ignore[misc]
        if self._steps:
            steps, self._steps = self._steps, {}
            if any(step and step.state == "intended" for step in steps.values()):
                db.sync()


def index_keys(db: Checkpoint) -> None:
    """Only jobs with a `cached` fallback pay for this index."""
    db.execute("CREATE INDEX IF NOT EXISTS items_by_key ON items (key)")


def last_good_output(db: Checkpoint, key: str, since: float) -> str | None:
    found = db.execute(
        f"""SELECT output FROM items JOIN work ON work.id = work_id
        WHERE key = ? AND status IN {GOOD} AND NOT provisional AND finished_at >= ?
        ORDER BY finished_at DESC LIMIT 1""",
        (key, since),
    ).fetchone()
    return found[0] if found else None
