"""A results table's connection and columns: making them, and finding the one for each field."""

from collections.abc import Sequence
from typing import Any

from .. import jsontext
from ..databases.connect import connect
from ..databases.database import ColumnType, Database, DatabaseError
from ..errors import nearest
from ..job.row import find_column
from ..job.table_target import OUTCOME_COLUMNS, STATUS_COLUMNS, TableTarget
from ..layout import Layout
from .column_types import (
    type_of_schema,
    type_of_values,
)
from .written import Written

# Past this many, an output's keys are data rather than fields.
MOST_COLUMNS = 200


class TableColumns:
    """`types` is known once `db` has been used. It is empty while there is no such table."""

    def __init__(self, target: TableTarget, written: Written) -> None:
        self._target, self._written = target, written
        self._connected: Database | None = None
        # The table's columns, and the one for each field that has been seen.
        self.types: dict[str, ColumnType] = {}
        self._columns: dict[str, str] = {}

    @property
    def db(self) -> Database:
        if not self._connected:
            self._connected = database = connect(self._target.location, write=True)
            with database.transaction():
                self.types, self._columns = database.columns(self._target.table), {}
        return self._connected

    @property
    def quoted_name(self) -> str:
        return self.db.quoted_table(self._target.table)

    @property
    def key(self) -> str:
        if column := find_column(self._target.key, self.types):
            return column
        hint = nearest(self._target.key, self.types)
        raise DatabaseError(f"it has no column {self._target.key!r} for input.key. {hint.rstrip('.')}")

    @property
    def is_own(self) -> bool:
        """One that batchrun has made has the status right after the key.

        It gets the columns that it needs, and always shows the results.
        """
        return tuple(self.types)[1:6] == STATUS_COLUMNS

    def close(self) -> None:
        if self._connected:
            self._connected.close()
        self._connected = None

    def create(self, key_type: ColumnType) -> None:
        db, target = self.db, self._target
        types: dict[str, ColumnType | None] = dict.fromkeys(STATUS_COLUMNS, "text")
        types["_attempts"] = "integer"
        types |= {
            self._new_name(field): type_of_schema(target.schemas.get(field)) for field in target.columns
        }
        known = {name: kind for name, kind in types.items() if kind}
        db.create_table(target.table, target.key, {target.key: key_type, **known})
        self.types = db.columns(target.table)

    def _new_name(self, field: str) -> str:
        name = self._target.columns.get(field, field)
        if find_column(name, [self._target.key, *OUTCOME_COLUMNS]) or not name:
            name = f"output.{name}"
        # PostgreSQL would cut a longer name without a word.
        return (
            name
            if len(name.encode()) < 64
            else f"{name.encode()[:46].decode(errors='ignore')}_{jsontext.digest(name)}"
        )

    def column(self, field: str, values: Sequence[Any], layout: Layout) -> str | None:
        """The field's column, which is made or widened if need be. None while no value has shown its type."""
        db, name = self.db, self._new_name(field)
        column = self._columns.get(field) or find_column(name, self.types)
        if self.is_own:
            present = self.types[column] if column else type_of_schema(self._target.schemas.get(field))
            if not (kind := type_of_values(values, present)):
                return None
            if not column:
                if len(self.types) > MOST_COLUMNS:
                    raise DatabaseError("the outputs have too many fields. Choose some with results.columns")
                self.add_column(name, kind)
                column = name
            elif kind != present:
                db.change_type(self._target.table, column, kind)
                self.types[column] = kind
            if field not in self._columns:
                self._written.add_column("field", column)
        elif not column:
            # An output may repeat its row's key, which the table has already.
            if find_column(field, [self.key]):
                return None
            raise DatabaseError(
                f"it has no column {name!r}. Add one, or say where each field goes, as in "
                f"results.columns: {{{field}: COLUMN}}. {nearest(name, self.types).rstrip('.')}"
            )
        elif self._target.is_read and field not in self._target.columns | self._columns:
            self._claim(column, layout)
        self._columns[field] = column
        return column

    def add_column(self, name: str, kind: ColumnType) -> None:
        self.db.add_column(self._target.table, name, kind)
        self.types[name] = self.db.columns(self._target.table)[name]

    def _claim(self, column: str, layout: Layout) -> None:
        """For a column of the input's table that only a result has named."""
        if column in self._written.columns("claimed"):
            return
        query = f"SELECT count({self.db.quoted(column)}) FROM {self.quoted_name}"
        if find_column(column, layout.columns) and self.db.execute(query)[0][0]:
            raise DatabaseError(
                f"the output has a field {column!r}, which would overwrite the input. "
                "Choose the fields to write, as in results.columns: [label]"
            )
        self._written.add_column("claimed", column)
