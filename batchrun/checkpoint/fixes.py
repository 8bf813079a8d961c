"""Rows that a person has edited."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from .. import jsontext
from ..errors import UsageError
from ..events import Event, EventKind
from ..layout import Layout
from ..sources.likeness import by_column, key_in
from . import identities
from .batches import StoredBatch, lineage_of, update_batch
from .database import Checkpoint
from .input_rows import pair_alike
from .journal import Journal


class Fix(NamedTuple):
    row: int
    key: str
    # The row's new JSON.
    input: str
    # Each changed cell, in words.
    changes: list[str]


@dataclass
class Edits:
    """What an edited failure file asks for."""

    # The rows to run again, whether they were changed or not.
    rows: list[int] = field(default_factory=list)
    fixes: list[Fix] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def apply_edits(db: Checkpoint, batch: StoredBatch, edits: Edits, journal: Journal) -> StoredBatch:
    """From now on these rows are run and shown as they were edited. It is all or nothing."""
    with db.transaction():
        work_ids = _store(db, batch, edits.fixes)
        for fix in edits.fixes:
            for change in fix.changes:
                journal.event(
                    Event(
                        EventKind.EDIT, "input", f"edited {change}", time.time(), work_ids[fix.row], fix.key
                    )
                )
        if _use_fixed_keys(db, batch, edits.fixes):
            identities.note_last_seen(db, batch)
            identities.link_rows(db, lineage_of(db, batch).name, batch.layout)
        journal.commit()
        return update_batch(db, batch, files_stamp=None)


def _store(db: Checkpoint, batch: StoredBatch, fixes: list[Fix]) -> dict[int, int]:
    """Returns the work of each row."""
    db.execute("CREATE TEMP TABLE edited (row INTEGER PRIMARY KEY, input TEXT, work_id INTEGER)")
    db.executemany("INSERT INTO edited (row, input) VALUES (?, ?)", ((fix.row, fix.input) for fix in fixes))
    _give_work_to_bad_rows(db, batch)
    db.execute(
        "UPDATE edited SET work_id = (SELECT work_id FROM items WHERE batch_id = ? AND row = edited.row)",
        (batch.id,),
    )
    db.execute(
        """INSERT OR REPLACE INTO fixes
        SELECT content_id, occurrence, input FROM edited CROSS JOIN work ON id = work_id"""
    )
    is_edited = "work_id IN (SELECT work_id FROM edited)"
    # In every batch that shares the work, so that no result stands beside a row it was not made from.
    db.execute(
        f"""UPDATE items SET input = (
            SELECT fixes.input FROM work CROSS JOIN fixes USING (content_id, occurrence) WHERE id = work_id)
        WHERE {is_edited}"""
    )
    # Steps and requests that were made for the row as it was do not hold.
    db.execute(f"DELETE FROM steps WHERE {is_edited}")
    db.execute(f"DELETE FROM submitted WHERE {is_edited}")
    work_ids = dict(db.execute("SELECT row, work_id FROM edited"))
    db.execute("DROP TABLE edited")
    return work_ids


def _give_work_to_bad_rows(db: Checkpoint, batch: StoredBatch) -> None:
    """An edited row that was turned away as it was read has no work that could be run."""
    query = """SELECT row, content_id, nth FROM (
            SELECT row, content_id, occurrence,
                row_number() OVER (PARTITION BY content_id ORDER BY row) AS nth
            FROM results WHERE batch_id = ?)
        WHERE occurrence IS NULL AND row IN (SELECT row FROM edited)"""
    for row, content_id, occurrence in db.execute(query, (batch.id,)).fetchall():
        (work_id,) = db.execute(
            """INSERT INTO work (lineage_id, content_id, occurrence) VALUES (?, ?, ?)
            ON CONFLICT DO UPDATE SET occurrence = occurrence RETURNING id""",
            (batch.lineage_id, content_id, occurrence),
        ).fetchone()
        db.execute("UPDATE items SET work_id = ? WHERE batch_id = ? AND row = ?", (work_id, batch.id, row))


def _use_fixed_keys(db: Checkpoint, batch: StoredBatch, fixes: list[Fix]) -> bool:
    """A row whose key cell was edited has that key from now on. Returns whether any has."""
    if not (key_column := batch.layout.key_column):
        return False
    keys = {fix.row: key for fix in fixes if (key := key_in(by_column(fix.input), key_column))}
    changed = db.executemany(
        "UPDATE items SET key = ?3 WHERE batch_id = ?1 AND row = ?2 AND key != ?3",
        [(batch.id, *entry) for entry in keys.items()],
    )
    if changed.rowcount < 1:
        return False
    query = """SELECT key FROM results WHERE batch_id = ? AND occurrence IS NOT NULL
        AND key IN (SELECT value FROM json_each(?)) GROUP BY key HAVING count(*) > 1"""
    for (key,) in db.execute(query, (batch.id, jsontext.dumps(list(keys.values())))).fetchall():
        raise UsageError(
            f"The edited key {key!r} is another row's too. Give each row its own; nothing was run."
        )
    return True


def apply_to_staged(db: Checkpoint, layout: Layout, latest: StoredBatch | None) -> None:
    """Fix the staged rows that a person has fixed before."""
    if not db.has("SELECT 1 FROM fixes"):
        return
    db.execute(
        """INSERT INTO staged_fixes SELECT row, fixes.input, staged.input
        FROM staged CROSS JOIN contents USING (digest)
        CROSS JOIN fixes ON content_id = contents.id AND fixes.occurrence = staged.occurrence"""
    )
    if latest and latest.layout.visible_columns != layout.visible_columns:
        _carry_to_other_columns(db, layout)
    db.execute(
        """UPDATE staged SET input = f.input, verdict = nullif(verdict, 'BadRow')
        FROM staged_fixes f WHERE staged.row = f.row"""
    )
    if key_column := layout.key_column:
        db.create_function("fixed_key", 1, lambda row_json: key_in(by_column(row_json), key_column))
        db.execute(
            """UPDATE staged SET key = coalesce(fixed_key(input), key)
            WHERE row IN (SELECT row FROM staged_fixes)"""
        )


def _carry_to_other_columns(db: Checkpoint, layout: Layout) -> None:
    """A row that has only gained or lost a column still needs the cells that were fixed."""
    originals = """SELECT fixes.rowid, contents.input FROM fixes JOIN contents ON contents.id = content_id
        WHERE digest NOT IN (SELECT digest FROM staged)"""
    pair_alike(
        db, originals, "SELECT row, input FROM staged WHERE row NOT IN (SELECT row FROM staged_fixes)", layout
    )
    found = db.execute(
        """SELECT later, staged.input, fixes.input FROM pairs JOIN staged ON row = later
        JOIN fixes ON fixes.rowid = earlier"""
    )
    for row, now, fixed in found.fetchall():
        cells = by_column(fixed)
        carried = {name: cells.get(name.casefold(), value) for name, value in jsontext.loads(now).items()}
        db.execute("INSERT INTO staged_fixes VALUES (?, ?, ?)", (row, jsontext.dumps(carried), now))
