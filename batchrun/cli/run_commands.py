"""The commands that do work."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..errors import FileError, JobLocked, UsageError, WriteError
from ..streams import divert_stderr, warn
from . import options
from .process import JOB_LOCKED, lasting_imports, reserve_stdout, say, say_json, signal_exit_code

if TYPE_CHECKING:
    from ..api import Batch

ROWS_TRIED = 5


def _exit_code(summary: dict[str, Any], has_failures: bool) -> int:
    if summary["state"] == "stopped":
        return 3
    return 1 if has_failures else 0


def _carry_out(
    work: Callable[..., Batch],
    *arguments: Any,
    as_json: bool,
    output: str | None,
    quiet: bool,
    log_file: str | None = None,
    **flags: Any,
) -> int:
    from ..alerts.watch import is_attended, is_brief_overlap
    from ..executors.children import claim_process
    from ..review.summary import no_batch_summary
    from . import render
    from .inspect_commands import write_results

    if output == "-" and as_json:
        raise UsageError("--json and `-o -` both write to stdout. Choose one.")
    flags["wait"] = not flags.pop("no_wait")
    stdout, began = reserve_stdout(), time.monotonic()
    claim_process()
    try:
        batch = work(*arguments, output=None if output == "-" else output, progress=not quiet, **flags)
        code = _exit_code(batch.summary, batch.counts["failed"] > 0)
    except JobLocked as error:
        # Otherwise a job that runs often would send cron's mail at each overlap.
        if not (quiet or log_file) or is_attended() or not is_brief_overlap(error):
            raise
        if log_file:
            say([str(error)], sys.stderr)
        return JOB_LOCKED
    except (KeyboardInterrupt, WriteError) as error:
        if not isinstance(error, KeyboardInterrupt) or not getattr(error, "batch", None):
            if as_json:
                say_json(no_batch_summary(error), stdout)
            raise
        batch, code = error.batch, signal_exit_code(error)  # type: ignore[attr-defined]
    lines = render.summary_lines(batch.summary, time.monotonic() - began)
    if batch.news and (quiet or log_file):
        warn([*batch.news, *lines])
    elif not quiet or code > 1:
        say(lines, sys.stderr)
    if as_json:
        say_json(batch.summary, stdout)
    elif output == "-":
        write_results(stdout, f"{batch.job}/{batch.id}", batch.files["checkpoint"].parents[1])
    return code


@contextlib.contextmanager
def _telling_of_missing_files(
    paths: tuple[str | None, ...], state: str | None, command: str
) -> Iterator[None]:
    """These are opened before the API is called, which tells of every later failure to start."""
    from ..alerts.failed_starts import source_named, source_of, telling_of_failure
    from ..sources.registry import path_for_naming

    try:
        yield
    except FileError:
        source = source_named(paths[0] if paths else "job.yaml")
        data = path_for_naming(paths[0]) if paths and paths[0] and not source else None
        with telling_of_failure(lambda: source or source_of({}, data), state, command, input=data):
            raise


@click.command()
@options.job_and_input
@options.running
@options.sample("Do only a random sample of N rows, which is the same each time.")
@click.option(
    "--log-file", metavar="FILE", type=options.PATH, help="Append all messages here, and print only alerts."
)
@click.option("--batch", metavar="NAME", help="Separate work that reuses nothing; {date} stands for today.")
@options.changed_task
@click.option("--go-back", is_flag=True, help="The task is an earlier one again: go on from its results.")
@click.option("--take-over", is_flag=True, help="The job file has moved: go on with its earlier work.")
@click.option(
    "--dry-run", is_flag=True, help="Count the rows to do and the calls to pay for, and show the policy."
)
def run(dry_run: bool, **flags: Any) -> int:
    """Start or continue a batch.

    The same line is always safe to type again: finished rows are never redone. INPUT is a CSV, TSV, JSONL,
    JSON, xlsx, Parquet or text file, a folder, a quoted pattern, a URL of any of these, or - for standard
    input. With no job named, ./job.yaml is used.

    \b
    batchrun run job.yaml tickets.csv
    batchrun run tickets.csv --python tasks.py:triage --concurrency 32
    """
    with lasting_imports():
        from .. import api
        from ..engine.choices import Choices
        from . import render

    if not dry_run:
        with _telling_of_missing_files(flags["paths"], flags["state"], "run"):
            env_file = flags["env_file"]
            job, data = options.take_job(flags)
            if flags["log_file"]:
                from .crontab import check_log_file

                check_log_file(Path(flags["log_file"]), job, data, env_file, flags["output"])
                divert_stderr(flags["log_file"])
        return _carry_out(api.run, job, data, **flags)
    job, data = options.take_job(flags)
    stdout = reserve_stdout()
    choices = Choices(
        flags["batch"], **{name: flags[name] for name in ("keep", "redo", "go_back", "take_over")}
    )
    forecast = api.forecast(
        job, data, choices, state=flags["state"], sample=flags["sample"], progress=not flags["quiet"]
    )
    say_json(forecast, stdout) if flags["as_json"] else say(render.forecast_lines(forecast), stdout)
    return 0


@click.command()
@options.batch
@options.running
@options.changed_task
def resume(batch: str | None, **flags: Any) -> int:
    """Do what is pending; the input file may be gone.

    BATCH is a batch id, or a job's name or file for its latest batch. Leave it out where there is one job.

    \b
    batchrun resume triage --concurrency 4
    """
    from .. import api

    with _telling_of_missing_files((batch,), flags["state"], "resume"):
        settings = options.take_settings(flags)
    return _carry_out(api.resume, batch, **flags, settings=settings)


@click.command()
@options.batch
@click.option("--error", multiple=True, metavar="TYPE", help="Only items that failed with this type.")
@click.option("--key", multiple=True, metavar="KEY", help="Only this item, whatever its status.")
@click.option("--fallbacks", is_flag=True, help="Only items whose result came from a fallback.")
@click.option("--cause", multiple=True, metavar="ID", help="Only one of the groups that `failures` lists.")
@click.option("--where", metavar="EXPR", help="Only rows, good ones too, for which this holds.")
@click.option(
    "--from",
    "edited",
    metavar="FILE",
    type=options.PATH,
    help="Only the rows of this failures.csv, as you edited them.",
)
@click.option("--as-typed", is_flag=True, help="With --from, also apply changes such as 007 to 7.")
@options.running
@click.option("--keep", is_flag=True, hidden=True, expose_value=False)
def retry(batch: str | None, **flags: Any) -> int:
    """Run failed and pending items again, with the job as it is now.

    InDoubt and Repeat items act again only when named, with --key or --error. A good result stays until a
    better one is recorded. --key, --where and --fallbacks get fresh answers, and replay no stored reply.

    \b
    batchrun retry triage --error Timeout --set task.timeout=20m
    batchrun retry triage --where "team == 'other'"
    batchrun retry triage --from fixed.csv
    """
    from .. import api

    settings = options.take_settings(flags)
    return _carry_out(api.retry, batch, **flags, settings=settings)


@click.command()
@options.keys
@click.option("--error", multiple=True, metavar="TYPE", help="Every item that failed with this type.")
@click.option("--done", is_flag=True, help="It did happen, or you have done it by hand.")
@click.option("--output", metavar="JSON", help="Your answer, which takes the place of the task's.")
@click.option("--skip", is_flag=True, help="Leave it undone.")
@click.option("--undo", is_flag=True, help="Take your answer back.")
@click.option(
    "--from",
    "edited",
    metavar="FILE",
    type=options.PATH,
    help="A sheet from `export --where`, or failures.csv, with your answers in it.",
)
@click.option("--as-typed", is_flag=True, help="With --from, also take changes such as 007 to 7.")
@click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="With --from, how to read it: input.encoding=cp1252.",
)
@options.state
@options.as_json
def resolve(
    words: tuple[str, ...],
    error: tuple[str, ...],
    done: bool,
    output: str | None,
    skip: bool,
    undo: bool,
    edited: str | None,
    as_typed: bool,
    assignments: tuple[str, ...],
    state: str | None,
    as_json: bool,
) -> int:
    """Give your own answer for any items, or mark them done or skipped. It works during a run.

    An answer is marked `person`, and stands for as long as its row is unchanged.

    \b
    batchrun resolve T-1041 --output '{"team": "billing"}'
    batchrun resolve --from review.xlsx
    batchrun resolve T-1042 T-1077 --skip
    batchrun resolve --error Repeat --done
    """
    from .. import api, jsontext
    from ..job.load import parse_override
    from . import render

    if done and skip:
        raise UsageError("Give either --done or --skip.")
    try:
        value = None if output is None else jsontext.loads(output)
    except ValueError, RecursionError:
        raise UsageError(
            f"--output {output} is not JSON. Text needs its own quotes: --output '\"text\"'."
        ) from None
    keys, batch = options.keys_and_batch(words, state, needs_key=not (error or edited))
    is_done = done if done or skip else None
    resolved = api.resolve(
        keys,
        batch,
        done=is_done,
        output=value,
        error=error,
        undo=undo,
        edited=edited,
        as_typed=as_typed,
        settings=dict(map(parse_override, assignments)),
        state=state,
    )
    summary = resolved.summary
    say([*resolved.notes, *render.summary_lines(summary)], sys.stderr)
    if as_json:
        say_json(summary)
    return 1 if summary["counts"]["failed"] else 0


@click.command("try")
@options.job_and_input
@options.sample(f"How many rows to draw at random. Default: {ROWS_TRIED}.")
@click.option("-n", "--limit", type=click.IntRange(1), metavar="N", help="Try the first N rows instead.")
@click.option(
    "--inject", multiple=True, metavar="TYPE=SHARE", help="Make this share of calls fail, as in Timeout=0.5."
)
@options.settings
@options.state
@options.as_json
def try_(
    sample: int | None,
    limit: int | None,
    inject: tuple[str, ...],
    state: str | None,
    as_json: bool,
    **flags: Any,
) -> int:
    """Show a few rows, with the projected cost and time.

    The calls are real, but nothing is stored, and non-idempotent actions are shown without being run.

    \b
    batchrun try job.yaml --inject Timeout=0.5
    """
    from .. import api
    from ..checkpoint.queue import Selection
    from ..executors.children import claim_process
    from . import render

    try:
        shares = {name: float(share or 1) for name, _, share in (entry.partition("=") for entry in inject)}
    except ValueError:
        raise UsageError(f"--inject {' '.join(inject)}: write TYPE=SHARE, as in Timeout=0.5.") from None
    job, data = options.take_job(flags)
    stdout = reserve_stdout()
    claim_process()
    selection = Selection(limit=limit, sample=sample if sample or limit else ROWS_TRIED)
    rehearsal = api.rehearse(job, data, state=state, selection=selection, inject=shares)
    if as_json:
        projected = vars(rehearsal.projected)
        say_json(
            rehearsal.summary
            | {"batch": None, "files": {}, "items": rehearsal.stories, "projected": projected},
            stdout,
        )
    else:
        say(render.rehearsal_lines(rehearsal), stdout)
    return _exit_code(rehearsal.summary, any(story["status"] == "failed" for story in rehearsal.stories))


COMMANDS = (run, resume, retry, resolve, try_)
