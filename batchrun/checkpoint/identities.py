"""Which rows of an input are those that have acted before.

The answer is the temporary table `links (identity_id, row, is_guess)`, for the rows in `input_rows`.
"""

from ..layout import UNRECORDED_KEY, Layout
from ..sources.likeness import by_column, changed_columns, key_in, plain_spelling
from .actions import MAY_HAVE_HAPPENED
from .batches import StoredBatch, latest_batch
from .database import Checkpoint
from .input_rows import pair_alike, pair_with_batch, rows_of

_UNLINKED_ROWS = "input_rows WHERE occurrence IS NOT NULL AND row NOT IN (SELECT row FROM links)"
_UNLINKED = "id NOT IN (SELECT identity_id FROM links)"
_HAS_ACTED = f"EXISTS (SELECT 1 FROM actions WHERE identity_id = known.id AND {MAY_HAVE_HAPPENED})"
# The JSON of a known identity's row as the task last saw it, which is with a person's fix if it has one.
_LAST_SEEN = """coalesce(
    (SELECT input FROM fixes WHERE (content_id, occurrence) = (known.content_id, known.occurrence)),
    (SELECT input FROM contents WHERE id = known.content_id))"""


def link_rows(db: Checkpoint, scope: str, layout: Layout) -> None:
    """By key where both sides have one, and otherwise by content. Writes only temporary tables."""
    with db.transaction():
        for table in ("links", "known"):
            db.execute(f"DROP TABLE IF EXISTS temp.{table}")
        db.execute(
            "CREATE TEMP TABLE links (identity_id INTEGER PRIMARY KEY, row INTEGER, is_guess DEFAULT 0)"
        )
        db.execute("CREATE INDEX temp.links_by_row ON links (row)")
        _list_known(db, scope, layout)
        if layout.key_column is not None and db.has("SELECT 1 FROM known"):
            _link_by_key(db)
            _link_by_spelling(db, layout.key_column)
            _link_by_earlier_key(db, latest_batch(db, scope), layout)
        if db.has(f"SELECT 1 FROM known WHERE key IS NULL AND {_UNLINKED}"):
            _link_by_content(db, layout)


def _list_known(db: Checkpoint, scope: str, layout: Layout) -> None:
    """Fill `known` with the identities, each with the key that it would have in this input."""
    columns = {name.casefold() for name in layout.columns}

    def key_today(key: str | None, key_column: str | None, row_json: str) -> str | None:
        row = by_column(row_json)
        if layout.key_column in row:
            return key_in(row, layout.key_column)
        # Where its own key column is gone, today's may be the same one under a new name.
        return key if key_column not in columns else None

    db.create_function("key_today", 3, key_today)
    db.execute(
        """CREATE TEMP TABLE known (id INTEGER PRIMARY KEY, key TEXT, own_key TEXT, own_key_column TEXT,
        content_id INTEGER, occurrence INTEGER)"""
    )
    db.execute(
        f"""INSERT INTO known SELECT id, CASE
            WHEN :column IS NULL THEN NULL
            WHEN :column = key_column OR :column = :unrecorded THEN key
            ELSE key_today(key, key_column, {_LAST_SEEN}) END,
        key, key_column, content_id, occurrence FROM identities AS known WHERE scope = :scope""",
        {"scope": scope, "column": layout.key_column, "unrecorded": UNRECORDED_KEY},
    )


def _link_by_key(db: Checkpoint) -> None:
    db.execute("CREATE INDEX temp.known_by_key ON known (key)")
    db.execute(
        """INSERT OR IGNORE INTO links (identity_id, row)
        SELECT id, row FROM input_rows r CROSS JOIN known USING (key) WHERE r.occurrence IS NOT NULL"""
    )


def _link_by_spelling(db: Checkpoint, key_column: str) -> None:
    """Another file format may spell the key 007 as 7 or 7.0. Taking that for a new row would act twice."""

    def is_guess(was_json: str, now_json: str) -> bool | None:
        """None if they are different rows."""
        was, now = by_column(was_json), by_column(now_json)
        if not all(isinstance(row.get(key_column, ""), str) for row in (was, now)):
            return False
        # Two texts are two keys, unless all else agrees. Then a spreadsheet may have rewritten one.
        return True if set(changed_columns(was, now, key_column)) <= {key_column} else None

    db.create_function("plain_spelling", 1, plain_spelling)
    db.create_function("is_guess", 2, is_guess)
    db.execute("CREATE TEMP TABLE IF NOT EXISTS gone (spelling TEXT, id INTEGER, PRIMARY KEY (spelling, id))")
    found = db.execute(
        f"INSERT INTO gone SELECT plain_spelling(key), id FROM known WHERE key IS NOT NULL AND {_UNLINKED}"
    )
    if found.rowcount:
        db.execute(
            f"""INSERT OR IGNORE INTO links WITH alike AS MATERIALIZED (
                SELECT id, row, is_guess({_LAST_SEEN}, r.input) AS guess
                FROM input_rows r CROSS JOIN gone ON spelling = plain_spelling(r.key)
                CROSS JOIN known USING (id) WHERE r.occurrence IS NOT NULL)
            SELECT * FROM alike WHERE guess IS NOT NULL"""
        )
        db.execute("DELETE FROM gone")


