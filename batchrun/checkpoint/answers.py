"""Results that people have given.

An answer lies over the outcome of its work in the view `results`. A run writes only that outcome, so it can
never overwrite an answer, and taking the answer back uncovers the outcome again.
"""

import time
from collections.abc import Iterator
from typing import NamedTuple

from .. import jsontext
from ..layout import Layout
from ..sources.likeness import by_column, changed_columns, key_in
from . import snapshots
from .batches import StoredBatch
from .database import Checkpoint
from .input_rows import pair_alike
from .results_view import WORK_OUTPUT

# A query's end, for the items `i` of a batch that have an answer. It reads no other item.
_ANSWERED_ITEMS = """answered a CROSS JOIN items i INDEXED BY items_by_work
    ON i.work_id = a.work_id AND i.batch_id = ?"""
# The answers to the content of a piece of work, whether it has them yet or not.
_OF_CONTENT = """SELECT answers.id FROM work JOIN lineages l ON l.id = lineage_id
    JOIN answers ON scope = l.name AND answers.content_id = work.content_id
        AND answers.occurrence IS work.occurrence
    WHERE work.id = :work"""
_OF_WORK = f"SELECT answer_id FROM answered WHERE work_id = :work UNION {_OF_CONTENT}"


class Match(NamedTuple):
    """An answer, and the row in hand that it is for."""

    row: int
    key: str
    answer_id: int
    # JSON.
    output: str


def has_any(db: Checkpoint) -> bool:
    return db.has("SELECT 1 FROM answers")


def answered_rows(db: Checkpoint, batch: StoredBatch) -> set[int]:
    return {row for (row,) in db.execute(f"SELECT row FROM {_ANSWERED_ITEMS}", (batch.id,))}


def stamp(db: Checkpoint, batch: StoredBatch) -> list[float]:
    """Changes whenever the batch's answers do. It is empty where there are none."""
    count, times = db.execute(f"SELECT count(*), total(at) FROM {_ANSWERED_ITEMS}", (batch.id,)).fetchone()
    return [count, times] if count else []


def output_of(db: Checkpoint, work_id: int) -> str | None:
    found = db.execute("SELECT output FROM answered WHERE work_id = ?", (work_id,)).fetchone()
    return found[0] if found else None


def replaced_output(db: Checkpoint, work_id: int) -> str | None:
    """What the task gave for an answered row: in this batch, or else when the answer was given."""
    query = f"""SELECT coalesce({WORK_OUTPUT}, replaced) FROM answered
        JOIN answers ON answers.id = answer_id JOIN work ON work.id = work_id WHERE work_id = ?"""
    found = db.execute(query, (work_id,)).fetchone()
    return found[0] if found else None


def put(db: Checkpoint, batch: StoredBatch, row: int, work_id: int, output: str) -> None:
    """It takes the place of an earlier answer to the row."""
    values = {"work": work_id, "output": output, "now": time.time()}
    (answer_id,) = db.execute(f"SELECT max(answer_id) FROM ({_OF_WORK})", values).fetchone()
    (answer_id,) = db.execute(
        f"""INSERT INTO answers (id, scope, content_id, input, layout, output, replaced, at)
        SELECT :id, l.name, content_id, '{{}}', '', :output, {WORK_OUTPUT}, :now
        FROM work JOIN lineages l ON l.id = lineage_id WHERE work.id = :work
        ON CONFLICT DO UPDATE SET output = :output, at = :now,
            replaced = coalesce(excluded.replaced, replaced)
        RETURNING id""",
        values | {"id": answer_id},
    ).fetchone()
    attach(db, batch, row, answer_id)


def attach(db: Checkpoint, batch: StoredBatch, row: int, answer_id: int) -> None:
    """Make the answer this row's result. The next input is compared with the row as it is here."""
    query = "SELECT work_id, content_id, occurrence, input FROM results WHERE batch_id = ? AND row = ?"
    work_id, content_id, occurrence, now = db.execute(query, (batch.id, row)).fetchone()
    (was,) = db.execute("SELECT input FROM answers WHERE id = ?", (answer_id,)).fetchone()
    # A column that has gone is remembered, so that it is a change if it comes back with another value.
    seen = jsontext.dumps(by_column(was) | by_column(now))
    db.execute(
        "UPDATE answers SET content_id = ?, occurrence = ?, input = ?, layout = ? WHERE id = ?",
        (content_id, occurrence, seen, _layout_digest(batch.layout), answer_id),
    )
    snapshots.carry(db, answer_id, work_id)
    db.execute(
        "INSERT OR REPLACE INTO answered SELECT ?, id, output, at FROM answers WHERE id = ?",
        (work_id, answer_id),
    )


