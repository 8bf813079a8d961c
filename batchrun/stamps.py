"""The `_stamp` of a row in a sheet for review, which tells a person's edit from what has changed since."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

from . import jsontext
from .checkpoint import outcomes, versions
from .checkpoint.batches import StoredBatch
from .checkpoint.database import Checkpoint
from .sinks.results import Result
from .sources.likeness import plain_spelling


class Stamp(NamedTuple):
    # It comes first, so that no spreadsheet takes the stamp for a number or a date.
    status: str
    # Digests.
    row: str
    answer: str

    def __str__(self) -> str:
        return "-".join(self)

    @classmethod
    def read(cls, cell: str) -> Self | None:
        parts = cell.strip().split("-")
        return cls(*parts) if len(parts) == len(cls._fields) else None


def answer_digest(answer: Any) -> str:
    """It is the same for an answer and for its cells, as a spreadsheet spells them."""
    fields = answer if isinstance(answer, Mapping) else {"": answer}
    spelled = {name: plain_spelling(value).strip() for name, value in fields.items()}
    return jsontext.digest({name: text for name, text in spelled.items() if text})[:8]


class Stamper:
    def __init__(self, db: Checkpoint, batch: StoredBatch) -> None:
        self._db, self._batch = db, batch
        self._has_attachments = versions.answer_terms(db, batch.version).has_attachments

    def stamp(self, result: Result) -> Stamp:
        return Stamp(
            result.status, self.row_digest(result), answer_digest(jsontext.loads(result.output or "null"))
        )

    def row_digest(self, result: Result, without: Collection[str] = ()) -> str:
        """`without` are columns to leave out."""
        if self._has_attachments:
            return outcomes.content_digest(self._db, self._batch, result.row).hex()[:8]
        values = jsontext.loads(result.input)
        texts = {name: jsontext.as_text(value) for name, value in values.items() if name not in without}
        return jsontext.digest([result.key, texts])[:8]
