"""Match an input's rows with earlier work in temporary tables, then store them as a batch in one go."""

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .. import jsontext
from ..layout import PATH_COLUMN, Layout
from ..sources.rows import InputRow
from . import fixes
from .batches import GOOD, Lineage, StoredBatch, update_batch
from .database import Checkpoint
from .input_rows import STAGED_KEY, rows_of, use_staged
from .stale import STALE, Today

_ANY_REPEATED_KEY = "SELECT 1 FROM staged GROUP BY key HAVING count(*) > 1"
_REPEATED_KEYS = """
UPDATE staged SET
    verdict = iif(staged.digest = first.digest, 'Skip', 'BadRow'),
    reason = iif(staged.digest = first.digest, 'a repeat of line ' || first.line,
        printf('line %d: the key %Q is on line %d too, with other content', staged.line, key, first.line))
FROM (SELECT key AS repeated, min(row) AS row, line, digest FROM staged WHERE verdict IS NULL
      GROUP BY key HAVING count(*) > 1) AS first
WHERE key = repeated AND staged.row > first.row AND verdict IS NULL
"""
_OCCURRENCES = """
UPDATE staged SET occurrence = numbered.occurrence
FROM (SELECT row, row_number() OVER (PARTITION BY digest ORDER BY row) AS occurrence FROM staged
      WHERE digest IN (SELECT digest FROM staged GROUP BY digest HAVING count(*) > 1)) AS numbered
WHERE staged.row = numbered.row AND numbered.occurrence > 1
"""
_MATCHED = """
staged s LEFT JOIN contents c ON c.digest = s.digest
LEFT JOIN work w ON s.verdict IS NULL
    AND w.lineage_id = :lineage AND w.content_id = c.id AND w.occurrence = s.occurrence
"""
_CONTENT_ID = "coalesce(content_id, :last_contents + row)"


class Forecast(NamedTuple):
    """What a run would find; every row is in exactly one of these."""

    new: int
    changed: int
    unfinished: int
    reused: int
    failed: int
    skipped: int


def _create(db: Checkpoint) -> None:
    db.execute("DROP TABLE IF EXISTS temp.staged")
    db.execute(
        """CREATE TEMP TABLE staged (row INTEGER PRIMARY KEY, line, key TEXT, digest BLOB, verdict, reason,
        occurrence INTEGER DEFAULT 1, ignored, input TEXT)"""
    )
    db.execute("DROP TABLE IF EXISTS temp.staged_fixes")
    db.execute("CREATE TEMP TABLE staged_fixes (row INTEGER PRIMARY KEY, input TEXT, original TEXT)")
    use_staged(db)


_COLUMNS = "staged (row, line, key, digest, input, ignored, verdict, reason)"


def stage_rows(db: Checkpoint, rows: Iterable[InputRow], layout: Layout, latest: StoredBatch | None) -> None:
    """`latest` is the job's latest batch."""
    with db.transaction():
        _create(db)
        db.executemany(
            f"""INSERT INTO {_COLUMNS}
            VALUES (?, ?, nullif(?, ''), ?, ?, nullif(?, ''), nullif(?, ''), nullif(?, ''))""",
            rows,
        )
        # Rows with different keys differ in content too, which saves sorting the rows a second time.
        is_key_content = layout.key_column in layout.visible_columns - {PATH_COLUMN}
        has_distinct_keys = is_key_content and not db.has(_ANY_REPEATED_KEY)
        if not has_distinct_keys:
            db.execute(_OCCURRENCES)
        fixes.apply_to_staged(db, layout, latest)
        if layout.key_column and (not has_distinct_keys or db.has("SELECT 1 FROM staged_fixes")):
            db.execute(_REPEATED_KEYS)


