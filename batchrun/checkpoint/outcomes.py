"""A batch's outcomes, for its summary and its files."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .. import jsontext
from ..events import STATUSES
from ..sinks.results import FIELD_LIMIT, Columns, ExtraFields, Result
from . import answers
from .batches import GOOD, RESULT_OF_WORK, StoredBatch
from .database import Checkpoint
from .versions import task_facts, versions_with_part


def _select_results(output: str) -> str:
    sources = {"retryable": "provisional", "output": output}
    columns = ", ".join(sources.get(field, field) for field in Result._fields)
    return f"SELECT {columns} FROM results WHERE batch_id = ?1"


RESULTS = _select_results("output")
_UNPRINTED = _select_results("iif(vector IS NULL, output, '')")


class Totals(NamedTuple):
    counts: dict[str, int]
    fallbacks: int
    new_failures: int
    # Changes whenever the result files would.
    stamp: str


def totals(db: Checkpoint, batch: StoredBatch) -> Totals:
    # Failures are news until a run has ended and reported them, so a killed run's count for the next.
    (reported,) = db.execute(
        """SELECT coalesce(max(id), 0) FROM runs
        WHERE ended_at IS NOT NULL AND command NOT IN ('resolve', 'compare')
        AND id < (SELECT max(id) FROM runs WHERE batch_id = ?)""",
        (batch.id,),
    ).fetchone()
    by_status = ", ".join(f"count(*) FILTER (WHERE status = '{status}')" for status in STATUSES[1:])
    total, *sums, fallbacks, new, changes = db.execute(
        f"""SELECT count(*), {by_status}, count(fallback),
            count(*) FILTER (WHERE failing_since > ? AND status = 'failed'),
            total(run_id) + total(attempts)
        FROM results WHERE batch_id = ?""",
        (reported, batch.id),
    ).fetchone()
    counts = {"total": total, **dict(zip(STATUSES, [total - sum(sums), *sums], strict=True))}
    stamp = jsontext.digest([counts, changes, batch.fields, *answers.stamp(db, batch)])
    return Totals(counts, fallbacks, new, stamp)


def results(
    db: Checkpoint, batch: StoredBatch, status: str | None = None, *, unprinted: bool = False
) -> Iterator[Result]:
    """With `unprinted`, one that has a `vector` has "" as its output, which is much quicker."""
    query = f"{_UNPRINTED if unprinted else RESULTS} AND (?2 IS NULL OR status = ?2) ORDER BY row"
    return map(Result._make, db.execute(query, (batch.id, status)))


def result_at(db: Checkpoint, batch: StoredBatch, row: int) -> Result | None:
    return next(map(Result._make, db.execute(f"{RESULTS} AND row = ?2", (batch.id, row)).fetchall()), None)


def input_at(db: Checkpoint, batch: StoredBatch, row: int) -> tuple[int, str, str]:
    """A row's work, its key, and its JSON as the task sees it."""
    query = "SELECT work_id, key, input FROM results WHERE batch_id = ? AND row = ?"
    work_id, key, text = db.execute(query, (batch.id, row)).fetchone()
    return work_id, key, text


def output_of(db: Checkpoint, work_id: int | None) -> str | None:
    found = db.execute(f"SELECT {RESULT_OF_WORK} FROM work WHERE id = ?", (work_id,)).fetchone()
    return found[0] if found else None


def content_digest(db: Checkpoint, batch: StoredBatch, row: int) -> bytes:
    """It covers the row's attachments."""
    query = "SELECT digest FROM results JOIN contents ON id = content_id WHERE batch_id = ? AND row = ?"
    return bytes(db.execute(query, (batch.id, row)).fetchone()[0])


def example_of(db: Checkpoint, batch: StoredBatch, field: str | None) -> Any:
    """The first value that a result has in this field, or for None, as its whole output."""
    for (text,) in db.execute(
        "SELECT output FROM results WHERE batch_id = ? AND output NOT NULL", (batch.id,)
    ):
        value = jsontext.loads(text)
        if field is not None:
            value = value.get(field) if isinstance(value, dict) else None
        if value is not None:
            return value
    return None


def own_result(db: Checkpoint, batch: StoredBatch) -> str | None:
    """Any output that the batch's task has given itself."""
    query = """SELECT output FROM results WHERE batch_id = ? AND version = ? AND output NOT NULL
        AND fallback IS NULL AND given_by IS NULL LIMIT 1"""
    found = db.execute(query, (batch.id, batch.version)).fetchone()
    return found[0] if found else None


def rejected_answers(db: Checkpoint, batch: StoredBatch) -> Callable[[Result], str | None] | None:
    """Gives the answer that was last turned down in the run where a row failed. None if no row has one."""
    query = """SELECT answer FROM results r
        CROSS JOIN events e ON e.work_id = r.work_id AND e.run_id = r.run_id
        WHERE batch_id = ? AND status = 'failed' AND e.error_type NOT NULL AND answer != ''"""

    def latest(result: Result) -> str | None:
        found = db.execute(f"{query} AND row = ? ORDER BY e.id DESC", (batch.id, result.row)).fetchone()
        return found[0] if found else None

    return latest if db.has(query, (batch.id,)) else None


