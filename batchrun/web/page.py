"""Gather a report's sections and fill in its template."""

import base64
import hashlib
import itertools
import time
from importlib.resources import files
from pathlib import PurePath
from typing import Any

import jinja2
from markupsafe import Markup

from ..checkpoint import outcomes, trends
from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint
from ..checkpoint.history import History
from ..checkpoint.journal import spending_of
from ..review.causes import group_failures
from ..review.provenance import task_lines
from ..review.summary import Summary
from ..text import dollars, inert, one_line, plural
from . import wording
from .items import items_at
from .latency import latency_of
from .sample import SPOT_CHECKS, choose_rows, kind_counts, spot_checks
from .timeline import timeline_of

BATCHES_COMPARED = 10
CAUSES_SHOWN = 20
FAILURES_GROUPED = 50_000


def render_page(
    db: Checkpoint, batch: StoredBatch, summary: Summary, next_steps: list[tuple[str, str]]
) -> str:
    history, kinds = History(db, batch), kind_counts(summary)
    causes = _causes(history) if kinds["failed"] else []
    fallbacks = trends.fallbacks_used(db, batch, SPOT_CHECKS) if kinds["fallback"] else []
    examples = {
        "failed": [row for cause in causes[:CAUSES_SHOWN] for row in cause["keys"]],
        "fallback": [row for *_, row in fallbacks],
    }
    rows = choose_rows(db, batch, kinds, examples)
    assets = {name: _asset(name) for name in ("style.css", "filter.js")}
    return (
        _environment()
        .get_template("page.html")
        .render(
            summary=summary,
            task_lines=task_lines(summary),
            next_steps=next_steps,
            input_name=PurePath(batch.input_path or "").name,
            made_at=time.time(),
            kinds=kinds,
            timeline=timeline_of(db, batch),
            events={kind: sum(types.values()) for kind, types in outcomes.event_totals(db, batch).items()},
            causes=causes[:CAUSES_SHOWN],
            rarer_causes=len(causes[CAUSES_SHOWN:]),
            grouped=sum(cause["count"] for cause in causes),
            latency=latency_of(trends.latencies(db, batch)),
            unconfirmed_usd=spending_of(db, batch.id).unconfirmed_usd,
            rates=trends.rates(db, batch, BATCHES_COMPARED),
            fallbacks=fallbacks,
            spot_checks=spot_checks(rows["fallback"], examples["fallback"]),
            listed={kind: len(chosen) for kind, chosen in rows.items()},
            items=items_at(history, [row for chosen in rows.values() for row in sorted(chosen)]),
            assets=assets,
            hashes={name: _policy_hash(text) for name, text in assets.items()},
        )
    )


def _causes(history: History) -> list[dict[str, Any]]:
    """Their `keys` are row numbers, as an input can repeat a key."""
    failures = itertools.islice(history.failures(), FAILURES_GROUPED)
    return group_failures(failure | {"key": failure["row"]} for failure in failures)


def _asset(name: str) -> Markup:
    return Markup((files(__package__) / "templates" / name).read_text("utf-8"))


def _policy_hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _visible(value: Any) -> Any:
    """Control codes, and the stray bytes of a file's name, are spelled out."""
    if type(value) is not str:
        return value
    return inert(value.replace("\r\n", "\n")).encode(errors="backslashreplace").decode()


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": "{:,}".format,
        "at": "{:.2f}%".format,
        "plural": plural,
        "dollars": dollars,
        "one_line": one_line,
        "share": wording.share,
        "duration": wording.duration,
        "clock": wording.clock,
    }
    return environment
