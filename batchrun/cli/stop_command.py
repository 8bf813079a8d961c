"""The `stop` command."""

import sys

import click

from . import options
from .process import say, say_json


@click.command()
@options.batch_argument("job")
@click.option("--now", is_flag=True, help="Do not wait for calls in flight, as after a second signal.")
@options.state
@options.as_json
def stop(job: str | None, now: bool, state: str | None, as_json: bool) -> None:
    """End a job's run as SIGTERM does, and wait for it.

    Calls in flight get stop.grace to finish, and the files are written. `resume` goes on from there.

    \b
    batchrun stop triage
    """
    from ..stopping import job_to_stop, stop_run

    folder = job_to_stop(job, state)
    if folder.is_locked() and not now:
        say([f"{folder.name}: stopping, once calls in flight have ended. --now does not wait."], sys.stderr)
    was_running = stop_run(folder, now=now)
    if as_json:
        say_json({"job": folder.name, "stopped": was_running})
    else:
        say([f"{folder.name}: {'the run has ended' if was_running else 'no run is under way'}."])
