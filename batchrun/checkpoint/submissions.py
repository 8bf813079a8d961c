"""Rows that are with a provider's batch API, and the replies that have come back."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .batches import GOOD, StoredBatch
from .database import Checkpoint

_IN_BATCH = "items CROSS JOIN submitted USING (work_id) WHERE batch_id = ?"


class Submission(NamedTuple):
    token: str
    address: str
    size: int
    intended_at: float
    remote_id: str | None = None


class BatchReply(NamedTuple):
    """What a provider's batch API has answered for one row."""

    status: int
    reply: str
    estimate_usd: float
    version: str
    request: bytes | None


class Entry(NamedTuple):
    """One request of a submission."""

    work_id: int
    request: bytes
    estimate_usd: float


class Standing(NamedTuple):
    rows: int
    estimate_usd: float


def standing(db: Checkpoint, batch: StoredBatch) -> Standing:
    """Of the batch's rows that are submitted and not yet judged."""
    if not db.execute("SELECT 1 FROM submitted").fetchone():
        return Standing(0, 0.0)
    return Standing(
        *db.execute(f"SELECT count(*), total(estimate_usd) FROM {_IN_BATCH}", (batch.id,)).fetchone()
    )


def rows_out(db: Checkpoint, batch: StoredBatch, token: str | None = None) -> dict[int, bool]:
    """Those rows, each with whether its reply is in."""
    query = f"SELECT row, status IS NOT NULL FROM {_IN_BATCH} AND token = coalesce(?, token)"
    return dict(db.execute(query, (batch.id, token)))


def open_submissions(db: Checkpoint, batch: StoredBatch) -> list[Submission]:
    query = f"SELECT * FROM submissions WHERE token IN (SELECT token FROM {_IN_BATCH}) ORDER BY intended_at"
    return list(map(Submission._make, db.execute(query, (batch.id,))))


def left_behind(db: Checkpoint, batch_name: str) -> list[str]:
    """The other batches that have submitted rows which this one lacks."""
    if not db.execute("SELECT 1 FROM submitted").fetchone():
        return []
    query = """SELECT DISTINCT name
        FROM items CROSS JOIN submitted USING (work_id) JOIN batches b ON b.id = batch_id
        WHERE work_id NOT IN (SELECT work_id FROM batches CROSS JOIN items ON batch_id = id WHERE name = ?)"""
    return [name for (name,) in db.execute(query, (batch_name,))]


def requests_out(db: Checkpoint, batch: StoredBatch) -> set[bytes]:
    return {request for (request,) in db.execute(f"SELECT request FROM {_IN_BATCH}", (batch.id,))}


def requests_of_other_batches(db: Checkpoint, batch: StoredBatch, address: str) -> dict[bytes, deque[int]]:
    """The work that has submitted each, if it can be collected at this address."""
    found: dict[bytes, deque[int]] = {}
    query = """SELECT request, work_id FROM submitted LEFT JOIN submissions USING (token)
        WHERE request IS NOT NULL AND coalesce(address, ?1) = ?1
        AND work_id NOT IN (SELECT work_id FROM items WHERE batch_id = ?2) ORDER BY work_id"""
    for request, work_id in db.execute(query, (address, batch.id)):
        found.setdefault(request, deque()).append(work_id)
    return found


def unsubmitted_rows(db: Checkpoint, batch: StoredBatch) -> Iterator[tuple[int, str]]:
    """The work and the JSON of each pending row that is not with a provider."""
    query = """SELECT work_id, input FROM results WHERE batch_id = ? AND status = 'pending'
        AND NOT EXISTS (SELECT 1 FROM submitted WHERE work_id = results.work_id) ORDER BY row"""
    return db.execute(query, (batch.id,))


def hand_over(db: Checkpoint, moves: Iterable[tuple[int, int]], version: str) -> None:
    """Each move is from the work that submitted a request to the work that now makes the same one."""
    with db.transaction():
        db.executemany(
            """UPDATE submitted SET sent_as = coalesce(sent_as, work_id), work_id = ?2, version = ?3
            WHERE work_id = ?1""",
            ((*move, version) for move in moves),
        )


def set_request(db: Checkpoint, work_id: int, request: bytes) -> None:
    db.execute("UPDATE submitted SET request = ? WHERE work_id = ?", (request, work_id))


def intend(db: Checkpoint, submission: Submission, version: str, entries: Iterable[Entry]) -> None:
    with db.transaction():
        db.execute("INSERT INTO submissions VALUES (?, ?, ?, ?, ?)", submission)
        db.executemany(
            "INSERT INTO submitted (work_id, request, estimate_usd, token, version) VALUES (?, ?, ?, ?, ?)",
            ((*entry, submission.token, version) for entry in entries),
        )
    db.sync()


