"""PostgreSQL, MySQL and other servers, through SQLAlchemy."""

import contextlib
import itertools
import re
import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql, postgresql

from ..errors import UsageError
from ..job.locations import Url
from ..text import one_line
from .database import BadValue, ColumnType, Database, DatabaseError, Rows, Unavailable
from .mysql_values import with_usual_types

_MYSQL = ("mysql", "mariadb")
# For a URL that names no driver.
_DRIVERS = {"postgresql": "psycopg", **dict.fromkeys(_MYSQL, "pymysql")}
# So that a run never waits for ever on a server that has gone. The URL can say otherwise.
_TIME_LIMITS = {
    "psycopg": {"connect_timeout": "10", "keepalives_idle": "30", "tcp_user_timeout": "60000"},
    "pymysql": {"connect_timeout": "10"},
}
_TYPES: dict[ColumnType, sa.types.TypeEngine[Any]] = {
    "integer": sa.BigInteger(),
    "number": sa.Double(),
    "boolean": sa.Boolean(),
    "uuid": sa.Text().with_variant(sa.Uuid(), "postgresql"),
    "json": sa.JSON().with_variant(postgresql.JSONB(), "postgresql"),
    "text": sa.Text().with_variant(mysql.LONGTEXT(charset="utf8mb4"), *_MYSQL),
}
# MySQL needs a length for a key, and would take `a` and `A` for the same one.
_TEXT_KEY = (
    sa.String(255)
    .with_variant(sa.Text(), "postgresql")
    .with_variant(mysql.VARCHAR(768, charset="utf8mb4", collation="utf8mb4_bin"), *_MYSQL)
)
# These are a row's fault, though MySQL's driver does not say so: no default, a bad value, a failed CHECK.
_MYSQL_BAD_VALUES = (1292, 1364, 3140, 3819, 4025)
_ROWS_AT_A_TIME = 1_000


