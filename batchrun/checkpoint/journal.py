"""Everything that a run records. It gathers in memory and commits as one group."""

import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from .. import jsontext
from ..events import Event, Listener
from ..jsontext import Stored
from .actions import PUT_ACTION, PUT_IDENTITY, Action, ActionState, Identity
from .batches import GOOD, RESULT_OF_WORK
from .calls import DROP_CALL, PUT_CALL, PUT_VECTOR, REUSE_CALL, Asker
from .database import Checkpoint
from .snapshots import FORGET_SNAPSHOT, PUT_SNAPSHOT, Snapshot, Stage, after_last_step
from .steps import StepRecord


class Spending(NamedTuple):
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cost_usd: float | None = None
    unconfirmed_usd: float = 0.0
    dearest_usd: float = 0.0
    replayed: int = 0


# Attempts in all; then what is not yet recorded: input, output and cached tokens, cost, and seconds in calls.
Spent = tuple[int, int, int, int, float | None, float | None]

_SPENT = """attempts = ?, input_tokens = input_tokens + ?, output_tokens = output_tokens + ?,
    cached_tokens = cached_tokens + ?, cost_usd = coalesce(cost_usd + ?5, ?5, cost_usd),
    seconds = coalesce(seconds + ?6, ?6, seconds)"""
_ENDED = f"{_SPENT}, version = ?, run_id = ?, finished_at = ?, deaths = 0, deferrals = 0"
_PROGRESS = f"UPDATE work SET {_SPENT}, deferrals = deferrals + ? WHERE id = ?"
_GOOD = f"""UPDATE work SET {_ENDED}, status = ?, output = ?, fallback = nullif(?, ''), provisional = ?,
    agreement = nullif(?, 0), audit_id = NULL,
    step = NULL, error_type = NULL, error = NULL, failing_since = NULL WHERE id = ?"""
_NO_RESULT = f"""UPDATE work SET {_ENDED}, status = ?10, error_type = ?, error = ?, provisional = ?, step = ?,
    output = NULL, fallback = NULL,
    failing_since = iif(?10 = 'failed', coalesce(failing_since, ?8), NULL) WHERE id = ?"""
_EVENT = f"INSERT INTO events (run_id, {', '.join(Event._fields)}) VALUES (?{', ?' * len(Event._fields)})"
_STEP_FIELDS = ", ".join(StepRecord._fields)
_STEP = f"""INSERT OR REPLACE INTO steps (work_id, version, at, {_STEP_FIELDS})
    VALUES (?, ?, ?{", ?" * len(StepRecord._fields)})"""
_UNPROVEN = "UPDATE work SET deferrals = 1 WHERE id = ?"
_BATCH_REPLY_USED = "DELETE FROM submitted WHERE work_id = ?"
_FORGET = "DELETE FROM steps WHERE work_id = ? AND name = ?"
_RUN = f"UPDATE runs SET in_flight = ?, {' = ?, '.join(Spending._fields)} = ? WHERE id = ?"