def _link_by_earlier_key(db: Checkpoint, latest: StoredBatch | None, layout: Layout) -> None:
    """In the first input with another key column, the one before still says which row is which."""
    before = latest.layout.key_column if latest else None
    if not before or layout.key_column in (before, UNRECORDED_KEY):
        return
    if before not in layout.visible_columns:
        # The keys that were worked out for them are guesses, so those that missed are left to their content.
        db.execute(f"UPDATE known SET key = NULL WHERE own_key_column = ? AND {_UNLINKED}", (before,))
        return
    db.create_function("earlier_key", 1, lambda row_json: key_in(by_column(row_json), before))
    db.execute("CREATE INDEX temp.known_by_own_key ON known (own_key)")
    db.execute(
        f"""INSERT OR IGNORE INTO links (identity_id, row)
        WITH here AS MATERIALIZED (SELECT row, earlier_key(input) AS own_key FROM {_UNLINKED_ROWS})
        SELECT id, row FROM here CROSS JOIN known USING (own_key) WHERE own_key_column = ?""",
        (before,),
    )
    db.execute(f"DELETE FROM known WHERE own_key_column = ? AND {_UNLINKED}", (before,))


def _link_by_content(db: Checkpoint, layout: Layout) -> None:
    db.execute("CREATE INDEX temp.known_by_content ON known (content_id, occurrence)")
    db.execute(
        f"""INSERT OR IGNORE INTO links (identity_id, row)
        SELECT known.id, row FROM (SELECT row, digest, occurrence FROM {_UNLINKED_ROWS}) r
        CROSS JOIN contents USING (digest)
        CROSS JOIN known INDEXED BY known_by_content
            ON content_id = contents.id AND known.occurrence = r.occurrence
        WHERE known.key IS NULL"""
    )
    # Several identities may be those of one row, and then one of them stands for all.
    earlier = f"""SELECT min(id), {_LAST_SEEN} FROM known WHERE key IS NULL AND {_UNLINKED}
        GROUP BY content_id, occurrence"""
    if db.has(earlier) and db.has(f"SELECT 1 FROM {_UNLINKED_ROWS}"):
        pair_alike(db, earlier, f"SELECT row, input FROM {_UNLINKED_ROWS}", layout)
        db.execute(
            """INSERT OR IGNORE INTO links (identity_id, row) SELECT known.id, later
            FROM pairs CROSS JOIN known AS first ON first.id = earlier
            CROSS JOIN known INDEXED BY known_by_content USING (content_id, occurrence)
            WHERE known.key IS NULL"""
        )


def count_lost(db: Checkpoint) -> int:
    """The rows that have acted, that no key can find, and that this input lacks."""
    if not db.has(f"SELECT 1 FROM known WHERE key IS NULL AND {_UNLINKED}"):
        return 0
    query = f"""SELECT count(*) FROM known WHERE key IS NULL AND {_UNLINKED} AND {_HAS_ACTED}
        AND (SELECT digest FROM contents WHERE id = content_id) NOT IN (
            SELECT digest FROM input_rows WHERE occurrence IS NULL)"""
    return int(db.execute(query).fetchone()[0])


def gained_rows(db: Checkpoint, latest: StoredBatch, layout: Layout) -> list[int]:
    """The rows that have never acted, and that the latest batch lacks."""
    query = f"""SELECT row FROM {_UNLINKED_ROWS}
        AND digest NOT IN (SELECT digest FROM ({rows_of(latest)}))"""
    if not db.has(query):
        return []
    with db.transaction():
        pair_with_batch(db, latest, layout)
    return [row for (row,) in db.execute(f"{query} AND row NOT IN (SELECT later FROM pairs) ORDER BY row")]


def note_last_seen(db: Checkpoint, batch: StoredBatch) -> None:
    """So that the next input is compared with this one, and a key that was added is not forgotten."""
    values = {"batch": batch.id, "column": batch.layout.key_column}
    seen = """FROM links CROSS JOIN results r ON batch_id = :batch AND r.row = links.row
        WHERE identities.id = identity_id AND NOT is_guess"""
    db.execute(
        f"""UPDATE identities SET content_id = r.content_id, occurrence = r.occurrence {seen}
        AND (identities.content_id, identities.occurrence) != (r.content_id, r.occurrence)""",
        values,
    )
    if batch.layout.key_column:
        db.execute(
            f"""UPDATE identities SET key = r.key, key_column = :column {seen}
            AND (identities.key, key_column) IS NOT (r.key, :column)""",
            values,
        )
