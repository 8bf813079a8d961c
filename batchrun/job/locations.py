"""Where input and results are: a local path, or a URL. `${NAME}` in either is read when it is needed."""

import contextlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from ..errors import UsageError
from . import values as v
from .request_headers import VARIABLE

# Before `://` may stand a driver, as in postgresql+psycopg, or a chain, as in simplecache::s3.
_SCHEME = re.compile(r"([A-Za-z][A-Za-z\d]+)[\w+.:-]*://")
_PASSWORD = re.compile(r"://[^/:]*:([^/]*)@|[?&;](?:password|passwd|pwd)=([^&;]*)", re.IGNORECASE)


@dataclass(frozen=True)
class Url:
    # As the job has it, with its variables. Only this may be stored or shown.
    written: str
    # With the variables' values, which may be secrets.
    value: str = field(repr=False)

    def __str__(self) -> str:
        return self.written

    @property
    def scheme(self) -> str:
        """In lower case, and without a driver."""
        return _SCHEME.findall(self.value)[0].lower()  # type: ignore[no-any-return]


Location = Path | Url


def is_database(location: Location) -> bool:
    """Whether its name says so."""
    if isinstance(location, Url):
        return location.scheme in ("postgres", "postgresql", "mysql", "mariadb", "sqlite", "mssql", "oracle")
    return location.suffix.lower() in (".db", ".sqlite", ".sqlite3")


def may_be_database(location: Location) -> bool:
    if isinstance(location, Url) or is_database(location):
        return True
    with contextlib.suppress(OSError):
        if location.is_file():
            with location.open("rb") as file:
                return file.read(15) == b"SQLite format 3"
    return False


def is_url(text: str) -> bool:
    return bool(_SCHEME.match(text))


def location_of(written: str, folder: Path, where: str) -> Location:
    """A relative path is taken from `folder`. Raises UsageError if a variable is not set."""

    def read(found: re.Match[str]) -> str:
        if not (value := os.environ.get(found[1], "").strip()):
            raise UsageError(f"{found[1]} is not set, and {where} needs it. Export it under that name.")
        return value

    value = VARIABLE.sub(read, written)
    return Url(written, value) if is_url(value) else folder / Path(value).expanduser()


def _written_location(value: Any, where: str) -> str:
    text: str = v.check(v.Text, value, where)
    passwords = filter(None, map("".join, _PASSWORD.findall(text))) if is_url(text) else ()
    if not all(map(VARIABLE.fullmatch, passwords)):
        raise UsageError(
            f"{where} holds a password, which would be stored with the job. "
            "Put the password or the whole URL in an environment variable, and write ${NAME} in its place."
        )
    return text


WrittenLocation = Annotated[str, _written_location]
