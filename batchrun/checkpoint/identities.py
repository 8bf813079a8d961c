"""Which rows of an input are those that have acted before.

The answer is the temporary table `links (identity_id, row)`, for the rows in `input_rows`.
"""

from .. import jsontext
from ..files.likeness import by_column, plain_spelling
from ..files.records import Layout
from .batches import StoredBatch
from .database import Checkpoint
from .input_rows import pair_alike, pair_with_batch, rows_of

_UNLINKED_ROWS = "input_rows WHERE occurrence IS NOT NULL AND row NOT IN (SELECT row FROM links)"
_UNLINKED = "id NOT IN (SELECT identity_id FROM links)"
_HAS_ACTED = """EXISTS (SELECT 1 FROM actions
    WHERE identity_id = known.id AND state IN ('intended', 'done', 'confirmed'))"""


def has_identities(db: Checkpoint, scope: str) -> bool:
    return db.has("SELECT 1 FROM identities WHERE scope = ?", (scope,))


def link_rows(db: Checkpoint, scope: str, layout: Layout) -> None:
    """By key where both sides have one, and otherwise by content. Writes only temporary tables."""
    with db.transaction():
        for table in ("links", "known"):
            db.execute(f"DROP TABLE IF EXISTS temp.{table}")
        db.execute("CREATE TEMP TABLE links (identity_id INTEGER PRIMARY KEY, row INTEGER)")
        db.execute("CREATE INDEX temp.links_by_row ON links (row)")
        _list_known(db, scope, layout)
        if db.has("SELECT 1 FROM known WHERE key IS NOT NULL"):
            _link_by_key(db)
        if db.has("SELECT 1 FROM known WHERE key IS NULL"):
            _link_by_content(db, layout)


def _list_known(db: Checkpoint, scope: str, layout: Layout) -> None:
    """Fill `known` with the identities, each with the key that it has under this input's key column."""
    columns = {name.casefold() for name in layout.columns}

    def key_today(key: str | None, key_column: str | None, row_json: str) -> str | None:
        row = by_column(row_json)
        if layout.key_column in row:
            return jsontext.as_text(row[layout.key_column]).strip() or None
        # Where its own key column is gone, today's is most likely the same one under a new name.
        return key if key_column not in columns else None

    db.create_function("key_today", 3, key_today)
    db.execute(
        "CREATE TEMP TABLE known (id INTEGER PRIMARY KEY, key TEXT, content_id INTEGER, occurrence INTEGER)"
    )
    db.execute(
        """INSERT INTO known SELECT id, CASE
            WHEN :column IS NULL THEN NULL
            WHEN :column IN (key_column, '') THEN key
            ELSE key_today(key, key_column, (SELECT input FROM contents WHERE id = content_id)) END,
        content_id, occurrence FROM identities WHERE scope = :scope""",
        {"scope": scope, "column": layout.key_column},
    )


def _link_by_key(db: Checkpoint) -> None:
    db.execute("CREATE INDEX temp.known_by_key ON known (key)")
    db.execute(
        """INSERT OR IGNORE INTO links SELECT id, row FROM input_rows r CROSS JOIN known USING (key)
        WHERE r.occurrence IS NOT NULL"""
    )
    # Another file format may spell the key 7 as 7.0 or 007. Taking it for a new row would act twice.
    db.create_function("plain_spelling", 1, plain_spelling)
    db.execute(
        f"""INSERT OR IGNORE INTO links
        WITH gone AS MATERIALIZED (
            SELECT id, plain_spelling(key) AS spelling FROM known WHERE key IS NOT NULL AND {_UNLINKED}),
        new AS MATERIALIZED (SELECT row, plain_spelling(key) AS spelling FROM {_UNLINKED_ROWS})
        SELECT id, row FROM gone JOIN new USING (spelling)"""
    )


def _link_by_content(db: Checkpoint, layout: Layout) -> None:
    db.execute("CREATE INDEX temp.known_by_content ON known (content_id, occurrence)")
    db.execute(
        f"""INSERT OR IGNORE INTO links
        SELECT known.id, row FROM (SELECT row, digest, occurrence FROM {_UNLINKED_ROWS}) r
        CROSS JOIN contents USING (digest)
        CROSS JOIN known ON content_id = contents.id AND known.occurrence = r.occurrence
        WHERE known.key IS NULL"""
    )
    earlier = f"""SELECT id, (SELECT input FROM contents WHERE id = content_id) FROM known
        WHERE key IS NULL AND {_UNLINKED}"""
    if db.has(earlier) and db.has(f"SELECT 1 FROM {_UNLINKED_ROWS}"):
        pair_alike(db, earlier, f"SELECT row, input FROM {_UNLINKED_ROWS}", layout)
        db.execute("INSERT INTO links SELECT earlier, later FROM pairs")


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
        WHERE identities.id = identity_id"""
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
