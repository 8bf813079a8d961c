"""Rows that a person has edited."""

from .. import jsontext
from ..errors import UsageError
from ..sources.likeness import by_column, key_in
from ..sources.records import Layout
from .batches import StoredBatch
from .database import Checkpoint
from .input_rows import pair_alike


def fix_row(db: Checkpoint, batch: StoredBatch, row: int, fixed: str) -> int:
    """From now on the row is run and shown like this, in every batch. Returns its work."""
    query = "SELECT work_id, content_id, occurrence FROM results WHERE batch_id = ? AND row = ?"
    work_id, content_id, occurrence = db.execute(query, (batch.id, row)).fetchone()
    if occurrence is None:  # it was turned away as it was read, and so has no work yet
        query = "SELECT count(*) FROM results WHERE batch_id = ? AND content_id = ? AND row <= ?"
        (occurrence,) = db.execute(query, (batch.id, content_id, row)).fetchone()
        (work_id,) = db.execute(
            """INSERT INTO work (lineage_id, content_id, occurrence) VALUES (?, ?, ?)
            ON CONFLICT DO UPDATE SET occurrence = occurrence RETURNING id""",
            (batch.lineage_id, content_id, occurrence),
        ).fetchone()
        db.execute("UPDATE items SET work_id = ? WHERE batch_id = ? AND row = ?", (work_id, batch.id, row))
    db.execute("INSERT OR REPLACE INTO fixes VALUES (?, ?, ?)", (content_id, occurrence, fixed))
    # Steps taken for the row as it was do not hold.
    db.execute("DELETE FROM steps WHERE work_id = ?", (work_id,))
    db.execute("DELETE FROM submitted WHERE work_id = ?", (work_id,))
    return int(work_id)


def show_fixes(db: Checkpoint, batch: StoredBatch) -> None:
    """In every batch that shares the work, so that no result stands beside a row it was not made from."""
    db.execute(
        """UPDATE items SET input = fixes.input FROM fixes JOIN work USING (content_id, occurrence)
        WHERE work.id = items.work_id AND lineage_id = ?""",
        (batch.lineage_id,),
    )


def use_fixed_keys(db: Checkpoint, batch: StoredBatch, fixed_rows: dict[int, str]) -> bool:
    """A row whose key cell was edited has that key from now on. Returns whether any has."""
    keys = {}
    for row, fixed in fixed_rows.items():
        if batch.layout.key_column and (key := key_in(by_column(fixed), batch.layout.key_column)):
            keys[row] = key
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
