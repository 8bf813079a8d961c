"""The replies that models have given, found by their request."""

from collections.abc import Iterator
from typing import NamedTuple

from ..jsontext import Stored
from ..layout import Layout
from .batches import StoredBatch
from .database import Checkpoint
from .input_rows import pair_with_batch

PUT_CALL = """INSERT OR REPLACE INTO calls (request, key, step, row, work_id, run_id, text, turn, receipt)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"""
# A vector that has just become its row's output is not stored again. The schema's triggers give the call a
# copy if that output is ever replaced or deleted.
PUT_VECTOR = """INSERT OR REPLACE INTO calls
    (request, key, step, row, work_id, run_id, text, output_of, receipt)
    SELECT ?1, ?2, ?3, ?4, ?5, ?6, iif(work.id, NULL, ?7), work.id, ?8
    FROM (SELECT 1) LEFT JOIN work ON work.id = ?5 AND work.output = ?7"""
DROP_CALL = "DELETE FROM calls WHERE request = ? AND key = ? AND step = ?"
REUSE_CALL = "UPDATE OR REPLACE calls SET key = ?, step = ?, row = ?, work_id = ? WHERE id = ?"


class Asker(NamedTuple):
    """The row, and the step of it, that makes a request."""

    key: str
    step: str
    row: int = 0
    work_id: int | None = 0


class StoredCall(NamedTuple):
    id: int
    key: str
    step: str
    text: Stored | None
    turn: str | None
    receipt: str | None


class CallStore:
    """Reads the replies of runs from `replays_from` on, for the rows in `input_rows`."""

    def __init__(self, db: Checkpoint, replays_from: int, rows_in: Checkpoint | None = None) -> None:
        """`rows_in` is the checkpoint that has the rows, if another has the replies."""
        self._db, self._replays_from, self._rows_db = db, replays_from, rows_in or db
        self.is_empty = not db.has("SELECT 1 FROM calls WHERE run_id >= ?", (replays_from,))
        self._knows_keys = False
        # The replies that have passed to another row in this run, which the journal may not have written.
        db.execute("DROP TABLE IF EXISTS temp.taken")
        db.execute("CREATE TEMP TABLE taken (id INTEGER PRIMARY KEY, taker TEXT)")

    def _select(self, where: str, *values: object) -> list[StoredCall]:
        text = "coalesce(text, (SELECT output FROM work WHERE work.id = output_of))"
        query = f"SELECT id, key, step, {text}, turn, receipt FROM calls WHERE run_id >= ? AND {where}"
        return list(map(StoredCall._make, self._db.execute(query, (self._replays_from, *values))))

    def of_row(self, request: bytes, key: str) -> list[StoredCall]:
        where = """request = ? AND key = ?
            AND NOT EXISTS (SELECT 1 FROM taken WHERE id = calls.id AND taker != key)"""
        return self._select(where, request, key)

    def of_any_row(self, request: bytes) -> StoredCall | None:
        """The newest."""
        return next(iter(self._select("id = (SELECT max(id) FROM calls WHERE request = ?)", request)), None)

    def owners(self, request: bytes) -> list[tuple[int, str]]:
        """The id and the key of each reply to this request, in the order of the rows that last used them."""
        query = """SELECT id, key FROM calls WHERE request = ? AND run_id >= ?
            AND id NOT IN (SELECT id FROM taken) ORDER BY row, id"""
        return self._db.execute(query, (request, self._replays_from)).fetchall()

    def take(self, call_id: int, key: str) -> StoredCall | None:
        """None if a fresher reply has replaced it meanwhile."""
        self._db.execute("INSERT OR REPLACE INTO taken VALUES (?, ?)", (call_id, key))
        return next(iter(self._select("id = ?", call_id)), None)

    def row_with_key(self, key: str) -> str | None:
        """Its JSON, if it is among the rows in hand and can run."""
        if not self._knows_keys:
            self._knows_keys = True
            self._rows_db.execute("DROP TABLE IF EXISTS temp.keys")
            self._rows_db.execute("CREATE TEMP TABLE keys (key TEXT PRIMARY KEY, row INTEGER) WITHOUT ROWID")
            self._rows_db.execute(
                "INSERT OR IGNORE INTO keys SELECT key, row FROM input_rows WHERE occurrence IS NOT NULL"
            )
        query = "SELECT input FROM input_rows WHERE row = (SELECT row FROM keys WHERE key = ?)"
        found = self._rows_db.execute(query, (key,)).fetchone()
        return found[0] if found else None


