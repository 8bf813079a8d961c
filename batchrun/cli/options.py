"""Options that several commands share, and turning them into job settings."""

import os
import time
from collections.abc import Callable
from typing import Any

import click

from ..errors import FileError, UsageError, WriteError

_BEGAN = time.time()
# Each of these flags sets one job key.
_JOB_KEYS = {
    "prompt": "task.prompt",
    "system": "task.system",
    "model": "task.model",
    "base_url": "task.base_url",
    "api_key_env": "task.api_key_env",
    "python": "task.python",
    "command": "task.command",
    "key_column": "input.key",
    "concurrency": "limits.concurrency",
    "max_failure_rate": "stop.failure_rate",
    "exact": "results.exact",
}


def together[Command: Callable[..., Any]](*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def _complete_batch(ctx: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    from ..review.locate import batches_of, find_jobs

    try:
        jobs = find_jobs(None, ctx.params.get("state"))
        names = [*(job.name for job in jobs), *(batch.name for job in jobs for batch in batches_of(job))]
    except UsageError, WriteError:
        return []
    return [name for name in names if name.startswith(typed)]


def batch_argument[Command: Callable[..., Any]](name: str) -> Callable[[Command], Command]:
    return click.argument(name, required=False, shell_complete=_complete_batch)


def sample[Command: Callable[..., Any]](
    help: str, default: int | None = None
) -> Callable[[Command], Command]:
    return click.option("--sample", type=click.IntRange(1), default=default, metavar="N", help=help)


def load_env_file(path: str) -> None:
    """What the environment has already wins."""
    import dotenv

    try:
        with open(path, encoding="utf-8-sig") as file:
            found = dotenv.dotenv_values(stream=file, interpolate=False)
        os.environ.update(
            {name: value for name, value in found.items() if value and not os.environ.get(name)}
        )
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", "it is not UTF-8 text")
        raise FileError(
            f"--env-file {path} cannot be read: {reason}. It needs lines of NAME=value."
        ) from None


# Only so that a shell completes file names: the checks come later, with better messages.
PATH = click.Path(readable=False)
batch = batch_argument("batch")
keys = click.argument("words", nargs=-1, metavar="[KEY]... [BATCH]")
state = click.option(
    "--state",
    metavar="DIR",
    type=PATH,
    help="The state folder. Default: $BATCHRUN_STATE, or the nearest batches/.",
)
field = click.option(
    "--field",
    metavar="NAME",
    help="The output's field to score. Default: its only one, or one named like --gold.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON to stdout.")
exact = click.option(
    "--exact", is_flag=True, default=None, help="In CSV and TSV, put no ' before what looks like a formula."
)
job_and_input = together(
    click.argument("paths", nargs=-1, type=PATH, metavar="[JOB] [INPUT]"),
    click.option("--prompt", metavar="TEXT", help="A prompt, with {{ column }} for values."),
    click.option("--system", metavar="TEXT", help="The system prompt."),
    click.option(
        "--model", metavar="PROVIDER/NAME", help="The model that the prompt, function or command calls."
    ),
    click.option("--base-url", metavar="URL", help="The address of any Chat Completions server."),
    click.option("--api-key-env", metavar="NAME", help="The variable that holds that server's key."),
    click.option("--python", metavar="FILE.py:FN", help="A function to call with each row."),
    click.option("--command", metavar="TEXT", help="A command to run for each row."),
    click.option("--key", "key_column", metavar="COLUMN", help="The column that names each row."),
)
settings = together(
    click.option("--env-file", metavar="FILE", type=PATH, help="Read NAME=value lines, such as API keys."),
    click.option("--concurrency", metavar="N", help="Calls at once, or auto."),
    click.option(
        "--set", "assignments", metavar="KEY=VALUE", multiple=True, help="Any job key, as in limits.rpm=500."
    ),
)
running = together(
    click.option(
        "-o",
        "--output",
        metavar="FILE",
        type=PATH,
        help="Also write the results here, or to a URL: .csv, .tsv, .jsonl, .xlsx, .parquet; - is stdout.",
    ),
    exact,
    click.option("--limit", type=click.IntRange(1), metavar="N", help="Do at most N items in this run."),
    click.option(
        "--max-failure-rate", type=float, metavar="X", help="Stop above this share of failures, as in 0.25."
    ),
    settings,
    click.option(
        "--log", metavar="FILE", type=PATH, help="Append each retry, throttle and fallback as a JSON line."
    ),
    click.option(
        "--no-wait",
        is_flag=True,
        help="With task.via: batch, submit or collect, then exit.",
    ),
    click.option("-q", "--quiet", is_flag=True, help="Print only what is worth an alert."),
    state,
    as_json,
)
changed_task = together(
    click.option("--keep", is_flag=True, help="The task has changed: good results stand, and the rest run."),
    click.option("--redo", is_flag=True, help="Run every row again, in a new batch."),
)


def keys_and_batch(
    words: tuple[str, ...], state: str | None, *, needs_key: bool
) -> tuple[list[str], str | None]:
    """A word that stands alone is a key, unless an option picks the rows."""
    from ..review.locate import is_reference

    if len(words) > (1 if needs_key else 0) and is_reference(words[-1], state):
        return list(words[:-1]), words[-1]
    return list(words), None


def take_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """Remove the flags that stand for job keys, and return those keys."""
    from pathlib import Path

    from ..job.load import parse_override
    from ..review.targets import Kept, check_target

    if env_file := flags.pop("env_file"):
        load_env_file(env_file)
        for name in filter(flags.get, ("output", "log")):
            check_target(Path(flags[name]), f"--{name}", [Kept(Path(env_file), "the --env-file")])
    found = dict(map(parse_override, flags.pop("assignments")))
    for flag, key in _JOB_KEYS.items():
        if (value := flags.pop(flag, None)) is not None:
            found[key] = int(value) if flag == "concurrency" and value.isdecimal() else value
    return found


def take_job(flags: dict[str, Any]) -> tuple[Any, str | None]:
    """Remove the flags that make up the job. Returns it, and the input."""
    from pathlib import Path

    from ..job.load import JobSource, is_job_file
    from ..job.locations import without_url_secrets
    from ..job.request_file import first_request
    from ..sources.registry import named_after, path_for_naming
    from ..sources.writers import watch_since

    watch_since(_BEGAN)
    paths, found = list(flags.pop("paths")), take_settings(flags)
    has_task = found.keys() & {"task.prompt", "task.messages", "task.python", "task.command"}
    job: Any = {}
    # Two names that end alike are a glob's, and not a job and its input.
    is_pair = len(paths) == 2 and not (
        Path(paths[0]).suffix and Path(paths[0]).suffix == Path(paths[1]).suffix
    )
    if paths and (is_job_file(paths[0]) or (is_pair and not has_task)):
        job = paths.pop(0)
    if len(paths) > 1:
        raise UsageError(
            f"A run takes one input, and got {len(paths)}: {', '.join(map(without_url_secrets, paths[:3]))}. "
            "For one item per file, put the pattern in quotes so that the shell leaves it alone, as in "
            "'docs/*.txt'. For the rows of several tables, join them or run each in turn."
        )
    is_request_file = bool(
        paths and not job and not Path("job.yaml").is_file() and first_request(Path(paths[0]))
    )
    if not job and not has_task and not is_request_file:
        job = "job.yaml"
        if not Path(job).is_file():
            raise UsageError(
                "There is no job. Name a .yaml file, or give --prompt, --python or --command. "
                "`batchrun init` writes an example."
            )
    data = paths[0] if paths else None
    return JobSource.of(job, named_after(path_for_naming(data)) if data else None).overridden(found), data
