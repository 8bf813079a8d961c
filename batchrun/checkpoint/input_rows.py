"""`input_rows`: a temporary view of the rows in hand, whether they are only staged or a stored batch's.

Its columns are row, key, digest, occurrence and input. A row that was turned away has no occurrence.
"""

from .. import jsontext
from ..files.likeness import by_column, plain_spelling
from ..files.records import Layout
from .batches import StoredBatch
from .database import Checkpoint

# What names a row of an input that has no key.
CONTENT_KEY = "lower(hex(substr(digest, 1, 6))) || iif(occurrence > 1, '-' || occurrence, '')"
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


def _define(db: Checkpoint, query: str) -> None:
    db.execute("DROP VIEW IF EXISTS temp.input_rows")
    db.execute(f"CREATE TEMP VIEW input_rows AS {query}")


def pair_alike(db: Checkpoint, earlier: str, later: str, layout: Layout) -> None:
    """Fill the table `pairs (earlier, later)` with the ids of rows that agree in the columns that both have.

    `earlier` and `later` are queries for an id and a row's JSON, and `layout` is that of the later rows.
    Where several rows are alike, they are paired in order.
    """
    visible = layout.visible_columns

    def shared_columns(row_json: str) -> str:
        return jsontext.dumps(sorted(by_column(row_json).keys() & visible))

    def likeness(row_json: str, columns: str) -> str:
        row = by_column(row_json)
        return jsontext.digest([plain_spelling(row.get(name)) for name in jsontext.loads(columns)])

    db.create_function("shared_columns", 1, shared_columns)
    db.create_function("likeness", 2, likeness)
    for table in ("pairs", "earlier_rows"):
        db.execute(f"DROP TABLE IF EXISTS temp.{table}")
    db.execute("CREATE TEMP TABLE pairs (earlier INTEGER PRIMARY KEY, later INTEGER UNIQUE)")
    db.execute(
        f"""CREATE TEMP TABLE earlier_rows AS WITH found (id, input) AS ({earlier}),
        shaped AS MATERIALIZED (SELECT id, input, shared_columns(input) AS columns FROM found)
        SELECT id, columns, likeness(input, columns) AS likeness FROM shaped"""
    )
    # The more columns two rows agree in, the surer it is that they are one.
    shapes = db.execute(
        """SELECT DISTINCT columns FROM earlier_rows WHERE columns != '[]'
        ORDER BY json_array_length(columns) DESC"""
    )
    for (columns,) in shapes.fetchall():
        db.execute(
            f"""INSERT INTO pairs WITH found (id, input) AS ({later}),
            later_rows AS MATERIALIZED (
                SELECT id, likeness(input, :columns) AS likeness FROM found
                WHERE id NOT IN (SELECT later FROM pairs)),
            a AS (SELECT *, row_number() OVER (PARTITION BY likeness ORDER BY id) AS nth FROM earlier_rows
                WHERE columns = :columns),
            b AS (SELECT *, row_number() OVER (PARTITION BY likeness ORDER BY id) AS nth FROM later_rows)
            SELECT a.id, b.id FROM a JOIN b USING (likeness, nth)""",
            {"columns": columns},
        )


def pair_with_batch(db: Checkpoint, earlier: StoredBatch, layout: Layout) -> None:
    """`pair_alike` for the row numbers of that batch and of the rows in hand."""
    runnable = "SELECT row, input FROM ({}) WHERE occurrence IS NOT NULL"
    pair_alike(db, runnable.format(rows_of(earlier)), runnable.format("input_rows"), layout)
