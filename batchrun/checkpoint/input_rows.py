"""`input_rows`: a temporary view of the rows in hand, whether they are only staged or a stored batch's.

Its columns are row, key, digest, occurrence and input. A row that was turned away has no occurrence.

A run builds on these temporary tables, in this order:

    staged      staging.py     an input's rows, until they are stored as a batch
    input_rows  here           the rows in hand, for all that follows
    links       identities.py  which of them have acted; read by actions.py, stale.py and queue.py
"""

from collections import Counter
from collections.abc import Iterator

from .. import jsontext
from ..layout import PATH_COLUMN, Layout
from ..sources.likeness import by_column, plain_spelling
from .batches import GOOD, StoredBatch
from .database import Checkpoint
from .keys import CONTENT_KEY

# The names of a row's columns.
Shape = frozenset[str]
_MOST_SHAPES = 4
STAGED_KEY = f"coalesce(key, {CONTENT_KEY})"


def use_staged(db: Checkpoint) -> None:
    _define(
        db,
        f"""SELECT row, {STAGED_KEY} AS key, digest, iif(verdict IS NULL, occurrence, NULL) AS occurrence,
        input FROM staged""",
    )


def use_batch(db: Checkpoint, batch: StoredBatch) -> None:
    _define(db, rows_of(batch))


def rows_of(batch: StoredBatch) -> str:
    """A query for a batch's rows, with the view's columns."""
    return f"""SELECT row, key, digest, occurrence, r.input AS input
        FROM results r CROSS JOIN contents c ON c.id = content_id WHERE batch_id = {batch.id:d}"""


def runnable_rows(db: Checkpoint) -> Iterator[tuple[str, str]]:
    """The key and the JSON of each."""
    return db.execute("SELECT key, input FROM input_rows WHERE occurrence IS NOT NULL")


def file_paths(db: Checkpoint, batch: StoredBatch, *, every_row: bool) -> list[str]:
    """For a folder's batch. Unless `every_row`, only of the rows that have no good result."""
    query = f"""SELECT json_extract(input, '$.{PATH_COLUMN}') AS path FROM results WHERE batch_id = ?
        AND typeof(path) = 'text' AND occurrence IS NOT NULL AND (? OR status NOT IN {GOOD})"""
    return [path for (path,) in db.execute(query, (batch.id, every_row))]


def _define(db: Checkpoint, query: str) -> None:
    db.execute("DROP VIEW IF EXISTS temp.input_rows")
    db.execute(f"CREATE TEMP VIEW input_rows AS {query}")


def pair_alike(db: Checkpoint, earlier: str, later: str, layout: Layout) -> None:
    """Fill the table `pairs (earlier, later)` with the ids of rows that agree in the columns that both have.

    `earlier` and `later` are queries for an id and a row's JSON, and `layout` is that of the later rows.
    Where several rows are alike, they are paired in order.
    """
    db.create_function("likeness", 2, _likeness)
    db.execute("DROP TABLE IF EXISTS temp.pairs")
    db.execute("CREATE TEMP TABLE pairs (earlier INTEGER PRIMARY KEY, later INTEGER UNIQUE)")
    # A table with an index, since SQLite may join two subqueries by comparing every pair of rows.
    db.execute("CREATE TEMP TABLE IF NOT EXISTS sought (id, likeness, nth, PRIMARY KEY (likeness, nth))")

    def numbered(query: str, side: str, condition: str) -> str:
        return f"""WITH found (id, input) AS ({query}),
            unpaired AS MATERIALIZED (SELECT id, likeness(input, :columns) AS likeness FROM found
                WHERE id NOT IN (SELECT {side} FROM pairs) AND {condition})
            SELECT *, row_number() OVER (PARTITION BY likeness ORDER BY id) AS nth FROM unpaired"""

    shapes = Counter(_shape(row_json) for _, row_json in db.execute(earlier))
    for columns, fitting in _comparisons(shapes, layout):
        db.create_function("fits", 1, lambda row_json, fitting=fitting: _shape(row_json) in fitting)
        values = {"columns": jsontext.dumps(columns)}
        db.execute(f"INSERT INTO sought {numbered(earlier, 'earlier', 'fits(input)')}", values)
        db.execute(
            f"""INSERT INTO pairs SELECT sought.id, here.id
            FROM ({numbered(later, "later", "1")}) AS here CROSS JOIN sought USING (likeness, nth)""",
            values,
        )
        db.execute("DELETE FROM sought")
        if db.execute("SELECT count(*) FROM pairs").fetchone()[0] == shapes.total():
            return


def _shape(row_json: str) -> Shape:
    return frozenset(by_column(row_json))


def _comparisons(shapes: Counter[Shape], layout: Layout) -> Iterator[tuple[list[str] | None, set[Shape]]]:
    """The columns to compare, the surest first, each with the shapes of earlier rows that they are for."""
    present, visible = {name.casefold() for name in layout.columns}, layout.visible_columns
    # Where one column has gone and another has come, the rest may be too little to tell people apart. So
    # such rows pair only if it was a new name for the same values.
    renamed = {shape for shape in shapes if shape - present and visible - shape - {PATH_COLUMN}}
    plain = set(shapes) - renamed
    # JSON rows with optional fields have too many shapes for a pass each.
    if len(plain) > _MOST_SHAPES:
        yield sorted(frozenset().union(*plain) & visible), plain
    commonest = [shape for shape, _ in shapes.most_common() if shape in plain][:_MOST_SHAPES]
    for shape in sorted(commonest, key=lambda shape: len(shape & visible), reverse=True):
        if shape & visible:
            yield sorted(shape & visible), {shape}
    if renamed:
        yield None, renamed


def _likeness(row_json: str, columns_json: str) -> str:
    """Of those columns, or with null, of all values whatever their columns are called."""
    row, columns = by_column(row_json), jsontext.loads(columns_json)
    if columns is None:
        return jsontext.digest(sorted(map(plain_spelling, row.values())))
    return jsontext.digest([plain_spelling(row.get(name)) for name in columns])


def pair_with_batch(db: Checkpoint, earlier: StoredBatch, layout: Layout) -> None:
    """`pair_alike` for the row numbers of that batch and of the rows in hand."""
    runnable = "SELECT row, input FROM ({}) WHERE occurrence IS NOT NULL"
    pair_alike(db, runnable.format(rows_of(earlier)), runnable.format("input_rows"), layout)
