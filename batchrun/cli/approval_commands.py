"""The commands that answer a row which needs approval."""

import sys
from typing import Any

import click

from . import options
from .process import say, say_json

_rows = options.together(
    options.keys,
    click.option("--all", "is_for_all", is_flag=True, help="Every row that needs approval."),
    click.option("--error", type=click.Choice(["NeedsApproval"]), help="The same as --all."),
)


def _decide(
    command: str,
    words: tuple[str, ...],
    is_for_all: bool,
    error: str | None,
    state: str | None,
    as_json: bool,
    **more: Any,
) -> None:
    from .. import api
    from . import render

    keys, batch = options.keys_and_batch(words, state, needs_key=not (is_for_all or error))
    is_for_all = is_for_all or bool(error and not keys)
    decided = getattr(api, command)(keys, batch, all=is_for_all, state=state, **more)
    say([*decided.notes, *render.summary_lines(decided.summary)], sys.stderr)
    if as_json:
        say_json(decided.summary)


@click.command()
@_rows
@options.state
@options.as_json
def approve(**flags: Any) -> None:
    """Let the action that a row waits with go ahead.

    `failures` shows what each would do. A run that is under way goes on with the row, and otherwise the next
    `run` or `resume` does.

    \b
    batchrun approve T-1041 T-1077
    batchrun approve --all
    """
    _decide("approve", **flags)


@click.command()
@_rows
@click.option("--reason", metavar="TEXT", help="For the row's history, and for the model that has asked.")
@options.state
@options.as_json
def deny(**flags: Any) -> None:
    """Refuse the action that a row waits with.

    When the row goes on, an agent is told and finds another way. Any other row is skipped.

    \b
    batchrun deny T-1041 --reason 'Offer a voucher instead'
    """
    _decide("deny", **flags)


COMMANDS = (approve, deny)
