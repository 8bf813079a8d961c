"""Gather a report's sections and fill in its template."""

import itertools
import time
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from ..checkpoint import outcomes, trends
from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint
from ..checkpoint.history import History
from ..checkpoint.journal import spending_of
from ..review.cascade import agreement_by_class
from ..review.causes import group_failures
from ..review.provenance import task_lines
from ..review.score_batch import Score
from ..review.summary import Summary
from .items import items_at
from .latency import latency_of
from .sample import SPOT_CHECKS, choose_rows, kind_counts, spot_checks
from .score import report_parts
from .templating import assets, render
from .timeline import timeline_of

BATCHES_COMPARED = 10
CAUSES_SHOWN = 20
FAILURES_GROUPED = 50_000


def render_page(
    db: Checkpoint,
    batch: StoredBatch,
    summary: Summary,
    next_steps: list[tuple[str, str]],
    score: Score | None = None,
) -> str:
    history, kinds = History(db, batch), kind_counts(summary)
    causes = causes_of(history) if kinds["failed"] else []
    fallbacks = trends.fallbacks_used(db, batch, SPOT_CHECKS) if kinds["fallback"] else []
    examples = {
        "failed": [row for cause in causes[:CAUSES_SHOWN] for row in cause["keys"]],
        "fallback": [row for *_, row in fallbacks],
    }
    rows = choose_rows(db, batch, kinds, examples)
    return render(
        "page.html",
        **dict(charts_of(db, batch)),
        **report_parts(db, batch, score) if score else {"score": None},
        summary=summary,
        task_lines=task_lines(summary),
        next_steps=next_steps,
        input_name=PurePath(batch.input_path or "").name,
        made_at=time.time(),
        kinds=kinds,
        causes=causes[:CAUSES_SHOWN],
        rarer_causes=len(causes[CAUSES_SHOWN:]),
        grouped=sum(cause["count"] for cause in causes),
        fallbacks=fallbacks,
        spot_checks=spot_checks(rows["fallback"], examples["fallback"]),
        listed={kind: len(chosen) for kind, chosen in rows.items()},
        items=items_at(history, [row for chosen in rows.values() for row in sorted(chosen)]),
        assets=assets(["style.css"], "filter.js"),
    )


def charts_of(db: Checkpoint, batch: StoredBatch) -> Iterator[tuple[str, Any]]:
    """What the templates need for the charts, by name."""
    yield "unconfirmed_usd", spending_of(db, batch.id).unconfirmed_usd
    yield "events", {kind: sum(types.values()) for kind, types in outcomes.event_totals(db, batch).items()}
    yield "timeline", timeline_of(db, batch)
    yield "latency", latency_of(trends.latencies(db, batch))
    yield "rates", trends.rates(db, batch, BATCHES_COMPARED)
    yield "class_agreements", agreement_by_class(db, batch)


def causes_of(history: History) -> list[dict[str, Any]]:
    """Their `keys` are row numbers, as an input can repeat a key."""
    failures = itertools.islice(history.failures(), FAILURES_GROUPED)
    return group_failures(failure | {"key": failure["row"]} for failure in failures)