def set_aside(db: Checkpoint, batch: StoredBatch, work_id: int) -> None:
    """The row is to run again, since the outcome under the answer is one that a person has overruled."""
    if db.execute("DELETE FROM answered WHERE work_id = ?", (work_id,)).rowcount:
        db.execute(
            """UPDATE items SET outdated_run = (SELECT run_id FROM work WHERE id = ?2 AND occurrence NOT NULL)
            WHERE batch_id = ?1 AND work_id = ?2""",
            (batch.id, work_id),
        )


def take_back(db: Checkpoint, work_id: int) -> None:
    """From every batch that has the answer. Their summaries tell if no row is pending after all."""
    for (answer_id,) in db.execute(_OF_WORK, {"work": work_id}).fetchall():
        db.execute(
            """UPDATE batches SET state = 'partial' WHERE state = 'complete' AND id IN (
                SELECT batch_id FROM answered CROSS JOIN items USING (work_id) WHERE answer_id = ?)""",
            (answer_id,),
        )
        db.execute("DELETE FROM answered WHERE answer_id = ?", (answer_id,))
        db.execute("DELETE FROM answers WHERE id = ?", (answer_id,))


def matches(db: Checkpoint, scope: str, rows: str, layout: Layout, *, by_likeness: bool) -> list[Match]:
    """The latest answer to each of `rows`, which is a query with the columns of `input_rows`.

    `by_likeness` also finds the rows that have only gained or lost columns, or come in another format.
    """
    if not db.has("SELECT 1 FROM answers WHERE scope = ?", (scope,)):
        return []
    same = db.execute(
        f"""SELECT at, row, key, answers.id, output FROM ({rows}) r CROSS JOIN contents USING (digest)
        CROSS JOIN answers INDEXED BY answers_by_content ON content_id = contents.id
        WHERE scope = ? AND answers.occurrence IS r.occurrence""",
        (scope,),
    ).fetchall()
    alike = _alike(db, scope, rows, layout, [found[3] for found in same]) if by_likeness else ()
    latest = {found[1]: Match(*found[1:]) for found in sorted([*same, *alike])}
    return sorted(latest.values())


def _alike(
    db: Checkpoint, scope: str, rows: str, layout: Layout, placed: list[int]
) -> Iterator[tuple[float, int, str, int, str]]:
    db.execute("CREATE TEMP TABLE IF NOT EXISTS unplaced (id INTEGER PRIMARY KEY, input TEXT, key TEXT)")
    db.execute("DELETE FROM unplaced")
    found = db.execute(
        """SELECT id, input FROM answers WHERE scope = ? AND layout != ?
        AND id NOT IN (SELECT value FROM json_each(?))""",
        (scope, _layout_digest(layout), jsontext.dumps(placed)),
    )
    unplaced = [(id, row, key_in(by_column(row), layout.key_column or "")) for id, row in found]
    if not unplaced:
        return
    db.executemany("INSERT INTO unplaced VALUES (?, ?, ?)", unplaced)
    # Comparing rows is slow, so keys narrow them down where they can.
    has_keys = all(key for *_, key in unplaced)
    candidates = f"SELECT * FROM ({rows}) {'WHERE key IN (SELECT key FROM unplaced)' if has_keys else ''}"
    pair_alike(db, "SELECT id, input FROM unplaced", f"SELECT row, input FROM ({candidates})", layout)
    for *match, was, now in db.execute(
        f"""SELECT at, row, key, answers.id, output, answers.input, r.input
        FROM pairs CROSS JOIN answers ON answers.id = earlier CROSS JOIN ({rows}) r ON row = later"""
    ).fetchall():
        if not changed_columns(by_column(was), by_column(now), layout.key_column):
            yield tuple(match)


def _layout_digest(layout: Layout) -> str:
    """Between two inputs with the same one, a row with other content has changed."""
    return jsontext.digest([layout.format, sorted(layout.visible_columns), layout.key_column])
