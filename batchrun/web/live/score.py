"""The screen that scores a batch, and the filter for its wrong rows."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from aiohttp import web
from markupsafe import Markup

from ...checkpoint.database import Checkpoint
from ...errors import UsageError
from ...review.score_batch import Pair, Score, output_fields, score_of
from ...review.score_gold import Gold, remembered
from ..score import score_parts
from ..templating import render
from .scans import Scan
from .visit import BatchVisit


def score(at: BatchVisit) -> web.Response:
    return at.page("score.html", fields=output_fields(at.db, at.batch) or [], **scored(at))


def _chosen_gold(at: BatchVisit) -> Gold | None:
    """That of the address, or else that of the job's last `score`."""
    asked = at.wrong_filter
    return Gold(asked.gold, asked.scored or None) if asked.gold else remembered(at.folder)


def _start_scoring(at: BatchVisit, gold: Gold) -> Scan[dict[str, Any] | str | None]:
    """It ends with what the templates need, or with the reason why there is no score."""

    def wrong_link(pair: Pair) -> str:
        return at.url("rows", gold=gold.column, scored=gold.field, wrong=pair)

    def read(db: Checkpoint) -> Iterator[dict[str, Any] | str | None]:
        try:
            found = Score(db, at.batch, gold)
        except UsageError as error:
            yield str(error)
            return
        yield from found.read(db)
        if found.problem:
            yield found.problem
            return
        parts = score_parts(found) | {"wrong_link": wrong_link}
        # During a run the screen is asked for every second, and a large matrix is slow to draw.
        yield parts | {"score_section": Markup(render("score.html", **parts))}

    return at.start(gold, read)


def scored(at: BatchVisit) -> dict[str, Any]:
    """For the templates. While the rows are being read, there is neither a score nor a problem."""
    gold = _chosen_gold(at)
    found = at.ready(_start_scoring(at, gold)).value if gold else None
    shown = {"gold": gold, "score": None, "score_problem": found if isinstance(found, str) else None}
    return shown | found if isinstance(found, dict) else shown


def _wanted_pair(at: BatchVisit) -> tuple[Gold, Pair] | None:
    """Which wrong rows the address asks for."""
    if not at.wrong_filter.wrong:
        return None
    if not (gold := _chosen_gold(at)):
        raise UsageError(
            "This address asks for wrong rows, and names no gold column. Choose one under Score."
        )
    return gold, Pair(*at.wrong_filter.wrong.split("-", 1))


class WrongRows(NamedTuple):
    """Those that an address asks for. Until every row has been read there is no score, and there are none."""

    pair: Pair
    score: Score | None
    rows: Sequence[int]


def wrong_rows(at: BatchVisit) -> WrongRows | None:
    if not (wanted := _wanted_pair(at)):
        return None
    shown, pair = scored(at), wanted[1]
    if shown["score_problem"]:
        raise UsageError(shown["score_problem"])
    return WrongRows(pair, shown["score"], shown["score"].wrong_rows(pair) if shown["score"] else ())


def wrong_rows_now(at: BatchVisit) -> Sequence[int] | None:
    """However long it takes."""
    wanted = _wanted_pair(at)
    return wanted and score_of(at.db, at.batch, wanted[0]).wrong_rows(wanted[1])
