"""`batchrun init`: a small job to start from."""

import shlex
from pathlib import Path

import click

from ..errors import UsageError
from .process import say

_STARTER = Path(__file__).with_name("starter")


@click.command()
@click.argument("folder", default=".", type=click.Path(path_type=Path))
def init(folder: Path) -> None:
    """Write a small job that runs as it is, to edit into your own.

    FOLDER may also be the job file's name.

    \b
    batchrun init triage && batchrun run triage/job.yaml
    """
    is_file = folder.suffix.lower() in (".yaml", ".yml")
    job, folder = (folder, folder.parent) if is_file else (folder / "job.yaml", folder)
    targets = {job: "job.yaml", folder / "tasks.py": "tasks.py", folder / "tickets.csv": "tickets.csv"}
    for target in filter(Path.exists, targets):
        raise UsageError(f"{target} exists already. Name a new folder, as in `batchrun init triage`.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for target, name in targets.items():
            target.write_bytes((_STARTER / name).read_bytes())
    except OSError as error:
        raise UsageError(f"{folder} cannot be written: {error.strerror}. Name another folder.") from None
    path = shlex.quote(str(job))
    say([f"Wrote {', '.join(map(str, targets))}. Next:", f"  batchrun try {path}", f"  batchrun run {path}"])