def follow_renamed_rows(db: Checkpoint, scope: str, earlier: StoredBatch, batch: StoredBatch) -> None:
    """Leave each reply with its row where the rows have new keys, as when a keyless input gains a column."""
    if not (_may_rename_rows(earlier.layout, batch.layout) and db.has("SELECT 1 FROM calls")):
        return
    pair_with_batch(db, earlier, batch.layout)
    db.execute("CREATE TEMP TABLE renamed (old_key TEXT PRIMARY KEY, new_key TEXT)")
    db.execute(
        """INSERT OR IGNORE INTO renamed SELECT was.key, now.key FROM pairs
        CROSS JOIN items was ON was.batch_id = ? AND was.row = earlier
        CROSS JOIN items now ON now.batch_id = ? AND now.row = later WHERE was.key != now.key""",
        (earlier.id, batch.id),
    )
    db.execute(
        """UPDATE OR IGNORE calls SET key = (SELECT new_key FROM renamed WHERE old_key = key)
        WHERE key IN (SELECT old_key FROM renamed) AND NOT EXISTS (
            SELECT 1 FROM work JOIN lineages ON lineages.id = lineage_id
            WHERE work.id = calls.work_id AND name != ?)""",
        (scope,),
    )
    db.execute("DROP TABLE renamed")


def _may_rename_rows(was: Layout, now: Layout) -> bool:
    if was.key_column != now.key_column:
        return True
    return now.key_column is None and (was.visible_columns, was.format) != (now.visible_columns, now.format)


def count_repeats(db: Checkpoint, run_id: int) -> tuple[int, int]:
    """How many calls the run paid for, and how many of those repeat the request of another."""
    query = "SELECT count(*), count(*) - count(DISTINCT request) FROM calls WHERE run_id = ?"
    paid, repeats = db.execute(query, (run_id,)).fetchone()
    return paid, repeats


class EarlierRow(NamedTuple):
    scope: str
    key: str
    row: int
    input: str
    work_id: int
    version: str
    run_id: int
    # Only where the task itself gave it.
    output: str | None
    is_submitted: bool
    key_column: str | None
    content_id: int
    digest: bytes
    occurrence: int
    finished_at: float | None


def rows_run_by(db: Checkpoint, version: str) -> Iterator[EarlierRow]:
    """Each piece of work that this task has finished, begun or submitted, as its latest batch has it."""
    query = """SELECT l.name, key, row, input, r.work_id, :version, coalesce(r.run_id, 1),
            iif(r.version = :version AND fallback IS NULL AND audit_id IS NULL AND runs.command != 'resolve',
                output, NULL),
            s.version IS :version, json_extract(layout, '$.key_column'), content_id,
            (SELECT digest FROM contents WHERE id = content_id), occurrence, finished_at
        FROM (SELECT batch_id, row, max(batch_id) FROM items GROUP BY work_id)
        JOIN results r USING (batch_id, row)
        JOIN batches b ON b.id = r.batch_id JOIN lineages l ON l.id = b.lineage_id
        LEFT JOIN runs ON runs.id = r.run_id LEFT JOIN submitted s ON s.work_id = r.work_id
        WHERE occurrence IS NOT NULL ORDER BY r.work_id"""
    return map(EarlierRow._make, db.execute(query, {"version": version}))


def named_steps(db: Checkpoint, work_id: int, version: str) -> list[tuple[str, str, str, str | None]]:
    """The name, state, output and fallback of each, in order."""
    query = """SELECT name, state, output, fallback FROM steps
        WHERE work_id = ? AND version = ? AND kind = 'step' ORDER BY +id"""
    return db.execute(query, (work_id, version)).fetchall()
