"""The types that several sections of the job file share."""

import re
from collections.abc import Callable
from typing import Annotated, Any
from urllib.parse import urlsplit

from msgspec import Meta

from .. import jsontext
from ..errors import UsageError
from . import command_line
from . import values as v
from .values import Text

Code = str | Callable[..., Any]
MAX_CONCURRENCY = 10_000


def check_code(value: Any, where: str) -> Code:
    if callable(value) or (isinstance(value, str) and re.fullmatch(r".+:[\w.]+", value)):
        return value  # type: ignore[no-any-return]
    raise v.bad(where, value, "file.py:function or module:function")


def web_address(value: Any, where: str) -> str:
    url: str = v.check(Text, value, where)
    if "@" in url.partition("//")[2].partition("/")[0]:
        raise UsageError(
            f"{where} holds a user name or password. Take it out, and name a key with api_key_env."
        )
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    except ValueError:
        pass
    raise v.bad(where, value, "a URL such as http://localhost:8080/v1")


def _variable(value: Any, where: str) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z_]\w*", value):
        # The value is left out of the message: it is most likely the key itself.
        raise UsageError(
            f"{where} must be the name of an environment variable, such as MY_API_KEY, not a key."
        )
    return value


def json_value(value: Any, where: str) -> Any:
    try:
        return jsontext.loads(jsontext.dumps(value))
    except TypeError, ValueError:
        raise v.bad(where, value, "something that JSON can hold") from None


def check_concurrency(value: Any, where: str) -> Any:
    wanted = f"`auto` or a whole number from 1 to {MAX_CONCURRENCY:,}"
    number = Annotated[int, Meta(ge=1, le=MAX_CONCURRENCY, description=wanted)]
    return None if value == "auto" else v.check(number, value, where)


CodeName = Annotated[Code, check_code]
Command = Annotated[str | tuple[str, ...], command_line.as_written]
Variable = Annotated[str, _variable]
RawSection = Annotated[dict[str, Any], v.mapping]
