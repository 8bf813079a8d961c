"""The command that scores a batch against a gold column."""

import sys
from typing import TYPE_CHECKING

import click

from ..errors import UsageError
from . import options
from .process import say, say_json

if TYPE_CHECKING:
    from ..checkpoint.batches import StoredBatch
    from ..checkpoint.database import Checkpoint
    from ..checkpoint.folder import JobFolder
    from ..review.score_batch import Score


@click.command()
@options.batch
@click.option("--gold", required=True, metavar="COLUMN", help="The input's column of right answers.")
@options.field
@options.state
@options.as_json
def score(batch: str | None, gold: str, field: str | None, state: str | None, as_json: bool) -> None:
    """Show how many answers match a column of right ones.

    Failed rows count as wrong. Rows that are pending, skipped or have blank gold are left out.
    From then on, `report` and `view` show the score too.

    \b
    batchrun score triage --gold true_team
    """
    from ..checkpoint.database import open_checkpoint
    from ..review.locate import locate
    from ..review.score_batch import score_of
    from ..review.score_gold import Gold, remember
    from .score_lines import score_lines

    folder, stored = locate(batch, state)
    with open_checkpoint(folder.checkpoint) as db:
        found = score_of(db, stored, Gold(gold, field))
        remember(folder, Gold(found.gold, field))
        say_json(found.as_json()) if as_json else say(score_lines(folder, db, stored, found))


def score_for_report(
    folder: JobFolder, db: Checkpoint, batch: StoredBatch, gold: str | None, field: str | None
) -> Score | None:
    from ..review.score_batch import score_of
    from ..review.score_gold import Gold, remembered

    if gold is not None:
        return score_of(db, batch, Gold(gold, field))
    if field is not None:
        raise UsageError("--field needs --gold COLUMN, the input's column of right answers.")
    if not (last := remembered(folder)):
        return None
    try:
        return score_of(db, batch, last)
    except UsageError as error:
        # Tonight's input may have no such column, and its report is still wanted.
        say([f"The report has no score. {error}"], sys.stderr)
        return None
