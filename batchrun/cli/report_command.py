"""`batchrun report`."""

from pathlib import Path

import click

from ..errors import UsageError
from . import options
from .inspect_commands import _opened
from .process import say


@click.command()
@options.batch
@click.option("-o", "--output", metavar="FILE", help="Default: report.html in the batch's folder.")
@options.state
def report(batch: str | None, output: str | None, state: str | None) -> None:
    """Write a batch's report, as one HTML page that works offline.

    It holds rows and results, so share it as you would the input. Its path goes to stdout.

    \b
    batchrun report triage -o triage.html
    """
    from ..files.atomic import replacing
    from ..review.exports import check_target
    from ..review.report.page import render_page
    from ..review.summary import summarize
    from .render import _next_steps

    if output == "-":
        raise UsageError("A report is written to a file. Name one, as in -o report.html.")
    with _opened(batch, state) as (folder, db, stored):
        path = Path(output) if output else folder.path / stored.name / "report.html"
        check_target(path, "-o", stored.input_path)
        if str(path.resolve()).startswith(str(folder.checkpoint.resolve())):
            raise UsageError(f"-o {path} is the job's checkpoint. Choose another path.")
        with db.transaction():  # one snapshot, while a run goes on
            summary = summarize(folder, db, stored)
            page = render_page(db, stored, summary, list(_next_steps(summary)))
    with replacing(path) as file:
        file.write(page)
    say([str(path)])