class Journal:
    def __init__(
        self,
        db: Checkpoint,
        run_id: int,
        version: str,
        listener: Listener | None = None,
    ) -> None:
        self._db, self.run_id, self.version, self._listener = db, run_id, version, listener or Listener()
        # In this order, an outcome overrules the progress that led to it.
        self._writes: dict[str, list[tuple[Any, ...]]] = {
            _PROGRESS: [],
            _GOOD: [],
            _NO_RESULT: [],
            _UNPROVEN: [],
            _BATCH_REPLY_USED: [],
            DROP_CALL: [],
            REUSE_CALL: [],
            PUT_CALL: [],
            PUT_VECTOR: [],
            PUT_IDENTITY: [],
            PUT_ACTION: [],
        }
        self._has_intent = False
        self._events: list[Event] = []
        # Each with its time, or None if it is to be deleted.
        self._steps: dict[tuple[int, str], tuple[StepRecord, float | None]] = {}
        # None for one that is to be deleted.
        self._snapshots: dict[tuple[int, Stage], Snapshot | None] = {}
        self.spending = Spending()
        self._standing: tuple[list[int], Spending] = [], self.spending

    def progress(self, work_id: int, spent: Spent, defer: bool = False) -> None:
        self._writes[_PROGRESS].append((*spent, defer, work_id))

    def good(
        self,
        work_id: int,
        spent: Spent,
        status: str,
        output: Stored,
        fallback: str | None,
        provisional: bool,
        version: str | None = None,
        agreement: float = 0,
    ) -> None:
        ended = *spent, version or self.version, self.run_id, time.time()
        # sqlite3 takes several times as long to bind None or a bool as it does text or an int.
        result = status, output, fallback or "", int(provisional), agreement
        self._writes[_GOOD].append((*ended, *result, work_id))

    def no_result(
        self,
        work_id: int,
        spent: Spent,
        status: str,
        error_type: str,
        error: str,
        provisional: bool,
        step: str = "task",
    ) -> None:
        ended = *spent, self.version, self.run_id, time.time()
        self._writes[_NO_RESULT].append((*ended, status, error_type, error, provisional, step, work_id))

    def unproven(self, work_id: int) -> None:
        """Its failure may be an outage's, and so does not stand in the next run."""
        self._writes[_UNPROVEN].append((work_id,))

    def batch_reply_used(self, work_id: int) -> None:
        self._writes[_BATCH_REPLY_USED].append((work_id,))

    def event(self, event: Event) -> None:
        self._events.append(event)

    def put_step(self, work_id: int, step: StepRecord) -> None:
        self._steps[work_id, step.name] = step, time.time()

    def forget_step(self, work_id: int, step: StepRecord) -> None:
        self._steps[work_id, step.name] = step, None

    def steps(self, work_id: int) -> list[tuple[StepRecord, bool]]:
        """Those that are committed, each with whether today's task made it."""
        query = f"SELECT {_STEP_FIELDS}, version = ? FROM steps WHERE work_id = ? ORDER BY +id"
        return [(StepRecord(*row[:-1]), row[-1]) for row in self._db.execute(query, (self.version, work_id))]

    def put_snapshot(self, work_id: int, stage: Stage, snapshot: Snapshot | None) -> None:
        """None deletes it."""
        self._snapshots[work_id, stage] = snapshot

    def snapshot_after_last_step(self, work_id: int) -> Snapshot | None:
        return after_last_step(self._db, work_id)

    def put_call(
        self, request: bytes, asker: Asker, text: Stored | None, turn: str | None, receipt: str
    ) -> None:
        self._writes[PUT_CALL].append((request, *asker, self.run_id, text, turn, receipt))

    def put_vector(self, request: bytes, asker: Asker, output: Stored, receipt: str) -> None:
        self._writes[PUT_VECTOR].append((request, *asker, self.run_id, output, receipt))

    def reuse_call(self, call_id: int, asker: Asker) -> None:
        """The reply is this row's from now on."""
        self._writes[REUSE_CALL].append((*asker, call_id))

    def drop_call(self, request: bytes | None, key: str, step: str) -> None:
        self._writes[DROP_CALL].append((request, key, step))

    def put_identity(self, identity: Identity) -> None:
        self._writes[PUT_IDENTITY].append(identity)

    def put_action(self, action: Action) -> None:
        self._writes[PUT_ACTION].append(action)
        if action.state is ActionState.INTENDED:
            self._has_intent = True

    def commit(self, in_flight: Iterable[int] = ()) -> None:
        """Raises WriteError, and then keeps what it had for another try."""
        db, standing = self._db, (list(in_flight), self.spending)
        has_news = any(self._writes.values()) or self._events or self._steps or self._snapshots
        if standing == self._standing and not has_news:
            return
        with db.transaction():
            for statement, rows in self._writes.items():
                if rows:
                    db.executemany(statement, rows)
            if self._events:
                db.executemany(_EVENT, [(self.run_id, *event) for event in self._events])
            for (work_id, name), (step, at) in self._steps.items():
                if at:
                    db.execute(_STEP, (work_id, self.version, at, *step))
                else:
                    db.execute(_FORGET, (work_id, name))
            for place, snapshot in self._snapshots.items():
                if snapshot:
                    db.execute(PUT_SNAPSHOT, (*place, self.run_id, *snapshot))
                else:
                    db.execute(FORGET_SNAPSHOT, place)
            db.execute(_RUN, (jsontext.as_text(standing[0]), *self.spending, self.run_id))
        self._standing = standing
        for rows in self._writes.values():
            rows.clear()
        if self._events:
            events, self._events = self._events, []
            for event in events:
                self._listener.event(event)
        self._steps.clear()
        self._snapshots.clear()
        if self._has_intent:
            self._has_intent = False
            db.sync()


def spending_of(db: Checkpoint, batch_id: int) -> Spending:
    """What a batch's runs have spent. Rows that it reuses were paid for by another."""
    return spending_where(db, f"batch_id = {batch_id:d}")


def spending_where(db: Checkpoint, condition: str) -> Spending:
    """Of the runs that meet it."""
    query = f"""SELECT coalesce(sum(input_tokens), 0), coalesce(sum(output_tokens), 0),
        coalesce(sum(cached_tokens), 0), sum(cost_usd), total(unconfirmed_usd), coalesce(max(dearest_usd), 0),
        coalesce(sum(replayed), 0) FROM runs WHERE {condition}"""
    return Spending(*db.execute(query).fetchone())


def index_keys(db: Checkpoint) -> None:
    """Only jobs with a `cached` fallback pay for this index."""
    db.execute("CREATE INDEX IF NOT EXISTS items_by_key ON items (key)")
    db.execute("CREATE INDEX IF NOT EXISTS pruned_keys ON work (pruned_key) WHERE pruned_key IS NOT NULL")


def last_good_output(db: Checkpoint, key: str, step: str | None, since: float) -> str | None:
    """Of the item with this key, or of one of its steps."""
    keyed = "(SELECT work_id FROM items WHERE key = ?1 UNION SELECT id FROM work WHERE pruned_key = ?1)"
    query = (
        f"""SELECT output FROM steps WHERE work_id IN {keyed}
        AND name = ?3 AND state = 'done' AND NOT provisional AND at >= ?2 ORDER BY at DESC"""
        if step
        else f"""SELECT {RESULT_OF_WORK} FROM work WHERE id IN {keyed}
        AND status IN {GOOD} AND NOT provisional AND finished_at >= ?2 ORDER BY finished_at DESC"""
    )
    found = db.execute(f"{query} LIMIT 1", (key, since, step) if step else (key, since)).fetchone()
    return found[0] if found else None
