"""The rows that differ between two batches, which may be of different jobs."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .batches import StoredBatch
from .database import Checkpoint
from .results_view import as_json

_ITEMS = """SELECT key, row, row_number() OVER (PARTITION BY key ORDER BY row) AS nth
    FROM {schema}.items WHERE batch_id = ?"""
_CHANGED = f"""SELECT b.key, x.status, {as_json("x.output")}, x.error_type,
        y.status, {as_json("y.output")}, y.error_type
    FROM b CROSS JOIN a USING (key, nth)
    CROSS JOIN other.results x ON x.batch_id = :a AND x.row = a.row
    CROSS JOIN main.results y ON y.batch_id = :b AND y.row = b.row
    WHERE (x.status, x.output, x.error_type) IS NOT (y.status, y.output, y.error_type) ORDER BY b.row"""
_ONLY = f"""SELECT own.key, status, {as_json("output")}, error_type
    FROM {{0}} own CROSS JOIN {{1}}.results r ON batch_id = :{{0}} AND r.row = own.row
    WHERE NOT EXISTS (SELECT 1 FROM {{2}} WHERE key = own.key AND nth = own.nth) ORDER BY own.row"""


class Outcome(NamedTuple):
    status: str
    output: str | None
    error_type: str | None


def differences(
    db: Checkpoint, after: StoredBatch, other: Path, before: StoredBatch
) -> Iterator[tuple[str, Outcome | None, Outcome | None]]:
    """By key, with None for the batch that lacks it. `db` holds `after`, and `other` holds `before`."""
    db.execute("ATTACH ? AS other", (f"{other.absolute().as_uri()}?mode=ro",))
    for name, schema, batch in (("a", "other", before), ("b", "main", after)):
        # Kept in the order of the rows, since sorting would hold many outputs in memory at once.
        db.execute(f"CREATE TEMP TABLE {name} (key, row INTEGER PRIMARY KEY, nth, UNIQUE (key, nth))")
        db.execute(f"INSERT INTO {name} {_ITEMS.format(schema=schema)}", (batch.id,))
    ids = {"a": before.id, "b": after.id}
    yield from ((key, Outcome(*facts[:3]), Outcome(*facts[3:])) for key, *facts in db.execute(_CHANGED, ids))
    yield from (
        (key, None, Outcome(*facts)) for key, *facts in db.execute(_ONLY.format("b", "main", "a"), ids)
    )
    yield from (
        (key, Outcome(*facts), None) for key, *facts in db.execute(_ONLY.format("a", "other", "b"), ids)
    )
