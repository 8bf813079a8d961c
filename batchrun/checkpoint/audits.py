"""A cascade's guesses, and the audits that turn them into results."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .. import jsontext
from .batches import StoredBatch
from .database import Checkpoint

# In a query of `results`: the job's own model gave the output.
_IS_MODELS = "output NOT NULL AND fallback IS NULL AND audit_id IS NULL AND given_by IS NULL"
_AMONG = "IN (SELECT value FROM json_each(?))"
_WITH_RESULTS = """guesses g CROSS JOIN items i INDEXED BY items_by_work
    ON i.work_id = g.work_id AND i.batch_id = :batch
    CROSS JOIN results r ON r.batch_id = :batch AND r.row = i.row"""


class Audit(NamedTuple):
    id: int
    rate: float
    tolerance: int


class Checked(NamedTuple):
    """A guess in an audit's sample."""

    rank: int
    guess: str
    # None unless the job's own model has answered.
    answer: str | None


class Standing(NamedTuple):
    """The guesses among a batch's results."""

    guessed: int
    # The confidence bound on those that the job's model would have answered otherwise.
    most_wrong: int


def standing(db: Checkpoint, batch: StoredBatch) -> Standing:
    if not db.has("SELECT 1 FROM audits"):
        return Standing(0, 0)
    query = """SELECT count(*), (SELECT most_wrong FROM audits WHERE id = audit_id) FROM results
        WHERE batch_id = ? AND audit_id NOT NULL GROUP BY audit_id"""
    by_audit = db.execute(query, (batch.id,)).fetchall()
    # All of an audit's wrong guesses may be among those that this batch has.
    return Standing(sum(count for count, _ in by_audit), sum(map(min, by_audit)))


def reopen_guesses(db: Checkpoint, batch: StoredBatch) -> None:
    """They are pending in this batch from now on."""
    db.execute(
        """UPDATE items SET outdated_run = guessed.run_id
        FROM (SELECT row, run_id FROM results WHERE batch_id = ?1 AND audit_id NOT NULL) AS guessed
        WHERE items.batch_id = ?1 AND items.row = guessed.row""",
        (batch.id,),
    )


def guessers(db: Checkpoint) -> dict[int, str]:
    """By audit."""
    return dict(db.execute("SELECT id, guesser FROM audits"))


def rows_that_count(db: Checkpoint, batch: StoredBatch) -> int:
    """Those that have, or are to get, the model's answer or a guess at it."""
    query = f"""SELECT count(*) FROM results
        WHERE batch_id = ? AND (status = 'pending' OR audit_id NOT NULL OR ({_IS_MODELS}))"""
    return int(db.execute(query, (batch.id,)).fetchone()[0])


def rows_with_status(db: Checkpoint, batch: StoredBatch, rows: Sequence[int], status: str) -> list[int]:
    query = f"SELECT row FROM results WHERE batch_id = ? AND row {_AMONG} AND status = ? ORDER BY row"
    return [row for (row,) in db.execute(query, (batch.id, jsontext.dumps(list(rows)), status))]


def answers_of(db: Checkpoint, batch: StoredBatch, rows: Sequence[int]) -> dict[int, str]:
    """By row, what the job's own model has answered."""
    query = f"SELECT row, output FROM results WHERE batch_id = ? AND row {_AMONG} AND {_IS_MODELS}"
    return dict(db.execute(query, (batch.id, jsontext.dumps(list(rows)))))


def rows_answered_in(db: Checkpoint, batch: StoredBatch) -> list[int]:
    """By the job's model, in this batch's own runs."""
    query = f"""SELECT row FROM results WHERE batch_id = ?1 AND {_IS_MODELS}
        AND run_id IN (SELECT id FROM runs WHERE batch_id = ?1)"""
    return [row for (row,) in db.execute(query, (batch.id,))]


def earlier_answers(
    db: Checkpoint, batch: StoredBatch, but_rows: Sequence[int], most: int
) -> Iterator[tuple[str, str]]:
    """The latest rows that today's task has answered in this batch or another, each with its output."""
    query = f"""SELECT coalesce(f.input, c.input), output FROM (
            SELECT content_id, occurrence, output FROM work
            WHERE lineage_id = ? AND version = ? AND output NOT NULL AND fallback IS NULL AND audit_id IS NULL
            AND id NOT IN (SELECT work_id FROM items WHERE batch_id = ? AND row {_AMONG})
            ORDER BY finished_at DESC LIMIT ?) w
        CROSS JOIN contents c ON c.id = w.content_id LEFT JOIN fixes f USING (content_id, occurrence)"""
    return db.execute(
        query, (batch.lineage_id, batch.version, batch.id, jsontext.dumps(list(but_rows)), most)
    )


def open_audit(db: Checkpoint, purpose: str) -> Audit | None:
    """The one that an earlier run drew for this purpose. Any other that is not over is of no more use."""
    unfinished = "SELECT id FROM audits WHERE most_wrong IS NULL AND purpose != ?"
    with db.transaction():
        db.execute(f"DELETE FROM guesses WHERE audit_id IN ({unfinished})", (purpose,))
        db.execute(f"DELETE FROM audits WHERE id IN ({unfinished})", (purpose,))
    found = db.execute("SELECT id, rate, tolerance FROM audits WHERE most_wrong IS NULL").fetchone()
    return Audit(*found) if found else None


