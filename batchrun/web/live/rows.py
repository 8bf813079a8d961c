"""The screens about rows: those that match a filter, one row's story, and a file of them."""

import bisect
import tempfile
import time
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from aiohttp import web

from ... import jsontext
from ...checkpoint.answers import answered_rows
from ...checkpoint.batches import StoredBatch
from ...checkpoint.database import Checkpoint
from ...checkpoint.history import History, Record
from ...checkpoint.search import RowFilter, first_outputs, matching_rows, results_at, sample_values
from ...checkpoint.versions import answer_terms
from ...errors import UsageError
from ...events import STATUSES
from ...exports import export_to
from ...policy.suggestions import suggestion
from ...review.causes import cause_id
from ...review.prompts import prompt_lines
from ...sinks.registry import SINKS
from ...sinks.results import Result
from ...text import one_line
from ..items import IN_FULL, brief_input, item_of
from ..sample import kind_counts
from ..score import wrong_row
from ..templating import visible
from ..wording import clip
from .answer_form import AnswerForm
from .scans import Scan
from .score import WrongRows, wrong_rows, wrong_rows_now
from .visit import PATIENCE, ROWS_SHOWN, BatchVisit

KINDS = (*STATUSES, "fallback", "person")
FIELDS_SHOWN = 4
SEARCH_PATIENCE = 1.6
# A field with no more values than this, among so many outputs, is taken for a label and offered as a filter.
MOST_LABELS = 12
OUTPUTS_SAMPLED = 500
# A longer cell is not offered for editing.
LONGEST_CELL = 200_000


def rows(at: BatchVisit) -> web.Response:
    start = at.visit.number("start", 0)
    labelling, finding = _start_labels(at), _start_finding(at)
    summary, wrong = at.summary(patience=0.1), wrong_rows(at)
    found, is_complete = _found(at, finding, wrong, PATIENCE)
    # It is worth waiting a little longer for a search's first screen of rows.
    while at.wanted.text and not is_complete and len(found) < start + ROWS_SHOWN:
        if (waited := time.monotonic() - at.visit.began) > SEARCH_PATIENCE:
            break
        found, is_complete = _found(at, finding, wrong, waited + 0.02)
    results = list(results_at(at.db, at.batch, found[start : start + ROWS_SHOWN]))
    listed = list(map(_listed, results))
    fields = list(dict.fromkeys([*at.batch.fields, *(name for row in listed for name in row["cells"])]))
    labels, columns = at.ready(labelling).value or {}, fields[:FIELDS_SHOWN] or [""]
    if wrong and wrong.score:
        columns = ["Gold", "Answer"]
        for row, result in zip(listed, results, strict=True):
            row |= wrong_row(at.db, at.batch, wrong.score, result)
    return at.page(
        "rows.html",
        summary=summary,
        kinds=summary and kind_counts(summary),
        rows=listed,
        answered=answered_rows(at.db, at.batch),
        fields=columns,
        wrong=wrong,
        all_fields=list(dict.fromkeys([*fields, *labels]))[:200],
        labels={field: values for field, values in labels.items() if values},
        start=start,
        count=len(found),
        is_complete=is_complete,
    )


def _start_finding(at: BatchVisit) -> Scan[Sequence[int]] | None:
    wanted = _checked(at.wanted)

    def read(db: Checkpoint) -> Iterator[Sequence[int]]:
        found = array("i")
        for stretch in matching_rows(db, at.batch, wanted, cause_id):
            found.extend(stretch)
            yield found

    return at.start(wanted, read) if any(wanted) else None


def _found(
    at: BatchVisit, scan: Scan[Sequence[int]] | None, wrong: WrongRows | None, patience: float
) -> tuple[Sequence[int], bool]:
    """The rows so far, and whether that is all."""
    is_scored = not wrong or bool(wrong.score)
    if not scan:
        return wrong.rows if wrong else range(1, at.batch.layout.rows + 1), is_scored
    shown = at.ready(scan, patience)
    is_complete = shown.is_complete and is_scored
    return _among(shown.value or (), wrong.rows if wrong else None), is_complete


def _among(rows: Sequence[int], wrong: Sequence[int] | None) -> Sequence[int]:
    return rows if wrong is None else sorted(set(wrong).intersection(rows))


def rows_now(at: BatchVisit) -> list[int]:
    """All that match, however long it takes."""
    stretches = matching_rows(at.db, at.batch, _checked(at.wanted), cause_id)
    return list(_among([row for found in stretches for row in found], wrong_rows_now(at)))


