"""The `batchrun` command. Heavy imports wait until a command needs them, so that `--help` is instant."""

import click

from .. import __version__
from . import approval_commands, inspect_commands, run_commands, upkeep_commands
from .compare_command import compare
from .init_command import init
from .process import Commands
from .score_command import score
from .stop_command import stop
from .view_command import view


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="batchrun")
def main() -> None:
    """Run a prompt, a function or a command over every row of a file, and never pay for a finished row twice.

    \b
    batchrun init && batchrun run job.yaml
    batchrun run tickets.csv --prompt 'Classify: {{ text }}' --model ollama/qwen3

    Exit codes: 0 done; 1 done, with failed rows; 2 bad usage, job or input; 3 stopped early;
    75 another run holds the job; 130 or 143 interrupted.
    """


for command in (
    *run_commands.COMMANDS,
    compare,
    stop,
    *approval_commands.COMMANDS,
    *inspect_commands.COMMANDS,
    score,
    view,
    init,
    *upkeep_commands.COMMANDS,
):
    main.add_command(command)
