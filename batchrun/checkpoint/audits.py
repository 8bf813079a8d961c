"""A cascade's guesses, and the audits that turn them into results."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .. import jsontext
from .batches import StoredBatch
from .database import Checkpoint

# The job's own model gave the output: in a query of `work w`, and in one of `results`.
_WORK_IS_MODELS = "w.output NOT NULL AND w.fallback IS NULL AND w.audit_id IS NULL"
_IS_MODELS = _WORK_IS_MODELS.replace("w.", "") + " AND given_by IS NULL"
_IN_OWN_RUN = "run_id IN (SELECT id FROM runs WHERE batch_id = ?1)"
_AMONG = "IN (SELECT value FROM json_each(?))"
_WITH_RESULTS = """guesses g CROSS JOIN items i INDEXED BY items_by_work
    ON i.work_id = g.work_id AND i.batch_id = :batch
    CROSS JOIN results r ON r.batch_id = :batch AND r.row = i.row"""


class Audit(NamedTuple):
    id: int
    rate: float
    tolerance: int
    is_over: bool = False


class StagedGuess(NamedTuple):
    work_id: int
    output: str
    confidence: float
    # Two random numbers from 0 to 1. One orders equally sure guesses, and one decides if it is in the sample.
    tie_break: float
    draw: float


class RowCounts(NamedTuple):
    """A batch's rows, but for the failed, the skipped, and those with a fallback's or a person's result."""

    # They have the model's answer or a guess at it.
    answered: int
    pending: int
    # Those of both that are not reused from an earlier batch.
    own: int


class Checked(NamedTuple):
    """A guess in an audit's sample."""

    rank: int
    guess: str
    # None unless the job's own model has answered.
    answer: str | None


class Accepted(NamedTuple):
    """The rows whose guesses become results, and the calls that the job's model would have taken for them."""

    rows: list[int]
    calls: int


class Standing(NamedTuple):
    """The guesses among a batch's results."""

    guessed: int
    # The confidence bound on those that the job's model would have answered otherwise.
    most_wrong: int
    calls_saved: int


def standing(db: Checkpoint, batch: StoredBatch) -> Standing:
    return _standing(db, "results WHERE batch_id = ?", batch.id)


def forecast_standing(db: Checkpoint) -> Standing:
    """Of the rows that `staging.forecast` expects to be reused."""
    return _standing(db, "forecast WHERE kind = ?", "reused")


def _standing(db: Checkpoint, rows: str, value: int | str) -> Standing:
    if not count_audits(db):
        return Standing(0, 0, 0)
    query = f"""SELECT guessed, most_wrong, calls_per_guess FROM (
            SELECT audit_id, count(*) AS guessed FROM {rows} AND audit_id NOT NULL GROUP BY audit_id)
        CROSS JOIN audits ON id = audit_id"""
    by_audit = db.execute(query, (value,)).fetchall()
    return Standing(
        guessed=sum(guessed for guessed, _, _ in by_audit),
        # All of an audit's wrong guesses may be among those that this batch has. Bounds are added since
        # audits are independent: one that passes its bound is mostly made up for by the others' room.
        most_wrong=sum(min(guessed, most_wrong) for guessed, most_wrong, _ in by_audit),
        calls_saved=sum(max(round(guessed * calls), 1) for guessed, _, calls in by_audit),
    )


def reopen_guesses(db: Checkpoint, batch: StoredBatch) -> None:
    """They are pending in this batch from now on."""
    db.execute(
        """UPDATE items SET outdated_run = guessed.run_id
        FROM (SELECT row, run_id FROM results WHERE batch_id = ?1 AND audit_id NOT NULL) AS guessed
        WHERE items.batch_id = ?1 AND items.row = guessed.row""",
        (batch.id,),
    )
    db.execute("UPDATE audits SET batch_id = NULL WHERE batch_id = ? AND is_over", (batch.id,))


def has_own_audit(db: Checkpoint, batch: StoredBatch) -> bool:
    return db.has("SELECT 1 FROM audits WHERE batch_id = ?", (batch.id,))


def count_audits(db: Checkpoint) -> int:
    """Of all the job's batches. None is ever deleted."""
    return int(db.execute("SELECT count(*) FROM audits").fetchone()[0])


def count_rows(db: Checkpoint, batch: StoredBatch) -> RowCounts:
    is_answered = f"(audit_id NOT NULL OR ({_IS_MODELS}))"
    query = f"""SELECT count(*) FILTER (WHERE {is_answered}), count(*) FILTER (WHERE status = 'pending'),
            count(*) FILTER (WHERE status = 'pending' OR ({is_answered} AND {_IN_OWN_RUN}))
        FROM results WHERE batch_id = ?1"""
    return RowCounts(*db.execute(query, (batch.id,)).fetchone())


def rows_with_status(db: Checkpoint, batch: StoredBatch, rows: Sequence[int], status: str) -> list[int]:
    query = f"SELECT row FROM results WHERE batch_id = ? AND row {_AMONG} AND status = ? ORDER BY row"
    return [row for (row,) in db.execute(query, (batch.id, jsontext.dumps(list(rows)), status))]


def answers_of(db: Checkpoint, batch: StoredBatch, rows: Sequence[int]) -> dict[int, str]:
    """By row, what the job's own model has answered."""
    query = f"SELECT row, output FROM results WHERE batch_id = ? AND row {_AMONG} AND {_IS_MODELS}"
    return dict(db.execute(query, (batch.id, jsontext.dumps(list(rows)))))


