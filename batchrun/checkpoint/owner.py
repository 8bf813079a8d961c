"""What a job's name belongs to."""

import os
from pathlib import Path
from typing import NamedTuple

from .. import jsontext
from ..sources.copies import storable_path
from .database import Checkpoint


class Owner(NamedTuple):
    """See the table `owner`."""

    file: str | None = None
    relative_file: str | None = None
    traits: list[str] | None = None

    @classmethod
    def of_file(cls, file: Path, state: Path) -> Owner:
        return cls(
            storable_path(file, resolved=False), os.path.relpath(storable_path(file), storable_path(state))
        )


def is_same_file(owner: Owner, file: Path, state: Path) -> bool:
    """Also where the state has moved alone, or together with the file."""
    other = Owner.of_file(file, state)
    is_in_place = bool(owner.file) and storable_path(Path(owner.file or "")) == storable_path(file)
    return is_in_place or owner.file == other.file or owner.relative_file == other.relative_file


def read_owner(db: Checkpoint) -> Owner:
    file, relative_file, traits = db.execute("SELECT * FROM owner").fetchone() or (None, None, None)
    return Owner(file, relative_file, jsontext.loads(traits or "null"))


def put_owner(db: Checkpoint, owner: Owner) -> None:
    db.execute("DELETE FROM owner")
    db.execute(
        "INSERT INTO owner VALUES (?, ?, ?)", (owner.file, owner.relative_file, jsontext.dumps(owner.traits))
    )
