"""A random sample of the rows in hand, which is the same each time.

Each row gets a number from a hash of what names it, and a sample is the rows with the lowest numbers. So a
larger sample contains a smaller one, and other rows may come, go or move without changing a row's chance.
"""

import hashlib
from collections.abc import Collection

from .. import jsontext
from ..layout import PATH_COLUMN, Layout
from ..sources.likeness import by_column, plain_spelling
from .database import Checkpoint

# A column can name the rows if it has at least this many different values for each row.
_DISTINCT_SHARE = 0.9
_RUNNABLE = "input_rows WHERE occurrence IS NOT NULL"


def draw_sample(db: Checkpoint, layout: Layout, size: int, read_columns: Collection[str]) -> list[int]:
    """The rows' numbers. `read_columns` are those that the task reads; none, where that is not known."""
    db.create_function("hash", -1, _hash)
    db.create_function("hash_of_cells", 2, _hash_of_cells)
    columns = [] if layout.key_column else _naming_columns(db, layout, read_columns)
    name = "key" if layout.key_column else "hash_of_cells(input, :columns)"
    # Rows with one name are numbered, so that each has a chance of its own.
    query = f"""WITH named AS MATERIALIZED (SELECT row, {name} AS name FROM {_RUNNABLE})
        SELECT row FROM (SELECT *, row_number() OVER (PARTITION BY name ORDER BY row) AS nth FROM named)
        ORDER BY hash(name, nth) LIMIT :size"""
    values = {"columns": jsontext.dumps(columns), "size": min(size, layout.rows)}
    return sorted(row for (row,) in db.execute(query, values))


def _naming_columns(db: Checkpoint, layout: Layout, read_columns: Collection[str]) -> list[str]:
    """What stands in for a key. It is as few columns as will do, so that a new one changes nothing."""
    visible = layout.visible_columns - {PATH_COLUMN} or layout.visible_columns
    wanted = visible & {name.casefold() for name in read_columns} or visible
    candidates = [name for name in map(str.casefold, layout.columns) if name in wanted]
    if len(candidates) == 1:
        return candidates
    query = f"SELECT count(DISTINCT hash_of_cells(input, ?)) >= ? * count(*) FROM {_RUNNABLE}"
    for name in candidates:
        if db.execute(query, (jsontext.dumps([name]), _DISTINCT_SHARE)).fetchone()[0]:
            return [name]
    return sorted(candidates)


def _hash_of_cells(row_json: str, columns_json: str) -> int:
    row = by_column(row_json)
    return _hash(*(plain_spelling(row.get(name)) for name in jsontext.loads(columns_json)))


def _hash(*parts: str | int) -> int:
    """A change to this formula would change every user's sample."""
    return int.from_bytes(hashlib.blake2b(jsontext.encode(parts), digest_size=8).digest(), signed=True)