def stage_batch(db: Checkpoint, batch: StoredBatch) -> None:
    """Stage a stored batch's rows again, for when its input may be gone."""
    with db.transaction():
        _create(db)
        db.execute(
            f"""INSERT INTO {_COLUMNS}
            SELECT row, line, key, digest, r.input, ignored,
                iif(occurrence IS NULL, coalesce(error_type, 'Skip'), NULL), coalesce(error, 'resolved')
            FROM results r JOIN contents c ON c.id = content_id WHERE batch_id = ?""",
            (batch.id,),
        )
        db.execute(_OCCURRENCES)


def is_staged(db: Checkpoint, batch: StoredBatch) -> bool:
    """Whether the staged rows are those of that batch."""
    staged = "SELECT row, input FROM staged"
    stored = f"SELECT row, input FROM ({rows_of(batch)})"
    return not any(db.has(f"{one} EXCEPT {other}") for one, other in ((staged, stored), (stored, staged)))


def sample_known_keys(db: Checkpoint, earlier: StoredBatch, size: int) -> list[tuple[str, str]]:
    """Some staged rows whose key that batch has too: each as it was, and as it is."""
    query = """SELECT key, input FROM staged
        WHERE verdict IS NULL AND row % (1 + (SELECT max(row) FROM staged) / ?) = 0"""
    now = dict(db.execute(query, (size,)))
    query = """SELECT key, input FROM results
        WHERE batch_id = ? AND key IN (SELECT value FROM json_each(?)) AND occurrence IS NOT NULL"""
    return [(before, now[key]) for key, before in db.execute(query, (earlier.id, jsontext.dumps(list(now))))]


def staged_good_by_version(db: Checkpoint, lineage: Lineage) -> dict[str, int]:
    query = f"SELECT version, count(*) FROM {_MATCHED} WHERE status IN {GOOD} AND NOT provisional GROUP BY 1"
    return dict(db.execute(query, {"lineage": lineage.id}))


def forecast(
    db: Checkpoint,
    lineage: Lineage,
    stored: StoredBatch | None,
    today: Today,
    answered: list[int],
    sampled: list[int] | None,
) -> Forecast:
    """Of all rows, or of the `sampled` ones. Also notes each row's kind, for `rows_to_do`.

    `answered` are the rows with a person's answer.
    """
    db.execute(
        f"""CREATE TEMP TABLE forecast AS SELECT s.row, CASE
            WHEN verdict = 'Skip' THEN 'skipped'
            WHEN verdict = 'BadRow' THEN 'failed'
            WHEN w.id IS NULL THEN iif(s.key IN (
                SELECT key FROM items WHERE batch_id IN (SELECT id FROM batches WHERE lineage_id = :lineage)
            ), 'changed', 'new')
            WHEN status = 'pending' OR ({STALE}) THEN 'unfinished'
            WHEN iif(:batch IS NULL, provisional, run_id =
                (SELECT outdated_run FROM items WHERE batch_id = :batch AND row = s.row)) THEN 'unfinished'
            WHEN status IN ('failed', 'skipped') THEN status
            ELSE 'reused' END AS kind,
            w.id IN (SELECT work_id FROM submitted) AS is_submitted, w.audit_id
        FROM {_MATCHED}""",
        {"lineage": lineage.id, "batch": stored.id if stored else None, **today._asdict()},
    )
    db.execute(
        "UPDATE forecast SET kind = 'reused', audit_id = NULL WHERE row IN (SELECT value FROM json_each(?))",
        (jsontext.dumps(answered),),
    )
    if sampled is not None:
        db.execute(
            "DELETE FROM forecast WHERE row NOT IN (SELECT value FROM json_each(?))",
            (jsontext.dumps(sampled),),
        )
    return _count_kinds(db)


def forecast_without_guesses(db: Checkpoint) -> Forecast:
    """Change the forecast, so that the rows with a cascade's guess are to be done again."""
    db.execute("UPDATE forecast SET kind = 'unfinished' WHERE kind = 'reused' AND audit_id NOT NULL")
    return _count_kinds(db)