def begin_staging(db: Checkpoint) -> None:
    db.execute("DROP TABLE IF EXISTS temp.new_guesses")
    db.execute("CREATE TEMP TABLE new_guesses (work_id, output, confidence, tie_break, draw)")


def stage(db: Checkpoint, guesses: Iterable[tuple[int, str, float, float, float]]) -> None:
    """Each has its work, output and confidence, and then two random numbers from 0 to 1."""
    with db.transaction():
        db.executemany("INSERT INTO new_guesses VALUES (?, ?, ?, ?, ?)", guesses)


def draw_audit(db: Checkpoint, purpose: str, guesser: str, rate: float, tolerance: int) -> Audit:
    """Of the staged guesses. It is on record before its sample is asked, so a kill cannot redraw it."""
    with db.transaction():
        (audit_id,) = db.execute(
            "INSERT INTO audits (purpose, guesser, rate, tolerance) VALUES (?, ?, ?, ?) RETURNING id",
            (purpose, guesser, rate, tolerance),
        ).fetchone()
        db.execute(
            """INSERT INTO guesses (audit_id, rank, work_id, output, is_sampled)
            SELECT ?, row_number() OVER (ORDER BY confidence DESC, tie_break), work_id, output, draw < ?
            FROM new_guesses""",
            (audit_id, rate),
        )
        db.execute("DROP TABLE new_guesses")
    return Audit(audit_id, rate, tolerance)


def sampled_rows(db: Checkpoint, batch: StoredBatch, audit: Audit) -> list[int]:
    """Those that are still to be asked."""
    query = (
        f"SELECT r.row FROM {_WITH_RESULTS} WHERE g.audit_id = :audit AND is_sampled AND status = 'pending'"
    )
    return [row for (row,) in db.execute(query, {"batch": batch.id, "audit": audit.id})]


def checked(db: Checkpoint, audit_id: int) -> list[Checked]:
    """The surest first."""
    query = """SELECT rank, g.output, iif(fallback IS NULL AND w.audit_id IS NULL, w.output, NULL)
        FROM guesses g CROSS JOIN work w ON w.id = work_id
        WHERE g.audit_id = ? AND is_sampled ORDER BY rank"""
    return list(map(Checked._make, db.execute(query, (audit_id,))))


def unsampled(db: Checkpoint, batch: StoredBatch, audit: Audit, cut: float) -> list[tuple[int, str]]:
    """Each row that is pending and ranks before the cut, with its guess."""
    query = f"""SELECT r.row, g.output FROM {_WITH_RESULTS}
        WHERE g.audit_id = :audit AND NOT is_sampled AND rank < :cut AND status = 'pending'"""
    return db.execute(query, {"batch": batch.id, "audit": audit.id, "cut": cut}).fetchall()


def certify(
    db: Checkpoint, batch: StoredBatch, audit: Audit, rows: Sequence[int], cut: float, bound: int, run_id: int
) -> int:
    """End the audit, and make these rows' guesses their results, all at once. Returns how many it made."""
    with db.transaction():
        written = db.execute(
            f"""UPDATE work SET status = 'succeeded', output = g.output, audit_id = g.audit_id, version = ?,
                run_id = ?, finished_at = ?, provisional = 0, deaths = 0, deferrals = 0, fallback = NULL,
                step = NULL, error_type = NULL, error = NULL, failing_since = NULL
            FROM guesses g WHERE g.audit_id = ? AND g.work_id = work.id AND work.id IN (
                SELECT work_id FROM results WHERE batch_id = ? AND row {_AMONG} AND status = 'pending')""",
            (batch.version, run_id, time.time(), audit.id, batch.id, jsontext.dumps(list(rows))),
        ).rowcount
        db.execute("UPDATE audits SET most_wrong = ? WHERE id = ?", (bound, audit.id))
        db.execute(
            "DELETE FROM guesses WHERE audit_id = ? AND NOT (is_sampled AND rank < ?)", (audit.id, cut)
        )
    return written


def audits_behind(db: Checkpoint, batch: StoredBatch) -> list[int]:
    if not guessers(db):
        return []
    query = "SELECT DISTINCT audit_id FROM results WHERE batch_id = ? AND audit_id NOT NULL"
    return [audit_id for (audit_id,) in db.execute(query, (batch.id,))]


def mean_costs(db: Checkpoint, batch: StoredBatch) -> tuple[float | None, float | None, int]:
    """Of a row that the job's model answered and of a guessed one, if known; and how many it answered."""
    query = f"""SELECT avg(cost_usd) FILTER (WHERE {_IS_MODELS}),
            avg(cost_usd) FILTER (WHERE audit_id NOT NULL), count(*) FILTER (WHERE {_IS_MODELS})
        FROM results WHERE batch_id = ?"""
    asked_cost, guess_cost, asked = db.execute(query, (batch.id,)).fetchone()
    return asked_cost, guess_cost, asked


def count_outputs(db: Checkpoint, batch: StoredBatch) -> list[tuple[str, bool, int]]:
    """Each output of the job's model or of a guess, whether it is a guess, and how many rows have it."""
    query = f"""SELECT output, audit_id NOT NULL, count(*) FROM results
        WHERE batch_id = ? AND (audit_id NOT NULL OR ({_IS_MODELS})) GROUP BY 1, 2"""
    return db.execute(query, (batch.id,)).fetchall()
