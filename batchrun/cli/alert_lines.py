"""What `status` says of starts that failed and alerts that did not arrive."""

import contextlib
from collections.abc import Iterator
from datetime import datetime

import click

from ..alerts.failed_starts import not_started, standing
from ..alerts.troubles import clock_time
from ..checkpoint.folder import JobFolder, jobs_in
from ..errors import UsageError
from ..text import plural
from .process import say, say_json


def alert_lines(folder: JobFolder) -> Iterator[str]:
    facts = standing(folder)
    if failed := facts["failed_start"]:
        when = clock_time(datetime.fromisoformat(failed["at"]).timestamp())
        yield f"{folder.name}: the last run could not start ({when})"
        yield from (f"  {line}" for line in failed["error"].splitlines())
    if count := facts["undelivered"]:
        yield f"{folder.name}: {plural(count, 'alert')} could not be delivered; each run tries again"


@contextlib.contextmanager
def or_failed_start(reference: str | None, state: str | None, as_json: bool) -> Iterator[None]:
    """Where `status` finds no batch to show, a failed start may be the reason. Then that is its answer."""
    try:
        yield
    except UsageError:
        if not (folders := not_started(reference, state)):
            raise
        if not as_json:
            say([line for folder in folders for line in alert_lines(folder)])
        jobs = {*folders, *jobs_in(folders[0].path.parent)}
        if not reference and len(jobs) > 1:
            names = ", ".join(sorted(job.name for job in jobs))
            raise UsageError(f"There are several jobs here. Name one: {names}.") from None
        if (folders[0].path / "latest").exists():
            raise  # There is a batch, so the error is about something else.
        if as_json:
            facts = standing(folders[0])
            error = facts["failed_start"]["error"]
            say_json({"state": "error", "error": error, "job": folders[0].name, **facts})
        click.get_current_context().exit(0)