def confirm(db: Checkpoint, submission: Submission, remote_id: str) -> Submission:
    with db.transaction():
        db.execute("UPDATE submissions SET remote_id = ? WHERE token = ?", (remote_id, submission.token))
    return submission._replace(remote_id=remote_id)


def close(
    db: Checkpoint, batch: StoredBatch, token: str, replies: Iterable[tuple[int, int, str]]
) -> dict[int, bool]:
    """Store each work's status and reply, and let go of the rest. Returns `rows_out` from in between."""
    with db.transaction():
        query = "SELECT sent_as, work_id FROM submitted WHERE token = ? AND sent_as IS NOT NULL"
        moved = dict(db.execute(query, (token,)))
        db.executemany(
            "UPDATE submitted SET status = ?2, reply = ?3 WHERE work_id = ?1 AND token = ?4",
            ((moved.get(sent_as, sent_as), status, reply, token) for sent_as, status, reply in replies),
        )
        rows = rows_out(db, batch, token)
        db.execute("DELETE FROM submitted WHERE token = ? AND status IS NULL", (token,))
        db.execute("DELETE FROM submissions WHERE token = ?", (token,))
    return rows


def note_files(db: Checkpoint, address: str, token: str, paths: Iterable[str]) -> None:
    with db.transaction():
        query = "INSERT OR IGNORE INTO remote_files VALUES (?, ?, ?)"
        db.executemany(query, ((address, path, token) for path in paths))


def needless_files(db: Checkpoint, address: str) -> list[str]:
    query = "SELECT path FROM remote_files WHERE address = ? AND token NOT IN (SELECT token FROM submissions)"
    return [path for (path,) in db.execute(query, (address,))]


def forget_file(db: Checkpoint, address: str, path: str) -> None:
    with db.transaction():
        db.execute("DELETE FROM remote_files WHERE address = ? AND path = ?", (address, path))


def request_form(db: Checkpoint, address: str, version: str) -> str | None:
    query = "SELECT max(form) FROM request_forms WHERE address = ? AND version = ?"
    form: str | None = db.execute(query, (address, version)).fetchone()[0]
    return form


def set_request_form(db: Checkpoint, address: str, version: str, form: str) -> None:
    with db.transaction():
        db.execute("INSERT OR REPLACE INTO request_forms VALUES (?, ?, ?)", (address, version, form))


def queue_limit(db: Checkpoint, address: str, model: str, since: float) -> int | None:
    query = "SELECT max(size) FROM queue_limits WHERE address = ? AND model = ? AND learnt_at > ?"
    size: int | None = db.execute(query, (address, model, since)).fetchone()[0]
    return size


def set_queue_limit(db: Checkpoint, address: str, model: str, size: int, now: float) -> None:
    with db.transaction():
        db.execute("INSERT OR REPLACE INTO queue_limits VALUES (?, ?, ?, ?)", (address, model, size, now))


def forget_queue_limit(db: Checkpoint, address: str, model: str) -> None:
    with db.transaction():
        db.execute("DELETE FROM queue_limits WHERE address = ? AND model = ?", (address, model))


def usual_input_tokens(db: Checkpoint, batch: StoredBatch) -> float:
    """Of one call, going by the rows that needed no more. It is 0 if there are none."""
    query = """SELECT coalesce(avg(input_tokens), 0) FROM work
        WHERE lineage_id = ? AND status = 'succeeded' AND input_tokens > 0"""
    return float(db.execute(query, (batch.lineage_id,)).fetchone()[0])


def reply_for(db: Checkpoint, work_id: int) -> BatchReply | None:
    query = f"SELECT {', '.join(BatchReply._fields)} FROM submitted WHERE work_id = ? AND status IS NOT NULL"
    found = db.execute(query, (work_id,)).fetchone()
    return BatchReply(*found) if found else None


def proven(db: Checkpoint, batch: StoredBatch, version: str) -> tuple[int, float, int]:
    """How many good results this task has given itself, and the most cost and output tokens among them."""
    query = f"""SELECT count(*), coalesce(max(cost_usd), 0), coalesce(max(output_tokens), 0) FROM work
        WHERE lineage_id = ? AND version = ? AND status IN {GOOD} AND fallback IS NULL"""
    count, cost, tokens = db.execute(query, (batch.lineage_id, version)).fetchone()
    return count, cost, tokens
