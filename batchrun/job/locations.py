"""Where input and results are: a local path, or a URL. `${NAME}` in either is read when it is needed."""

import contextlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import unquote

from ..errors import UsageError
from . import values as v
from .request_headers import VARIABLE
from .stored import NOT_STORED

# Before `://` may stand a driver, as in postgresql+psycopg, or a chain, as in simplecache::s3.
_SCHEME = re.compile(r"([A-Za-z][A-Za-z\d]+)[\w+.:-]*://")
_PASSWORD = re.compile(r"://[^/:]*:([^/]*)@|[?&;](?:password|passwd|pwd)=([^&;]*)", re.IGNORECASE)
# In a bucket, a `?` with no setting after it is a wildcard.
_PARAMETERS = re.compile(r"(^https?://[^?]*|^[^?]*(?=\?[\w-]+=))\?(.*)", re.IGNORECASE | re.DOTALL)
_SECRET_NAME = re.compile(r"sig|token|passw|pwd|secret|credential", re.IGNORECASE)
# A user with a password, or on the web a user alone, which is most often a token.
_LOGIN = re.compile(r"(?i)((?<=http://)|(?<=https://))[^/?]*(?=@)|(?<=://)[^/:?\[]*:(?!\d+[/?]).*(?=@)")


@dataclass(frozen=True)
class Url:
    # As the job or the command has it, with its variables. Only `str` of it may be stored or shown.
    written: str
    # With the variables' values, which may be secrets.
    value: str = field(repr=False)

    def __str__(self) -> str:
        return without_url_secrets(self.written)

    @property
    def is_http(self) -> bool:
        return self.scheme in ("http", "https")

    @property
    def address(self) -> str:
        """What tells two URLs apart: where each leads, with no user, password or parameters."""
        return _PARAMETERS.sub(r"\1", _LOGIN.sub("", self.value, count=1).replace("://@", "://"))

    @property
    def file_name(self) -> str:
        name = self.address.rstrip("/").rpartition("/")[2]
        return unquote(name.partition("#")[0]).replace("/", "_") if self.is_http else name

    @property
    def variables(self) -> list[str]:
        return VARIABLE.findall(self.written)

    @property
    def passwords(self) -> list[str]:
        return ["".join(groups) for groups in _PASSWORD.findall(self.value)]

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


def without_url_secrets(url: str) -> str:
    """A variable only says where a secret is, and so stays."""

    def hide(found: re.Match[str]) -> str:
        secret = found[0].rpartition(":")[2]
        return found[0] if VARIABLE.fullmatch(secret) else NOT_STORED

    def hide_parameters(found: re.Match[str]) -> str:
        parameters = (parameter.rpartition("=") for parameter in found[2].split("&"))
        names = [name for name, _, value in parameters if not VARIABLE.fullmatch(value)]
        # On the web a signature may have any name. Elsewhere most parameters are settings, such as sslmode.
        is_secret = names if url.lower().startswith("http") else any(map(_SECRET_NAME.search, names))
        return f"{found[1]}?{NOT_STORED}" if is_secret else found[0]

    return _PARAMETERS.sub(hide_parameters, _LOGIN.sub(hide, url, count=1))


def given_location(given: str | os.PathLike[str], where: str) -> Location:
    """From a command's argument or a caller. The shell has dealt with any variable in a path."""
    if isinstance(given, str) and is_url(given):
        return location_of(given, Path(), where)
    return Path(given).expanduser()


def stored_location(stored: str, where: str) -> Location:
    """A batch keeps a path as an absolute one, and a URL as it is shown."""
    return location_of(stored, Path(), where) if is_stored_url(stored) else Path(stored)


def is_stored_url(stored: str | None) -> bool:
    return bool(stored and not os.path.isabs(stored))


def location_of(written: str, folder: Path, where: str) -> Location:
    """A relative path is taken from `folder`. Raises UsageError if a variable is not set."""

    def read(found: re.Match[str]) -> str:
        if not (value := os.environ.get(found[1], "").strip()):
            raise UsageError(f"{found[1]} is not set, and {where} needs it. Export it under that name.")
        return value

    if NOT_STORED in written:
        raise UsageError(
            f"{where} {written} held a secret, so it was not stored with the batch. Give it again."
        )
    value = VARIABLE.sub(read, written)
    value = re.sub(r"(?i)^(file|local)://(localhost(?=/))?", "", value)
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
