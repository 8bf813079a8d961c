"""`resolve`, during a run or after it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .checkpoint import resolutions
from .checkpoint.batches import StoredBatch
from .checkpoint.database import open_checkpoint
from .checkpoint.folder import JobFolder
from .checkpoint.inbox import Resolution, Ruling
from .engine.rulings import rulings_for_answers, rulings_on, word_for
from .errors import UsageError
from .handover import BUSY_NOTE, hand_over, too_late
from .review.corrections import read_corrections
from .review.edited_file import READING_KEYS, take_reading


@dataclass
class Said:
    """The arguments of `api.resolve`. Raises UsageError if they do not go together."""

    keys: tuple[str, ...]
    errors: tuple[str, ...]
    done: bool | None
    output: Any
    undo: bool
    edited: str | os.PathLike[str] | None
    as_typed: bool
    settings: Mapping[str, Any]

    def __post_init__(self) -> None:
        others = dict(self.settings)
        self.reading = take_reading(others, self.edited)
        if others or (self.as_typed and not self.edited):
            keys = ", ".join(f"input.{name}" for name in READING_KEYS)
            raise UsageError(f"--as-typed and --set go with --from, to set {keys}.")
        names_rows = bool(self.keys or self.errors)
        if self.edited and (names_rows or self.undo or self.done is not None or self.output is not None):
            raise UsageError(
                "--from has the rows and their answers, so it takes no key, --error or other answer."
            )
        if not (names_rows or self.edited):
            raise UsageError(
                "Name the rows to resolve: one or more keys, an error type as in --error Repeat, "
                "or --from FILE."
            )


def resolve_rows(folder: JobFolder, batch: StoredBatch, said: Said) -> list[str]:
    """Returns what to say of it."""
    with open_checkpoint(folder.checkpoint) as db, db.transaction():
        if said.edited:
            path = Path(said.edited).expanduser()
            found = read_corrections(db, batch, path, said.reading, as_typed=said.as_typed)
            rulings, notes = rulings_for_answers(db, batch, found.outputs), found.notes
        else:
            word = word_for(said.done, said.output, said.undo)
            rulings, notes = rulings_on(db, batch, said.keys, said.errors, word, said.output)
    return notes + _hand_in(folder, batch, rulings)


def _hand_in(folder: JobFolder, batch: StoredBatch, rulings: list[Ruling]) -> list[str]:
    """Have them recorded, all in one transaction. Returns what more there is to say."""
    if not rulings:
        return []
    if not hand_over(folder, batch, Resolution(batch.name, rulings)):
        return [BUSY_NOTE]
    with open_checkpoint(folder.checkpoint) as db:
        now = {each.row: each for each in resolutions.targets(db, batch, "row", [r.row for r in rulings])}
    missed = [now[each.row].key for each in rulings if not resolutions.has_taken_effect(each, now[each.row])]
    if missed:
        raise too_late(missed, len(rulings), "resolved")
    return []
