"""What the user has said about earlier work."""

import time
from dataclasses import dataclass

from ..errors import UsageError
from ..job.settings import FolderName
from ..job.values import check


@dataclass(frozen=True)
class Choices:
    # From --batch.
    name: str | None = None
    keep: bool = False
    redo: bool = False
    # This job file is the one that had the job's name, and has moved.
    take_over: bool = False
    # The task is an earlier one again, whose results are to stand.
    go_back: bool = False

    def __post_init__(self) -> None:
        if self.keep and self.redo:
            raise UsageError("--keep and --redo are opposites. Choose one.")
        if self.go_back and (self.keep or self.redo):
            raise UsageError("--go-back cannot go with --keep or --redo. Choose one.")

    def lineage_name(self) -> str:
        if self.name is None:
            return ""
        name: str = check(FolderName, self.name.replace("{date}", time.strftime("%Y-%m-%d")), "--batch")
        if name.casefold() in ("latest", "lock") or name.casefold().startswith("checkpoint.db"):
            raise UsageError(
                f"--batch cannot be {name!r}: batchrun keeps a file of that name. Choose another."
            )
        return name
