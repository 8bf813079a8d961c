"""What the task answered for each row of a batch, for scoring."""

from collections.abc import Iterator

from .batches import StoredBatch
from .database import Checkpoint
from .results_view import WORK_OUTPUT
from .search import ROWS_AT_A_TIME

# A person's answer lies over the task's own, which is the one to be scored.
_OWN_OUTPUT = f"iif(given_by IS NULL, output, (SELECT {WORK_OUTPUT} FROM work WHERE id = work_id))"
_OWN_STATUS = "iif(given_by IS NULL, status, work_status)"

# A row's number, the JSON that has its gold cell, its status, its output, and whether a person answered it.
type Answered = tuple[int, str | None, str, str | None, bool]


def own_outputs(db: Checkpoint, batch: StoredBatch, most: int) -> Iterator[str]:
    """The first ones, wherever they are: a sample leaves most rows pending."""
    query = f"SELECT {_OWN_OUTPUT} AS own FROM results WHERE batch_id = ? AND own NOT NULL LIMIT ?"
    return (text for (text,) in db.execute(query, (batch.id, most)))


def own_answers(db: Checkpoint, batch: StoredBatch, gold: str) -> Iterator[Iterator[Answered]]:
    """In the order of the rows, a stretch of the batch at a time."""
    cells = "input" if gold.casefold() in batch.layout.visible_columns else "ignored"
    query = f"""SELECT row, {cells}, {_OWN_STATUS}, {_OWN_OUTPUT}, given_by NOT NULL
        FROM results WHERE batch_id = ? AND row > ? AND row <= ? ORDER BY row"""
    for after in range(0, batch.layout.rows, ROWS_AT_A_TIME):
        yield db.execute(query, (batch.id, after, after + ROWS_AT_A_TIME))


def own_output_at(db: Checkpoint, batch: StoredBatch, row: int) -> str | None:
    query = f"SELECT {_OWN_OUTPUT} FROM results WHERE batch_id = ? AND row = ?"
    text: str | None = db.execute(query, (batch.id, row)).fetchone()[0]
    return text