def _checked(wanted: RowFilter) -> RowFilter:
    if wanted.status not in ("", *KINDS):
        raise UsageError(f"{wanted.status!r} is no status. Choose from: {', '.join(KINDS)}.")
    return wanted._replace(text=wanted.text.strip(), field=wanted.field if wanted.value else "")


def _start_labels(at: BatchVisit) -> Scan[dict[str, list[str]]]:
    def read(db: Checkpoint) -> Iterator[dict[str, list[str]]]:
        yield {field: _labels(all) for field, all in sample_values(db, at.batch, OUTPUTS_SAMPLED).items()}

    return at.start("labels", read)


def _labels(values: list[Any]) -> list[str]:
    counts = Counter(filter(None, map(jsontext.as_text, values)))
    if len(counts) > min(MOST_LABELS, len(values) - 1) or any(len(text) > 40 for text in counts):
        return []
    return sorted(counts)


def _listed(result: Result) -> dict[str, Any]:
    return {
        "row": result.row,
        "key": one_line(result.key, 200),
        "kind": "fallback" if result.fallback else result.status,
        "is_guess": bool(result.guessed_by),
        "agreement": result.agreement,
        "input": brief_input(result.input_values(), result.key),
        "cells": {name: one_line(text, 200) for name, text in output_cells(result.output).items()},
        "error": result.error_type and one_line(f"{result.error_type}: {result.error}", 200),
    }


def output_cells(output: str | None) -> dict[str, str]:
    """An output that is no object has the one field ''."""
    if output is None:
        return {}
    value = jsontext.loads(output)
    fields = value if isinstance(value, dict) else {"": value}
    return {name: jsontext.as_text(cell) for name, cell in fields.items()}


def input_cells(batch: StoredBatch, given: str) -> dict[str, str]:
    """Those that the task sees, as a form shows them."""
    values = jsontext.loads(given)
    names = [name for name in batch.layout.columns if name.casefold() in batch.layout.visible_columns]
    return {name: visible(jsontext.as_text(values.get(name))) for name in names}


def record_at(at: BatchVisit, history: History) -> Record:
    row = at.visit.number("row", 0)
    if not (found := history.row(row)):
        raise web.HTTPNotFound(text=f"Batch {at.batch.name} has no row {row:,}.")
    return found[0]


def answer_form(at: BatchVisit, output: str | None) -> AnswerForm:
    schema = answer_terms(at.db, at.batch.version).schema
    like = None if output or schema else next(first_outputs(at.db, at.batch, 1), None)
    return AnswerForm(schema, output, like)


def story(at: BatchVisit) -> web.Response:
    finding = _start_finding(at)
    history = History(at.db, at.batch)
    with at.db.transaction():
        record = record_at(at, history)
        item = item_of(history, record, IN_FULL)
    if not any(line.label == "Prompt" for line in item["lines"]):
        prompts = prompt_lines(at.db, at.batch, record)
        item["lines"][1:1] = [line._replace(text=clip(line.text, IN_FULL.longest)) for line in prompts]
    found, _ = _found(at, finding, wrong_rows(at), 0.1)
    place, after = bisect.bisect_left(found, item["row"]), bisect.bisect_right(found, item["row"])
    cells = input_cells(at.batch, record["input"])
    return at.page(
        "story.html",
        item=item,
        record=record,
        advice=suggestion(record["error_type"]) if record["status"] == "failed" else "",
        cells=[(n, name, text) for n, (name, text) in enumerate(cells.items()) if len(text) <= LONGEST_CELL],
        was=jsontext.digest(record["output"]),
        fields=answer_form(at, record["output"]).fields
        if len(record["output"] or "") <= LONGEST_CELL
        else [],
        start=place - place % ROWS_SHOWN,
        previous=found[place - 1] if place else None,
        next=found[after] if after < len(found) else None,
    )


def download(at: BatchVisit) -> web.Response:
    """Every row that matches, as `export --where` would write it, so that `resolve --from` takes it back."""
    if (format := at.visit.path["format"]) not in SINKS:
        raise UsageError(f"Rows cannot be downloaded as {format!r}. {SINKS.hint(format)}")
    with tempfile.TemporaryDirectory() as folder, at.db.transaction():
        path = Path(folder, f"results.{format}")
        export_to(path, at.db, at.batch, rows=rows_now(at))
        # The response reads it after the folder is gone, and then closes it.
        return web.Response(body=path.open("rb"), headers={"Content-Disposition": "attachment"})