def rows_answered_in(db: Checkpoint, batch: StoredBatch) -> list[int]:
    """By the job's model, in this batch's own runs."""
    query = f"""SELECT row FROM results WHERE batch_id = ?1 AND {_IS_MODELS} AND {_IN_OWN_RUN}"""
    return [row for (row,) in db.execute(query, (batch.id,))]


def earlier_answers(
    db: Checkpoint, batch: StoredBatch, but_rows: Sequence[int], most: int
) -> Iterator[tuple[str, str]]:
    """The latest rows that today's task has answered in this batch or another, each with its output."""
    query = f"""SELECT coalesce(f.input, c.input), output FROM (
            SELECT content_id, occurrence, output FROM work w
            WHERE lineage_id = ? AND version = ? AND {_WORK_IS_MODELS}
            AND id NOT IN (SELECT work_id FROM items WHERE batch_id = ? AND row {_AMONG})
            ORDER BY finished_at DESC LIMIT ?) w
        CROSS JOIN contents c ON c.id = w.content_id LEFT JOIN fixes f USING (content_id, occurrence)"""
    return db.execute(
        query, (batch.lineage_id, batch.version, batch.id, jsontext.dumps(list(but_rows)), most)
    )


def own_audit(db: Checkpoint, batch: StoredBatch, settings: str) -> Audit | None:
    """The one that an earlier run of the batch drew under these settings. One under others is given up."""
    others = "SELECT id FROM audits WHERE batch_id = ? AND settings != ?"
    with db.transaction():
        db.execute(f"DELETE FROM guesses WHERE audit_id IN ({others} AND NOT is_over)", (batch.id, settings))
        db.execute(f"UPDATE audits SET batch_id = NULL WHERE id IN ({others})", (batch.id, settings))
    query = "SELECT id, rate, tolerance, is_over FROM audits WHERE batch_id = ?"
    return next(map(Audit._make, db.execute(query, (batch.id,)).fetchall()), None)


def begin_staging(db: Checkpoint) -> None:
    db.execute("DROP TABLE IF EXISTS temp.new_guesses")
    db.execute("CREATE TEMP TABLE new_guesses (work_id, output, confidence, tie_break, draw)")


def stage(db: Checkpoint, guesses: Iterable[StagedGuess]) -> None:
    with db.transaction():
        db.executemany("INSERT INTO new_guesses VALUES (?, ?, ?, ?, ?)", guesses)


def draw_audit(
    db: Checkpoint, batch: StoredBatch, settings: str, guesser: str, rate: float, tolerance: int
) -> Audit:
    """Of the staged guesses. It is on record before its sample is asked, so a kill cannot redraw it."""
    with db.transaction():
        (audit_id,) = db.execute(
            """INSERT INTO audits (batch_id, settings, guesser, rate, tolerance) VALUES (?, ?, ?, ?, ?)
            RETURNING id""",
            (batch.id, settings, guesser, rate, tolerance),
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
    query = f"""SELECT rank, g.output, iif({_WORK_IS_MODELS}, w.output, NULL)
        FROM guesses g CROSS JOIN work w ON w.id = work_id
        WHERE g.audit_id = ? AND is_sampled ORDER BY rank"""
    return list(map(Checked._make, db.execute(query, (audit_id,))))


def unsampled(db: Checkpoint, batch: StoredBatch, audit: Audit, cut: float) -> list[tuple[int, str]]:
    """Each row that is pending and ranks before the cut, with its guess."""
    query = f"""SELECT r.row, g.output FROM {_WITH_RESULTS}
        WHERE g.audit_id = :audit AND NOT is_sampled AND rank < :cut AND status = 'pending'"""
    return db.execute(query, {"batch": batch.id, "audit": audit.id, "cut": cut}).fetchall()


def certify(
    db: Checkpoint, batch: StoredBatch, audit: Audit, accepted: Accepted, cut: float, bound: int, run_id: int
) -> int:
    """End the audit, and make these rows' guesses their results, all at once. Returns how many it made."""
    rows, calls = accepted
    with db.transaction():
        written = db.execute(
            f"""UPDATE work SET status = 'succeeded', output = g.output, audit_id = g.audit_id, version = ?,
                run_id = ?, finished_at = ?, provisional = 0, deaths = 0, deferrals = 0, fallback = NULL,
                step = NULL, error_type = NULL, error = NULL, failing_since = NULL
            FROM guesses g WHERE g.audit_id = ? AND g.work_id = work.id AND work.id IN (
                SELECT work_id FROM results WHERE batch_id = ? AND row {_AMONG} AND status = 'pending')""",
            (batch.version, run_id, time.time(), audit.id, batch.id, jsontext.dumps(list(rows))),
        ).rowcount
        db.execute(
            "UPDATE audits SET is_over = 1, most_wrong = ?, calls_per_guess = ? WHERE id = ?",
            (bound, calls / len(rows) if rows else None, audit.id),
        )
        db.execute(
            "DELETE FROM guesses WHERE audit_id = ? AND NOT (is_sampled AND rank < ?)", (audit.id, cut)
        )
    return written


def audits_behind(db: Checkpoint, batch: StoredBatch) -> list[int]:
    if not count_audits(db):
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
