"""The commands that only read, and so work during a run."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import click

from ..errors import UsageError
from ..events import STATUSES
from . import options
from .process import say, say_json

if TYPE_CHECKING:
    from ..checkpoint.batches import StoredBatch
    from ..checkpoint.database import Checkpoint
    from ..checkpoint.folder import JobFolder


@contextlib.contextmanager
def _opened(
    reference: str | None, state: str | Path | None, exact: bool = False
) -> Iterator[tuple[JobFolder, Checkpoint, StoredBatch]]:
    from ..checkpoint.database import open_checkpoint
    from ..review.locate import locate

    folder, batch = locate(reference, state)
    with open_checkpoint(folder.checkpoint) as db:
        yield folder, db, dataclasses.replace(batch, is_exact=exact or batch.is_exact)


@click.command()
@options.batch
@options.state
@options.as_json
def status(batch: str | None, state: str | None, as_json: bool) -> None:
    """Show how a batch stands.

    BATCH is a batch id, or a job's name or file for its latest batch. Leave it out where there is one job.

    \b
    batchrun status triage --json
    """
    from ..alerts.failed_starts import standing
    from ..checkpoint.outcomes import event_totals
    from ..review.live import live_status
    from ..review.summary import summarize
    from . import render
    from .alert_lines import alert_lines, or_failed_start

    with or_failed_start(batch, state, as_json), _opened(batch, state) as (folder, db, stored):
        summary = summarize(folder, db, stored) | {"events": event_totals(db, stored)}
        summary |= live_status(folder, stored.name) | standing(folder)
    say_json(summary) if as_json else say([*alert_lines(folder), *render.summary_lines(summary)])


@click.command("list")
@options.batch_argument("job")
@options.state
@options.as_json
def list_(job: str | None, state: str | None, as_json: bool) -> None:
    """List the batches of one job or of all, latest first.

    \b
    batchrun list triage
    """
    from ..checkpoint.batches import find_batches
    from ..checkpoint.database import open_checkpoint
    from ..review.locate import find_jobs, locate
    from ..review.summary import summarize
    from . import render

    summaries = []
    for folder in [locate(job, state)[0]] if job else find_jobs(None, state):
        with open_checkpoint(folder.checkpoint) as db:
            summaries += [summarize(folder, db, batch) for batch in find_batches(db)]
    say_json(summaries) if as_json else say(render.list_lines(summaries))


@click.command()
@options.batch
@options.state
@options.as_json
def failures(batch: str | None, state: str | None, as_json: bool) -> None:
    """Show a batch's failures, grouped by cause.

    \b
    batchrun failures triage
    """
    from ..checkpoint.approvals import open_questions
    from ..checkpoint.history import History
    from ..review.causes import group_failures
    from ..review.summary import summarize
    from . import render

    with _opened(batch, state) as (folder, db, stored):
        summary, causes = summarize(folder, db, stored), group_failures(History(db, stored).failures())
        asked = open_questions(db, stored) if summary["needs_approval"] else []
    waiting = [
        {"key": each.key, "step": each.step, "message": each.message} for each in asked if each.message
    ]
    if as_json:
        say_json(summary | {"causes": causes, "approvals": waiting})
    else:
        say(render.failure_lines(summary, causes, waiting))


@click.command()
@click.argument("key")
@options.batch
@options.state
@options.as_json
def show(key: str, batch: str | None, state: str | None, as_json: bool) -> None:
    """Show one item's input, attempts, conversation and outcome.

    KEY is in failures.csv and in JSONL results. Where no item has that key, a number is taken as a row.

    \b
    batchrun show T-1041
    """
    from ..checkpoint.history import History
    from ..review.live import live_status
    from ..review.story import story_of
    from .story import story_lines

    with _opened(batch, state) as (folder, db, stored):
        history = History(db, stored)
        in_flight = {row["row"]: row for row in live_status(folder, stored.name)["in_flight"]}
        items = history.items(key) or (history.row(int(key)) if key.isdecimal() and len(key) < 12 else [])
        stories = [story_of(history, item) | {"in_flight": in_flight.get(item["row"])} for item in items]
    if not stories:
        raise UsageError(
            f"Key {key!r} is not in batch {stored.name}. `batchrun failures` lists the failed ones."
        )
    if as_json:
        say_json(stories[0] | ({"repeats": stories[1:]} if stories[1:] else {}))
    else:
        say(line for story in stories for line in story_lines(story))


def write_results(
    stream: TextIO,
    batch: str | None,
    state: str | Path | None,
    format: str | None = None,
    status: str | None = None,
    exact: bool = False,
    where: str | None = None,
) -> int:
    """Returns how many cells were escaped."""
    from ..exports import export
    from ..review.picking import rows_to_export
    from ..text import InertStream

    escaped = 0
    with _opened(batch, state, exact) as (_, db, stored), contextlib.suppress(BrokenPipeError):
        escaped = export(
            InertStream(stream) if stream.isatty() else stream,
            format or stored.layout.format,
            db,
            stored,
            status,
            rows_to_export(db, stored, where),
        )
        stream.flush()
    return escaped


@click.command()
@options.batch
@click.option(
    "-o",
    "--output",
    default="-",
    metavar="FILE",
    type=options.PATH,
    help="A .csv, .tsv, .jsonl, .xlsx or .parquet file. Default: stdout.",
)
@click.option(
    "--format", metavar="NAME", help="For stdout: csv, tsv, jsonl or a plug-in's. Default: like the input."
)
@click.option("--status", type=click.Choice(STATUSES), help="Only items with this status.")
@click.option(
    "--where", metavar="EXPR", help="Only rows for which this holds, as a sheet for `resolve --from`."
)
@options.exact
@options.state
def export(
    batch: str | None,
    output: str,
    format: str | None,
    status: str | None,
    where: str | None,
    exact: bool,
    state: str | None,
) -> None:
    """Write a batch's results as they stand now.

    \b
    batchrun export triage -o results.jsonl
    batchrun export triage --where "team == 'other'" -o review.xlsx
    """
    from ..exports import escape_notes, export_to
    from ..job.locations import given_location
    from ..review.picking import rows_to_export
    from ..review.targets import check_target, stored_files
    from ..sinks.registry import SINKS, extension_of

    extension = extension_of(target := given_location(output, "-o"))
    if output == "-":
        escaped = write_results(sys.stdout, batch, state, format, status, exact, where)
    elif format and SINKS.built_in.get(format, format) != SINKS.built_in.get(extension, extension):
        raise UsageError(f"--format {format} does not fit {target}. A file's name sets its format.")
    else:
        with _opened(batch, state, exact) as (_, db, stored):
            check_target(target, "-o", stored_files(db, stored))
            rows = rows_to_export(db, stored, where)
            escaped = export_to(target, db, stored, status, rows)
        if rows == []:
            say([f"No row matches --where, so {target} has only its header."], sys.stderr)
    if escaped:
        say(escape_notes(escaped), sys.stderr)


@click.command()
@options.batch_argument("before")
@options.batch_argument("after")
@options.state
@options.as_json
def diff(before: str | None, after: str | None, state: str | None, as_json: bool) -> None:
    """Show the rows that changed status or output between two batches.

    Rows are matched by key. With one batch named, or none, it is that or the latest against the one before.

    \b
    batchrun run job.yaml --redo && batchrun diff
    """
    from ..review.diff import Diff
    from .render import width

    found = Diff(before, after, state)
    for piece in found.json_pieces() if as_json else found.lines(width()):
        say([piece])


@click.command()
@options.batch
@click.option(
    "-o", "--output", metavar="FILE", type=options.PATH, help="Default: report.html in the batch's folder."
)
@click.option("--gold", metavar="COLUMN", help="Score against this column. Default: as the last `score` did.")
@options.field
@options.state
def report(
    batch: str | None, output: str | None, gold: str | None, field: str | None, state: str | None
) -> None:
    """Write a batch's report, as one HTML page that works offline.

    It holds rows and results, so share it as you would the input. Its path goes to stdout.

    \b
    batchrun report triage -o triage.html
    """
    from ..job.locations import is_url
    from ..review.summary import summarize
    from ..review.targets import check_report_target, check_target, stored_files
    from ..sinks.atomic import replacing
    from ..web.page import render_page
    from .render import next_steps
    from .score_command import score_for_report

    if output == "-" or is_url(output or ""):
        raise UsageError("A report is written to a local file. Name one, as in -o report.html.")
    with _opened(batch, state) as (folder, db, stored):
        path = Path(output) if output else folder.path / stored.name / "report.html"
        check_target(path, "-o", stored_files(db, stored))
        check_report_target(path)
        with db.transaction():  # one snapshot, while a run goes on
            summary = summarize(folder, db, stored)
            score = score_for_report(folder, db, stored, gold, field)
            page = render_page(db, stored, summary, next_steps(summary), score)
    with replacing(path) as file:
        file.write(page)
    say([str(path)])


COMMANDS = (status, failures, show, export, report, diff, list_)