class ServerDatabase(Database):
    def __init__(self, url: Url) -> None:
        address = _address(url)
        self._secrets = list(filter(None, [address.password, *address.normalized_query.get("password", ())]))
        try:
            engine = sa.create_engine(address, poolclass=sa.NullPool)
        except ImportError as error:
            package = "'psycopg[binary]'" if address.drivername.endswith("psycopg") else error.name
            raise UsageError(
                f"{url} needs a driver. Run `pip install {package}` in batchrun's environment."
            ) from None
        except sa.exc.ArgumentError, ValueError:
            raise UsageError(
                f"{url} is no database that SQLAlchemy knows ({address.drivername}://). "
                "Check the URL, or install that dialect's package."
            ) from None
        self._dialect = engine.dialect
        self.is_postgresql = self._dialect.name == "postgresql"
        self._is_mysql = self._dialect.name in _MYSQL
        self.mark = "?" if self._dialect.paramstyle == "qmark" else "%s"
        self.most_values = self._dialect.insertmanyvalues_max_parameters
        with self._explaining(Unavailable):
            self._connection = engine.connect()

    def quoted(self, name: str) -> str:
        return self._dialect.identifier_preparer.quote_identifier(name)

    def select(self, query: str | None, table: str | None) -> Generator[Sequence[Any]]:
        # Whatever the server, the transaction is never committed.
        with self._explaining(), contextlib.closing(self._connection):
            if self.is_postgresql:
                self.execute("SET TRANSACTION READ ONLY")
                # Or another client's time zone would make every row look changed.
                self.execute("SET LOCAL TIME ZONE 'UTC'")
            elif self._is_mysql:
                self.execute("SET SESSION TRANSACTION READ ONLY")
            text = query or f"SELECT * FROM {self.quoted_table(table or '')}{self._order(table or '')}"
            # With no parameters, a % in the user's query stays as it is.
            options = {"stream_results": True, "no_parameters": bool(query)}
            with self._connection.exec_driver_sql(text, execution_options=options) as result:
                yield list(result.keys())
                yield from self._rows(result)

    def _rows(self, result: sa.CursorResult[Any]) -> Iterator[Sequence[Any]]:
        rows = itertools.chain.from_iterable(result.partitions(_ROWS_AT_A_TIME))
        return with_usual_types(rows, result.cursor.description) if self._is_mysql else rows

    def _order(self, table: str) -> str:
        """An update moves a row in PostgreSQL, and the same rows in another order would be a new batch."""
        if not self.columns(table):
            return ""
        key = sa.inspect(self._connection).get_pk_constraint(*_name_and_schema(table))["constrained_columns"]
        return f" ORDER BY {', '.join(map(self.quoted, key))}" if key else ""

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        with self._explaining(), self._connection.begin():
            if self.is_postgresql:
                self.execute("SET LOCAL lock_timeout = '10s'")
            yield

    def execute(self, statement: str, values: Sequence[Any] = ()) -> Rows:
        result = self._connection.exec_driver_sql(statement, tuple(values))
        return list(self._rows(result)) if result.returns_rows else []

    def execute_many(self, statement: str, rows: Rows) -> None:
        self._connection.exec_driver_sql(statement, list(map(tuple, rows)))

    def columns(self, table: str) -> dict[str, ColumnType]:
        # SQLAlchemy warns of types that it does not know, such as pgvector's. They are written as text.
        warnings.filterwarnings("ignore", "Did not recognize type", sa.exc.SAWarning)
        try:
            found = sa.inspect(self._connection).get_columns(*_name_and_schema(table))
        except sa.exc.NoSuchTableError:
            return {}
        return {column["name"]: self._kind(column["type"]) for column in found}

    def _kind(self, declared: sa.types.TypeEngine[Any]) -> ColumnType:
        match declared:
            case sa.Boolean() | mysql.TINYINT(display_width=1) | mysql.BIT(length=1):
                return "boolean"
            case sa.Integer():
                return "integer"
            case sa.Numeric() | sa.Float():
                return "number"
            case sa.JSON() if self.is_postgresql or self._is_mysql:
                return "json"
            case sa.ARRAY():
                return "array"
            case sa.LargeBinary() | sa.BINARY() | sa.VARBINARY():
                return "bytes"
        return "text"

    def table_names(self) -> list[str]:
        inspector = sa.inspect(self._connection)
        return [*inspector.get_table_names(), *inspector.get_view_names()]

    def create_table(self, table: str, key: str, types: Mapping[str, ColumnType]) -> None:
        parts = [
            f"{self.quoted(name)} {self._type_name(kind, is_key=name == key)}" for name, kind in types.items()
        ]
        parts.append(f"PRIMARY KEY ({self.quoted(key)})")
        self.execute(f"CREATE TABLE {self.quoted_table(table)} ({', '.join(parts)})")

    def add_column(self, table: str, column: str, kind: ColumnType) -> None:
        self.execute(
            f"ALTER TABLE {self.quoted_table(table)} ADD {self.quoted(column)} {self._type_name(kind)}"
        )

    def _type_name(self, kind: ColumnType, *, is_key: bool = False) -> str:
        has_text_key = is_key and (kind == "text" or (kind == "uuid" and not self.is_postgresql))
        return (_TEXT_KEY if has_text_key else _TYPES[kind]).compile(self._dialect)

    def change_type(self, table: str, column: str, kind: ColumnType) -> None:
        name, new = self.quoted(column), self._type_name(kind)
        change = (
            f"ALTER {name} TYPE {new} USING {name}::{new}" if self.is_postgresql else f"MODIFY {name} {new}"
        )
        self.execute(f"ALTER TABLE {self.quoted_table(table)} {change}")

    def close(self) -> None:
        with contextlib.suppress(sa.exc.SQLAlchemyError):
            self._connection.close()

    @contextlib.contextmanager
    def _explaining(self, usual: type[DatabaseError] = DatabaseError) -> Iterator[None]:
        try:
            yield
        except (sa.exc.SQLAlchemyError, self._dialect.loaded_dbapi.Error) as error:
            # SQLAlchemy's own message quotes the statement and its values.
            cause = getattr(error, "orig", None) or error
            code = cause.args[0] if cause.args else None
            message = str(cause.args[-1] if isinstance(code, int) else cause).partition("\n")[0]
            for secret in self._secrets:
                message = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "[redacted]", message)
            # PostgreSQL's class P0 is for what a trigger raises.
            is_refused = code in _MYSQL_BAD_VALUES or str(getattr(cause, "sqlstate", "")).startswith("P0")
            if is_refused or isinstance(error, sa.exc.IntegrityError | sa.exc.DataError):
                usual = BadValue
            elif isinstance(error, sa.exc.OperationalError | sa.exc.InterfaceError):
                usual = Unavailable
            raise usual(one_line(message, 300).rstrip(".")) from None


def _name_and_schema(table: str) -> tuple[str, str | None]:
    schema, dot, name = table.partition(".")
    return (name, schema) if dot else (table, None)


def _address(url: Url) -> sa.URL:
    # The rest of a password with an @ in it would be taken for the host, and shown in errors.
    text = re.sub(r"(?<=://)[^/]*(?=@)", lambda login: login[0].replace("@", "%40"), url.value, count=1)
    try:
        address = sa.make_url(re.sub(r"^postgres\b", "postgresql", text))
    except sa.exc.ArgumentError, ValueError:
        raise UsageError(
            f"{url} is no database URL. It should be like postgresql://user@host/name."
        ) from None
    if driver := _DRIVERS.get(address.drivername):
        address = address.set(drivername=f"{address.drivername}+{driver}")
    limits = _TIME_LIMITS.get(address.drivername.partition("+")[2].removesuffix("2"), {})
    return address.set(query={**limits, **address.query})