def rejected_by_key(db: Checkpoint) -> dict[str, list[str]]:
    """Every answer that was turned down in any batch, the latest last."""
    found = defaultdict(list)
    query = """SELECT DISTINCT i.key, answer, e.id FROM events e CROSS JOIN items i INDEXED BY items_by_work
        USING (work_id) WHERE error_type NOT NULL AND answer NOT NULL ORDER BY e.id"""
    for key, answer, _ in db.execute(query):
        found[key].append(answer)
    return found


def keys_with_earlier_answers(db: Checkpoint) -> set[str]:
    """Those that may have had a result other than their present one, in any batch."""
    query = """SELECT key FROM (
            SELECT key, coalesce(vector, output) AS output, attempts, given_by FROM results
        ) GROUP BY key
        HAVING count(DISTINCT output) > 1 OR max(output NOT NULL AND (attempts > 1 OR given_by NOT NULL))
        OR (max(output NOT NULL) AND max(output IS NULL))"""
    return {key for (key,) in db.execute(query)}


def has_events(db: Checkpoint, work_id: int) -> bool:
    return db.has("SELECT 1 FROM events WHERE work_id = ?", (work_id,))


def results_by_version(db: Checkpoint, batch: StoredBatch) -> dict[str, int]:
    """How many good results each task has given, the most first."""
    query = f"""SELECT version, count(*) FROM results WHERE batch_id = ? AND status IN {GOOD}
        AND given_by IS NULL GROUP BY 1 ORDER BY 2 DESC"""
    return dict(db.execute(query, (batch.id,)))


def has_samples(db: Checkpoint, batch: StoredBatch) -> bool:
    """Whether its task has `samples`, or one whose results it has kept."""
    if not (sampled := versions_with_part(db, "task.samples")):
        return False
    kept = "SELECT 1 FROM results WHERE batch_id = ? AND agreement NOT NULL"
    return batch.version in sampled or db.has(kept, (batch.id,))


def result_columns(db: Checkpoint, batch: StoredBatch, extra: ExtraFields) -> Columns:
    found = db.execute(
        """SELECT DISTINCT field.key FROM results, json_each(output) field
        WHERE batch_id = ? AND vector IS NULL AND output GLOB '{*' LIMIT ?""",
        (batch.id, FIELD_LIMIT + 1),
    )
    fields = list(dict.fromkeys([*batch.fields, *(key for (key,) in found)]))
    if len(fields) > max(FIELD_LIMIT, len(batch.fields)):
        fields = []
    not_objects = "SELECT 1 FROM results WHERE batch_id = ? AND output NOT GLOB '{*' AND output != 'null'"
    has_whole_outputs = not fields or db.has(not_objects, (batch.id,))
    return Columns(batch.layout, fields, has_whole_outputs, _mixed_models(db, batch), extra)


def _mixed_models(db: Checkpoint, batch: StoredBatch) -> dict[str, str | None]:
    """By version, where several tasks have given the batch's results."""
    tasks = task_facts(db)
    if len(tasks) < 2 or len(used := results_by_version(db, batch)) < 2:
        return {}
    return {version: tasks[version].model for version in used}


def part_names(db: Checkpoint) -> list[str]:
    """Of every version of the task."""
    return [name for (name,) in db.execute("SELECT DISTINCT part.key FROM tasks, json_each(parts) part")]


def has_fixes(db: Checkpoint) -> bool:
    return db.has("SELECT 1 FROM fixes")


def commonest_errors(db: Checkpoint, batch: StoredBatch, most: int) -> list[tuple[str, int, str]]:
    """Each error type, how many items failed with it, and the first one's message."""
    rows = db.execute(
        """SELECT error_type, count(*), error, min(row) FROM results WHERE batch_id = ? AND status = 'failed'
        GROUP BY 1 ORDER BY 2 DESC, 4 LIMIT ?""",
        (batch.id, most),
    )
    return [row[:3] for row in rows]


def event_totals(db: Checkpoint, batch: StoredBatch) -> dict[str, dict[str, int]]:
    """By kind, then by error type."""
    found: dict[str, dict[str, int]] = {}
    query = """SELECT kind, coalesce(error_type, 'none'), count(*) FROM events
        WHERE run_id IN (SELECT id FROM runs WHERE batch_id = ?) GROUP BY 1, 2 ORDER BY 3 DESC"""
    for kind, error_type, count in db.execute(query, (batch.id,)):
        found.setdefault(kind, {})[error_type] = count
    return found


def runnable_keys(db: Checkpoint, batch: StoredBatch, keys: tuple[str, ...]) -> dict[str, bool]:
    """For each of these keys that the batch has, whether it has a row that can be run."""
    query = """SELECT key, count(occurrence) > 0 FROM results
        WHERE batch_id = ? AND key IN (SELECT value FROM json_each(?)) GROUP BY key"""
    return dict(db.execute(query, (batch.id, jsontext.dumps(keys))))
