"""The commands for a job that runs on a schedule."""

import sys
from typing import Any

import click

from . import options
from .process import say, say_json
from .run_commands import run


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("words", nargs=-1, type=options.PATH, metavar="JOB [INPUT] [OPTIONS OF RUN]")
@click.option("--schedule", required=True, metavar="WHEN", help="Five cron fields, or a word such as @daily.")
@click.option(
    "--log-file", metavar="FILE", type=options.PATH, help="Default: JOB's name and .log, beside it."
)
def cron(words: tuple[str, ...], schedule: str, log_file: str | None) -> None:
    """Print a crontab line for a job. It installs nothing.

    \b
    batchrun cron job.yaml --schedule '0 2 * * *' --env-file .env
    """
    from .crontab import crontab_line

    with run.make_context("batchrun run", list(words)) as parsed:
        line, advice = crontab_line(schedule, words, dict(parsed.params), log_file)
    say([line])
    say(advice, sys.stderr)


@click.command()
@options.batch_argument("job")
@click.option("--older-than", metavar="AGE", help="As in 7d. Default: 30d, or any age with --keep.")
@click.option("--keep", type=click.IntRange(1), metavar="N", help="Keep the latest N batches. Default: 1.")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@options.state
@options.as_json
def prune(job: str | None, older_than: str | None, keep: int | None, dry_run: bool, **flags: Any) -> None:
    """Delete old batches and their files, of one job or of all.

    Results and replies that a later run could reuse stay, and so do all actions and rows in doubt.

    \b
    batchrun prune triage --older-than 90d
    """
    from ..engine.prune import prune_job
    from ..job.values import Duration, check
    from ..review.locate import find_jobs, locate

    age = check(Duration, older_than or (0 if keep else "30d"), "--older-than")
    folders = [locate(job, flags["state"])[0]] if job else find_jobs(None, flags["state"])
    pruned = [prune_job(folder, keep=keep or 1, older_than=age, dry_run=dry_run) for folder in folders]
    if flags["as_json"]:
        say_json([entry._asdict() for entry in pruned])
        return
    for entry in pruned:
        count = "1 batch" if len(entry.removed) == 1 else f"{len(entry.removed):,} batches"
        done = (
            f"would remove {count}"
            if dry_run
            else f"removed {count}, freeing {entry.freed_bytes / 1e6:,.1f} MB"
        )
        say([f"{entry.job}: {done}", *(f"  {name}" for name in entry.removed if dry_run)])
        for name in entry.in_doubt:
            say([f"  {name} stays, as rows are in doubt or submitted: batchrun status {entry.job}/{name}"])
    if not pruned:
        say(["No batches here yet."])


COMMANDS = (cron, prune)
