"""A batch in the large: its pace, its rates and a sample. Rows are counted here, so memory stays small."""

from collections.abc import Iterator
from typing import NamedTuple

from .batches import StoredBatch
from .database import Checkpoint

_ITS_RUNS = "run_id IN (SELECT id FROM runs WHERE batch_id = :batch)"
# Not reused, and not turned away as it was read.
_RAN_HERE = f"batch_id = :batch AND {_ITS_RUNS} AND occurrence IS NOT NULL AND status != 'pending'"
_KIND = "iif(fallback IS NULL, status, 'fallback')"


class Run(NamedTuple):
    id: int
    command: str
    start: float
    end: float


class Rates(NamedTuple):
    """Counts, among the items that a batch ran."""

    batch: str
    ran: int
    retried: int
    fallback: int
    failed: int


def runs_of(db: Checkpoint, batch: StoredBatch) -> list[Run]:
    """One that was killed, or still goes on, ends at its last sign of life."""
    query = """SELECT id, command, started_at, max(started_at, coalesce(ended_at, max(
            (SELECT coalesce(max(finished_at), 0) FROM work WHERE run_id = runs.id),
            (SELECT coalesce(max(at), 0) FROM events WHERE run_id = runs.id AND kind != 'approval'))))
        FROM runs WHERE batch_id = ? ORDER BY id"""
    return [Run(*row) for row in db.execute(query, (batch.id,))]


def finishes(db: Checkpoint, batch: StoredBatch, step: float) -> list[tuple[int, float, float, int, int]]:
    """For each `step` seconds: the run, the first and last finish, how many, and how many of them failed."""
    query = f"""SELECT run_id, min(finished_at), max(finished_at), count(*), sum(status = 'failed')
        FROM results WHERE {_RAN_HERE} GROUP BY run_id, CAST(finished_at / :step AS INTEGER) ORDER BY 1, 2"""
    return db.execute(query, {"batch": batch.id, "step": step}).fetchall()


def holdups(db: Checkpoint, batch: StoredBatch, step: float) -> list[tuple[int, str, float, float]]:
    """The run, `throttle` or `outage`, and from when to when. They may overlap, or outlast their run."""
    query = f"""SELECT run_id, iif(kind = 'outage', kind, 'throttle'), min(at), max(at + coalesce(wait, 0))
        FROM events WHERE {_ITS_RUNS} AND kind IN ('throttle', 'pace', 'outage')
        GROUP BY 1, 2, CAST(at / :step AS INTEGER)
        UNION ALL SELECT run_id, 'outage', at, until FROM (
            SELECT run_id, error_type, at,
                lead(at, 1, 9e999) OVER (PARTITION BY run_id, step ORDER BY id) AS until
            FROM events WHERE {_ITS_RUNS} AND kind = 'breaker')
        WHERE error_type IS NOT NULL -- a breaker opens with a cause, and closes with none
        ORDER BY 1, 2, 3"""
    return db.execute(query, {"batch": batch.id, "step": step}).fetchall()


def latencies(db: Checkpoint, batch: StoredBatch) -> Iterator[float]:
    query = f"SELECT seconds FROM results WHERE {_RAN_HERE} AND seconds IS NOT NULL"
    return (seconds for (seconds,) in db.execute(query, {"batch": batch.id}))


def rates(db: Checkpoint, batch: StoredBatch, most: int) -> list[Rates]:
    """Of this batch and those before it, latest first. One that ran nothing is left out."""
    # A later batch overwrites the failures and stand-ins that it runs again, so those are read from
    # their last event: otherwise every earlier batch would look better than it was.
    query = """WITH endings AS (
            SELECT batch_id, attempts > 1 AS retried, fallback IS NOT NULL AS fell_back,
                status = 'failed' AS failed
            FROM work CROSS JOIN runs ON runs.id = run_id
            WHERE occurrence IS NOT NULL AND status NOT IN ('pending', 'skipped')
            UNION ALL SELECT past.batch_id, past.retried, kind = 'fallback', kind = 'failure'
            FROM (
                SELECT batch_id, max(events.id) AS last, max(kind = 'retry') AS retried
                FROM events CROSS JOIN runs ON runs.id = events.run_id
                WHERE work_id IS NOT NULL GROUP BY batch_id, work_id) past
            CROSS JOIN events ON events.id = past.last CROSS JOIN work ON work.id = work_id
            WHERE work.run_id > events.run_id
                AND (kind = 'fallback' OR decision IN ('fall back', 'fail', 'ask'))
                AND past.batch_id != (SELECT batch_id FROM runs WHERE id = work.run_id))
        SELECT name, ran, retried, fell_back, failed FROM batches JOIN (
            SELECT batch_id, count(*) AS ran, sum(retried) AS retried, sum(fell_back) AS fell_back,
                sum(failed) AS failed FROM endings GROUP BY 1) ON batch_id = id
        WHERE created_at <= ? ORDER BY created_at DESC LIMIT ?"""
    return [Rates(*row) for row in db.execute(query, (batch.created_at, most))]


def fallbacks_used(db: Checkpoint, batch: StoredBatch, most: int) -> list[tuple[str, int, int]]:
    """The commonest first: each one's name, how many results it gave, and the first one's row."""
    query = """SELECT fallback, count(*), min(row) FROM results WHERE batch_id = ? AND fallback IS NOT NULL
        GROUP BY 1 ORDER BY 2 DESC, 3 LIMIT ?"""
    return db.execute(query, (batch.id, most)).fetchall()


def sample_rows(db: Checkpoint, batch: StoredBatch, kind: str, most: int) -> list[int]:
    """Of one status, or `fallback`. Fibonacci hashing spreads them evenly, and the same way each time."""
    query = f"""SELECT row FROM results WHERE batch_id = ? AND {_KIND} = ?
        ORDER BY row * 2654435769 % 4294967296 LIMIT ?"""
    return [row for (row,) in db.execute(query, (batch.id, kind, most))]