def _count_kinds(db: Checkpoint) -> Forecast:
    kinds = db.execute("SELECT kind, count(*) FROM forecast GROUP BY 1")
    return Forecast(**dict.fromkeys(Forecast._fields, 0) | dict(kinds))


def rows_to_do(db: Checkpoint) -> Iterator[tuple[str, str]]:
    """The key and JSON of each row that `forecast` expects to run. Those with a provider are paid for."""
    return db.execute(
        """SELECT key, input FROM forecast JOIN input_rows USING (row)
        WHERE kind IN ('new', 'changed', 'unfinished') AND is_submitted IS NOT 1 ORDER BY row"""
    )


def store_staged(db: Checkpoint, batch: StoredBatch, run_id: int) -> StoredBatch:
    """Part of the transaction that adds the batch, so that half an input is never a batch."""
    # A row's content is what the input said, without the fix.
    db.execute(
        """INSERT OR IGNORE INTO contents (digest, input)
        SELECT digest, original FROM staged_fixes CROSS JOIN staged USING (row)"""
    )
    db.execute(
        """INSERT OR IGNORE INTO fixes SELECT contents.id, occurrence, f.input
        FROM staged_fixes f CROSS JOIN staged USING (row) CROSS JOIN contents USING (digest)"""
    )
    # New content and new work get the last id plus their row's number, and so need not be looked up.
    values = {"batch": batch.id, "lineage": batch.lineage_id, "run": run_id, "now": time.time()}
    for table in ("contents", "work"):
        (values[f"last_{table}"],) = db.execute(f"SELECT coalesce(max(id), 0) FROM {table}").fetchone()
    added = db.execute(
        """INSERT OR IGNORE INTO contents (id, digest, input)
        SELECT :last_contents + row, digest, input FROM staged ORDER BY row""",
        values,
    )
    # The rows whose content was there before them.
    db.execute(
        "CREATE TEMP TABLE matched (row INTEGER PRIMARY KEY, content_id, work_id, differs, outdated, good)"
    )
    if added.rowcount < db.execute("SELECT coalesce(max(row), 0) FROM staged").fetchone()[0]:
        db.execute(
            f"""INSERT INTO matched SELECT s.row, c.id, w.id, s.input != c.input,
                iif(provisional, run_id, NULL), status IN {GOOD} AND NOT provisional
            FROM {_MATCHED} WHERE c.id != :last_contents + s.row""",
            values,
        )
    db.execute(
        f"""INSERT INTO work (id, lineage_id, content_id, occurrence)
        SELECT :last_work + row, :lineage, {_CONTENT_ID}, occurrence FROM staged LEFT JOIN matched USING (row)
        WHERE work_id IS NULL AND verdict IS NULL""",
        values,
    )
    # A row that an earlier batch turned away too is no news.
    db.execute(
        f"""INSERT INTO work (id, lineage_id, content_id, status, step, error_type, error, run_id,
            finished_at, failing_since)
        SELECT :last_work + row, :lineage, {_CONTENT_ID}, iif(verdict = 'Skip', 'skipped', 'failed'),
            'input', verdict, reason, :run, :now, iif(verdict = 'Skip', NULL, coalesce((
                SELECT failing_since FROM work
                WHERE lineage_id = :lineage AND content_id = matched.content_id
                AND occurrence IS NULL AND failing_since IS NOT NULL), :run))
        FROM staged LEFT JOIN matched USING (row) WHERE verdict IS NOT NULL""",
        values,
    )
    db.execute(
        f"""INSERT INTO items SELECT :batch, row, line, {STAGED_KEY},
            coalesce(work_id, :last_work + row), iif(differs, input, NULL), ignored, outdated
        FROM staged LEFT JOIN matched USING (row)""",
        values,
    )
    (reused,) = db.execute("SELECT count(*) FROM matched WHERE good").fetchone()
    db.execute("DROP TABLE matched")
    db.execute("DROP TABLE staged")
    return update_batch(db, batch, reused=reused)
