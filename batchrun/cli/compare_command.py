"""The command that compares a job with its variants."""

from typing import Any

import click

from . import options
from .process import reserve_stdout, say, say_json

ROWS_COMPARED = 100


@click.command()
@options.job_and_input
@options.sample(f"How many rows to draw at random. Default: {ROWS_COMPARED}.", ROWS_COMPARED)
@click.option(
    "--variant",
    "variants",
    multiple=True,
    metavar="KEY=VALUE",
    help="A change to try, as for --set. Put ; between the keys of one variant.",
)
@click.option("--gold", metavar="COLUMN", help="The input's column of right answers.")
@options.field
@options.settings
@options.state
@options.as_json
def compare(as_json: bool, **flags: Any) -> int:
    """Try the job and its variants on one sample, and show accuracy, time and cost.

    Without --gold, it shows how often each variant agrees with the job as written. It takes no action and
    makes no batch. Its model calls are stored, so a later run or comparison does not pay for them again.

    \b
    batchrun compare job.yaml --sample 200 --gold team --variant task.model=ollama/qwen3
    batchrun compare job.yaml --variant 'task.system=Be brief.; task.params.temperature=0'
    """
    from .. import api
    from ..executors.children import claim_process
    from .compare_lines import comparison_lines

    job, data = options.take_job(flags)
    stdout = reserve_stdout()
    claim_process()
    comparison = api.compare(job, data, progress=True, **flags)
    say_json(vars(comparison), stdout) if as_json else say(comparison_lines(comparison), stdout)
    if any(variant["stop_reason"] for variant in comparison.variants):
        return 3
    return 1 if any(variant["failed"] for variant in comparison.variants) else 0
