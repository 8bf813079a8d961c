"""From a location to its database."""

from pathlib import Path
from urllib.parse import unquote

from ..errors import UsageError
from ..job.locations import Location, Url
from .database import Database


def connect(location: Location, *, write: bool) -> Database:
    """Raises DatabaseError, or UsageError if something has to be installed."""
    if isinstance(location := _plain(location), Path):
        from .sqlite import SqliteDatabase

        return SqliteDatabase(location, write=write)
    try:
        from .alchemy import ServerDatabase
    except ModuleNotFoundError as error:
        if error.name != "sqlalchemy":
            raise
        raise UsageError(
            f"{location} needs batchrun's `sql` extra. Run `pip install sqlalchemy 'psycopg[binary]'` in "
            "batchrun's environment; for MySQL, `pip install sqlalchemy pymysql`."
        ) from None
    return ServerDatabase(location)


def database_name(location: Location) -> str:
    """A file, or a URL's last part. One database may be reached through several hosts and users."""
    if isinstance(location := _plain(location), Path):
        return str(location.resolve())
    return location.value.rpartition("@")[2].partition("?")[0].rpartition("/")[2]


def _plain(location: Location) -> Location:
    """SQLite's URL is its file, which needs no extra."""
    if isinstance(location, Url) and location.scheme == "sqlite":
        return Path(unquote(location.value.partition(":///")[2].partition("?")[0]))
    return location
