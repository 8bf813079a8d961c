"""Rows from a database: a query's, or a whole table's."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from .. import jsontext
from ..databases.connect import connect
from ..databases.database import DatabaseError, Unavailable
from ..errors import UsageError, nearest
from ..job.input_settings import InputSettings
from ..layout import Layout
from .copies import Copier, DatabaseInput, InputCopy
from .json_rows import json_records
from .source import Source, Table

_READS = re.compile(r"(\s|\(|--.*|/\*[\s\S]*?\*/)*+(select|with|values|table)\b", re.IGNORECASE)
# Addresses, ranges and the like are read as their text.
_encode = msgspec.json.Encoder(enc_hook=str).encode


class DatabaseSource(Source):
    """The copy has a line of column names, and then each row as JSON."""

    name = "sql"

    def copy(
        self, data: DatabaseInput, settings: InputSettings, job_folder: Path, copier: Copier
    ) -> InputCopy:
        where = "input.query" if settings.query else "input.table"
        if settings.query and not _READS.match(settings.query):
            raise UsageError("input.query may only read, so it must begin with SELECT or WITH.")
        try:
            return copier.copy_chunks(_lines(data, settings))
        except DatabaseError as error:
            advice = f"Check the database, input.path and {where}."
            if settings.table and not isinstance(error, Unavailable):
                advice = _table_hint(data, settings.table) or advice
            raise UsageError(f"{data.location} cannot be read: {error}. {advice}") from None

    def read(self, copy: InputCopy, settings: InputSettings) -> Table:
        lines = map(str.strip, copy.lines())
        columns, left_out = jsontext.loads(next(lines))
        layout = Layout("jsonl")
        if left_out:
            layout.notes.append(f"Left out of the input, as results go there: {', '.join(left_out)}.")
        if len(columns) == 1 and left_out and settings.key:
            raise UsageError(
                f"The input has only its key besides {', '.join(left_out)}, which results would overwrite. "
                "Give them other columns with results.columns."
            )
        return layout, json_records(enumerate(lines, 1), layout, compact=False)


def _table_hint(data: DatabaseInput, table: str) -> str | None:
    """For a table that the database does not have."""
    with (
        contextlib.suppress(DatabaseError),
        contextlib.closing(connect(data.location, write=False)) as database,
        database.transaction(),
    ):
        if not database.columns(table) and (names := database.table_names()):
            return nearest(table, names)
    return None


def _lines(data: DatabaseInput, settings: InputSettings) -> Iterator[bytes]:
    query = settings.query and settings.query.rstrip("; \t\r\n")
    with (
        contextlib.closing(connect(data.location, write=False)) as database,
        contextlib.closing(database.select(query, settings.table)) as rows,
    ):
        names = list(next(rows))
        for name in (name for name in names if names.count(name) > 1):
            raise UsageError(f"input.query has two columns called {name!r}. Rename one with AS.")
        left_out = [name for name in names if name.casefold() in data.left_out]
        empty: dict[str, Any] = {name: None for name in names if name.casefold() in data.read_as_empty}
        yield _encode([[name for name in names if name not in left_out], left_out]) + b"\n"
        for row in rows:
            values = dict(zip(names, row, strict=True)) | empty
            for name in left_out:
                del values[name]
            yield _encode(values) + b"\n"
