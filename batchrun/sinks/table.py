"""Write results to a table, by key. Each is compared with what is there, so none is written twice."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .. import jsontext
from ..databases.database import BadValue, DatabaseError
from ..job.row import Row
from ..job.table_target import AGREEMENT, OUTCOME_COLUMNS, WHOLE_OUTPUT, TableTarget
from ..layout import Layout
from .column_types import bytes_behind, cell, is_integer, key_forms, stored_cell, type_of_keys
from .results import Result
from .sink import FindClash, KeyedSink, Upserted
from .table_columns import TableColumns
from .written import Written

# PostgreSQL has no such character, in text or in JSON.
_NUL = re.compile(r"(?<!\\)((?:\\\\)*)\\u0000")
Cells = dict[str, Any]


class _Row(NamedTuple):
    key: str
    # By column. A row with no result has no fields, so an earlier result stays.
    fields: Cells
    status: Cells
    may_be_added: bool


def _pages(keys: Iterable[str]) -> Iterator[Sequence[_Row]]:
    return itertools.batched((_Row(key, {}, {}, True) for key in keys), 1_000, strict=False)


class TableSink(KeyedSink):
    def __init__(self, target: TableTarget, job_folder: Path) -> None:
        self._target, self._written = target, Written(job_folder, target)
        self._table = TableColumns(target, self._written)

    def close(self) -> None:
        self._table.close()

    def check(self, layout: Layout, rows: Callable[[], Iterable[tuple[str, str]]]) -> None:
        table, db = self._table, self._table.db
        with db.transaction():
            if not table.types and layout.rows:
                table.create("text" if layout.has_text_cells else type_of_keys(key for key, _ in rows()))
            if not table.types:
                return
            columns = [
                column for field in self._target.columns if (column := table.column(field, (), layout))
            ]
            names = [*map(db.quoted, columns + [name for name in OUTCOME_COLUMNS if name in table.types])]
            key, quoted = db.quoted(table.key), table.quoted_name
            # These change no row, but are refused without the right to.
            db.execute(f"SELECT {', '.join([key, *names])} FROM {quoted} WHERE 1 = 0")
            # With no column known yet, any will do.
            for name in names or [db.quoted(list(table.types)[-1])]:
                db.execute(f"UPDATE {quoted} SET {name} = {name} WHERE 1 = 0")
            if self._target.is_input:
                self._check_keys_are_its_own(
                    self._key_as_read(key, jsontext.loads(text)) for key, text in rows()
                )
            if table.is_own or self._lacks_a_row(key for key, _ in rows()):
                listed = ", ".join([key, *names])
                db.execute(f"INSERT INTO {quoted} ({listed}) SELECT {listed} FROM {quoted} WHERE 1 = 0")

    def _lacks_a_row(self, keys: Iterable[str]) -> bool:
        return not self._target.is_input and any(len(self._read(page)) < len(page) for page in _pages(keys))

    def _check_keys_are_its_own(self, keys: Iterable[str]) -> None:
        """Otherwise every row would pass for one that has been deleted, and no result would arrive."""
        example = None
        for page in _pages(keys):
            if self._read(page):
                return
            example = example or page[0].key
        if example:
            raise DatabaseError(
                f"the rows come from it, but none is found by its key, such as {example!r}. "
                f"Select the column {self._table.key!r} as it is, or write to another table"
            )

    def upsert(
        self, results: Sequence[Result], givers: Sequence[str | None], layout: Layout, find_clash: FindClash
    ) -> Upserted:
        table, outputs = self._table, [self._fields_of(result) for result in results]
        with table.db.transaction():
            if not table.types:
                raise DatabaseError("there is no such table any more")
            columns = {}
            for field in dict.fromkeys(itertools.chain(self._target.columns, *filter(None, outputs))):
                if column := table.column(field, [output.get(field) for output in outputs if output], layout):
                    columns[field] = column
            if table.is_own and AGREEMENT not in table.types and any(each.agreement for each in results):
                table.add_column(AGREEMENT, "number")
        # A field that an earlier version of the task gave must not stand beside this one's.
        blank = dict.fromkeys(sorted(self._written.columns("field") & table.types.keys()))
        rows = []
        for result, output, giver in zip(results, outputs, givers, strict=True):
            fields = (
                {} if output is None else blank | {name: output.get(field) for field, name in columns.items()}
            )
            rows.append(self._row(result, fields, giver))
        return self._write_apart(rows, find_clash)

    def _fields_of(self, result: Result) -> Cells | None:
        if result.output is None:
            return None
        text, declared = result.output, self._target.columns
        if "\\u0000" in text and self._table.db.is_postgresql:
            text = _NUL.sub("\\1\ufffd", text)
        output = jsontext.loads(text)
        is_whole = WHOLE_OUTPUT in declared and not (isinstance(output, dict) and WHOLE_OUTPUT in output)
        if is_whole or not isinstance(output, dict):
            output = {**(output if isinstance(output, dict) else {}), WHOLE_OUTPUT: output}
        if self._target.is_chosen or (declared and not self._table.is_own):
            return {field: output.get(field) for field in declared}
        return output

    def _row(self, result: Result, fields: Cells, giver: str | None) -> _Row:
        error = f"{result.error_type}: {result.error}".replace("\0", "\ufffd") if result.error_type else None
        status = {"_status": result.status, "_attempts": result.attempts, "_error": error}
        if result.output is not None:
            status |= {"_fallback": result.fallback, "_by": giver, AGREEMENT: result.agreement}
        types = self._table.types
        status = {name: cell(value, types[name]) for name, value in status.items() if name in types}
        has_news = bool(fields or status) and result.status != "pending"
        fields = {name: cell(value, types[name]) for name, value in fields.items()}
        if self._target.is_input:
            return _Row(self._key_as_read(result.key, result.input_values()), fields, status, False)
        return _Row(result.key, fields, status, has_news)

    def _key_as_read(self, key: str, row: Cells) -> str:
        """A key has lost any spaces around it, but the table that it was read from still has them."""
        as_read = jsontext.as_text(Row(row).get(self._target.key))
        return as_read if as_read.strip() == key else key

    def _write_apart(self, rows: Sequence[_Row], find_clash: FindClash) -> Upserted:
        """A row that the table refuses holds up no other."""
        try:
            return Upserted(self._write(rows, find_clash), [])
        except BadValue as error:
            if len(rows) == 1:
                return Upserted(0, [(rows[0].key, str(error))])
        first = self._write_apart(rows[: len(rows) // 2], find_clash)
        second = self._write_apart(rows[len(rows) // 2 :], find_clash)
        return Upserted(first.written + second.written, first.refused + second.refused)

    def _write(self, rows: Sequence[_Row], find_clash: FindClash) -> int:
        digests, known = {}, {}
        if not self._table.is_own:
            digests = {row.key: jsontext.digest(row.fields) for row in rows if row.fields}
            known = self._written.digests(digests)
        news = {key: digest for key, digest in digests.items() if known.get(key) != digest}
        # After a kill in between, it is not known what the table has.
        self._written.put_digests(dict.fromkeys(news.keys() & known))
        inserts: dict[tuple[str, ...], list[list[Any]]] = defaultdict(list)
        updates: dict[tuple[str, ...], list[list[Any]]] = defaultdict(list)
        with self._table.db.transaction():
            stored, key_column = self._read(rows), self._table.key
            key_type = self._table.types[key_column]
            self._refuse_clash(stored, find_clash)
            for row in rows:
                cells = row.fields | row.status
                if (present := stored.get(row.key)) is None:
                    if row.may_be_added:
                        inserts[tuple(cells)].append([*cells.values(), key_forms(row.key, key_type)[0]])
                    continue
                if row.key in known and row.key not in news:
                    # This result was written, so whoever has put another value there since knows better.
                    cells = {
                        name: value for name, value in row.fields.items() if present[name] is None
                    } | row.status
                if any(present[name] != value for name, value in cells.items()):
                    updates[tuple(cells)].append([*cells.values(), present[key_column]])
            self._insert(inserts)
            self._update(updates)
        self._written.put_digests(news)
        return sum(map(len, [*inserts.values(), *updates.values()]))

    def _refuse_clash(self, stored: Mapping[str, Cells], find_clash: FindClash) -> None:
        """A table may take `A` for `a`, or 007 for 7. In one batch, they would overwrite each other."""
        column = self._table.key
        spellings = ((key, stored_cell(cells[column], "text")) for key, cells in stored.items())
        respelled = {key: spelling for key, spelling in spellings if spelling != key}
        if respelled and (clash := find_clash(respelled)):
            raise BadValue(
                f"its column {column!r} takes {clash[0]!r} and {clash[1]!r} for one key. "
                "Give that column a type or collation that tells them apart"
            )

    def _read(self, rows: Sequence[_Row]) -> dict[str, Cells]:
        """What the table has for these rows, by key."""
        db, keys, key_type = self._table.db, [row.key for row in rows], self._table.types[self._table.key]
        # MySQL would take any other text for 0.
        if key_type == "integer" and not all(map(is_integer, keys)):
            raise BadValue(f"the column {self._table.key!r} takes only whole numbers")
        names = [self._table.key, *dict.fromkeys(name for row in rows for name in (*row.fields, *row.status))]
        types = [self._table.types[name] for name in names]
        forms = [form for key in keys for form in key_forms(key, key_type)]
        if self._target.is_input and key_type in ("bytes", "any"):
            forms += itertools.chain.from_iterable(map(bytes_behind, keys))
        found = db.execute(
            f"SELECT {', '.join(map(db.quoted, names))} FROM {self._table.quoted_name} "
            f"WHERE {db.quoted(self._table.key)} IN ({', '.join([db.mark] * len(forms))})",
            forms,
        )
        stored = {}
        for values in found:
            cells = dict(zip(names, map(stored_cell, values, types, strict=True), strict=True))
            stored[stored_cell(values[0], "text")] = cells | {names[0]: values[0]}
        # The table may spell a key another way, as 7 for 007. Asked for one key alone, it leaves no doubt.
        if stored.keys() <= set(keys):
            return stored
        if len(rows) == 1:
            return {keys[0]: stored.popitem()[1]}
        return {key: cells for row in rows for key, cells in self._read([row]).items()}

    def _insert(self, groups: Mapping[tuple[str, ...], list[list[Any]]]) -> None:
        db = self._table.db
        for names, rows in groups.items():
            columns = ", ".join(map(db.quoted, [*names, self._table.key]))
            start = f"INSERT INTO {self._table.quoted_name} ({columns}) VALUES "
            marks = f"({', '.join([db.mark] * len(rows[0]))})"
            for some in itertools.batched(rows, db.most_values // len(rows[0]), strict=False):
                db.execute(start + ", ".join([marks] * len(some)), [*itertools.chain(*some)])

    def _update(self, groups: Mapping[tuple[str, ...], list[list[Any]]]) -> None:
        db = self._table.db
        for names, rows in groups.items():
            assignments = ", ".join(f"{db.quoted(name)} = {db.mark}" for name in names)
            where = f"{db.quoted(self._table.key)} = {db.mark}"
            db.execute_many(f"UPDATE {self._table.quoted_name} SET {assignments} WHERE {where}", rows)
