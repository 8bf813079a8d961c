"""The screens about whole batches: the list of them, one's overview and failures, and two side by side."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from aiohttp import web

from ... import jsontext
from ...checkpoint.batches import StoredBatch, find_batches
from ...checkpoint.database import Checkpoint
from ...checkpoint.folder import JobFolder
from ...checkpoint.history import History
from ...checkpoint.search import results_at, results_with
from ...errors import UsageError, WriteError
from ...review.diff import CHANGE_WORDS, Change, Diff, batch_before
from ...review.locate import batches_of
from ...review.provenance import task_lines
from ...review.summary import Summary, summarize
from ...text import one_line
from ..items import brief_input
from ..page import FAILURES_GROUPED, causes_of, charts_of
from ..sample import kind_counts
from .score import scored
from .visit import ROWS_SHOWN, BatchVisit, Visit, notices_of, up_to_date

BATCHES_OF_EACH_JOB = 5
BATCHES_SHOWN = 30
CAUSES_SHOWN = 200
# Of each kind of change.
CHANGES_KEPT = 10_000


def jobs(visit: Visit) -> web.Response:
    """Every job's latest batches, or a page of one job's."""
    name, start = visit.path.get("job"), visit.number("start", 0)
    most = BATCHES_SHOWN if name else BATCHES_OF_EACH_JOB
    folders = [find_job(visit, name)] if name else visit.site.jobs()
    listed = [_job(visit, folder, start, most) | {"notices": notices_of(folder)} for folder in folders]
    return visit.page(
        "jobs.html", jobs=listed, kind_counts=kind_counts, only=name, state_folder=str(visit.site.state)
    )


def _job(visit: Visit, folder: JobFolder, start: int, most: int) -> dict[str, Any]:
    def read(db: Checkpoint) -> Iterator[dict[str, Summary]]:
        found: dict[str, Summary] = {}
        for batch in find_batches(db)[start : start + most]:
            found = found | {batch.name: summarize(folder, db, batch)}
            yield found

    try:
        batches = batches_of(folder)
        summaries = visit.ready(folder, visit.start(folder, ("list", start, most), read)).value or {}
    except (UsageError, WriteError) as error:  # One damaged checkpoint must not hide the other jobs.
        return {"name": folder.name, "error": str(error)}
    return {
        "name": folder.name,
        "error": None,
        "batches": [
            (batch, up_to_date(folder, batch, summaries.get(batch.name)))
            for batch in batches[start : start + most]
        ],
        "older": len(batches[start + most :]),
        "next": start + most,
    }


def find_job(visit: Visit, name: str) -> JobFolder:
    for folder in visit.site.jobs():
        if folder.name == name:
            return folder
    raise web.HTTPNotFound(text=f"There is no job {name!r} in {visit.site.state}.")


def find_batch(db: Checkpoint, name: str) -> StoredBatch:
    """`latest` stands for whichever is, so that a bookmark can follow a nightly job."""
    if found := find_batches(db, name=name) or (name == "latest" and find_batches(db)):
        return found[0]
    raise web.HTTPNotFound(text=f"This job has no batch {name!r}. It may have been pruned.")


def overview(at: BatchVisit) -> web.Response:
    def read(db: Checkpoint) -> Iterator[dict[str, Any]]:
        charts: dict[str, Any] = {}
        for name, chart in charts_of(db, at.batch):
            charts = charts | {name: chart}
            yield charts

    drawing = at.start("charts", read)
    summary = at.summary()
    drawn = at.ready(drawing)
    return at.page(
        "overview.html",
        **{"timeline": None, "latency": None, "rates": [], "class_agreements": [], "unconfirmed_usd": 0}
        | (drawn.value or {}),
        **scored(at),
        is_drawn=drawn.is_complete,
        summary=summary,
        kinds=summary and kind_counts(summary),
        task_lines=task_lines(summary) if summary else [],
    )


def failures(at: BatchVisit) -> web.Response:
    def read(db: Checkpoint) -> Iterator[list[dict[str, Any]]]:
        yield causes_of(History(db, at.batch))

    grouping = at.start("causes", read)
    summary, causes = at.summary(), at.ready(grouping).value
    shown = (causes or [])[:CAUSES_SHOWN]
    examples = results_at(at.db, at.batch, [row for cause in shown for row in cause["keys"]])
    grouped = sum(cause["count"] for cause in causes or ())
    return at.page(
        "failures.html",
        is_grouped=causes is not None,
        causes=shown,
        rarer_causes=len(causes or ()) - len(shown),
        grouped=grouped,
        kinds={"failed": summary["counts"]["failed"] if summary and grouped == FAILURES_GROUPED else grouped},
        items={item.row: item for item in examples},
        summary=summary,
    )


def compare(at: BatchVisit) -> web.Response:
    others = [batch for batch in find_batches(at.db) if batch.name != at.batch.name]
    if not others:
        return at.page("compare.html", others=[])
    if name := at.visit.given.get("with"):
        other = find_batch(at.db, name)
    else:
        other = batch_before(at.folder, at.batch) if others[-1].used_at < at.batch.used_at else others[-1]
    there = dataclasses.replace(at, batch=other)

    def read(db: Checkpoint) -> Iterator[tuple[dict[Change, int], list[dict[str, Any]]]]:
        counts, kept = dict.fromkeys(CHANGE_WORDS, 0), list[dict[str, Any]]()
        for row in Diff(there.reference, at.reference, at.visit.site.state).rows(counts):
            if counts[row["change"]] <= CHANGES_KEPT:
                kept.append(row | _sides(row["before"], row["after"]))
            yield counts, kept

    comparing = at.start(("compare", other.name), read)
    summaries = [side.summary(patience=0.1) for side in (there, at)]
    compared = at.ready(comparing)
    counts, rows = compared.value or ({}, [])
    change, start = at.visit.given.get("change", ""), at.visit.number("start", 0)
    rows = [row for row in rows if change in ("", row["change"])]
    shown = rows[start : start + ROWS_SHOWN]
    found = {}
    for side, is_removed in ((at, False), (there, True)):
        if keys := [row["key"] for row in shown if (row["change"] == "removed") == is_removed]:
            for key, result in results_with(at.db, side.batch, keys).items():
                found[key] = side.url("rows", result.row), brief_input(result.input_values(), key)
    return at.page(
        "compare.html",
        others=others,
        other=other,
        sides=[
            {"batch": side.batch, "url": side.url(), "summary": summary}
            | ({"kinds": kind_counts(summary), "task_lines": task_lines(summary)} if summary else {})
            for side, summary in zip((there, at), summaries, strict=True)
        ],
        words=CHANGE_WORDS,
        counts=dict(counts),
        change=change,
        rows=shown,
        found=found,
        start=start,
        listed=len(rows),
        is_complete=compared.is_complete,
    )


def _sides(before: Any, after: Any) -> dict[str, tuple[str, str] | None]:
    """Each outcome's status, and its error or the part of its output that differs from the other's."""
    old, new = before and before["output"], after and after["output"]
    if isinstance(old, dict) and isinstance(new, dict):
        same = {
            name for name in old if name in new and jsontext.dumps(old[name]) == jsontext.dumps(new[name])
        }
        old, new = ({name: output[name] for name in output if name not in same} for output in (old, new))
    return {
        "before": before and (before["status"], one_line(before["error_type"] or _in_words(old), 300)),
        "after": after and (after["status"], one_line(after["error_type"] or _in_words(new), 300)),
    }


def _in_words(output: Any) -> str:
    if isinstance(output, dict):
        return " · ".join(f"{name}: {jsontext.as_text(value)}" for name, value in output.items())
    return jsontext.as_text(output)
