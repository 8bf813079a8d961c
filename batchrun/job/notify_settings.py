"""`notify`, as written. No message shows an address, since a hook's address is its password."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ..errors import UsageError
from . import command_line
from . import values as v
from .request_headers import VARIABLE

When = Literal["trouble", "success", "always"]
_ADDRESS = re.compile(r"\w+://|\$\{")
_EXAMPLE = '[{url: "${SLACK_URL}"}, {command: [mail, root]}]'


@dataclass(frozen=True)
class NotifySettings:
    """One recipient, which has a `url` or a `command`."""

    where: str
    url: str = ""
    command: tuple[str, ...] = ()
    when: When = "trouble"
    # `notify` is just this command. Its words are used as they are, and it gets the summary alone.
    is_plain: bool = False

    @property
    def name(self) -> str:
        """What can be shown of it."""
        if not self.url:
            return self.command[0]
        scheme = re.match(r"\w+(?=://)", self.url)
        return f"the {scheme[0]} address" if scheme else f"${{{self.variables[0]}}}"

    @property
    def variables(self) -> list[str]:
        """Those in its address."""
        return VARIABLE.findall(self.url)


def notify_settings(value: Any, where: str) -> tuple[NotifySettings, ...]:
    entries = value if isinstance(value, list | tuple) else [value]
    if entries and not any(isinstance(entry, Mapping) for entry in entries):
        return (NotifySettings(where, command=_words(value, where), is_plain=True),)
    return tuple(_recipient(entry, f"{where}.{index}") for index, entry in enumerate(entries))


def _words(value: Any, where: str) -> tuple[str, ...]:
    words = command_line.split(command_line.as_written(value, where), where)
    if "://" in words[0] or (len(words) == 1 and VARIABLE.fullmatch(words[0])):
        raise UsageError(f"{where} has an address in place of a program. Write notify as in {_EXAMPLE}.")
    return words


def _recipient(value: Any, where: str) -> NotifySettings:
    if not isinstance(value, Mapping) or ("url" in value) == ("command" in value):
        raise UsageError(f"{where} needs either `url` or `command`, as in {_EXAMPLE}.")
    raw = v.mapping(value, where, ("url", "command", "when"))
    when = v.check(When, raw.get("when", "trouble"), f"{where}.when")
    if "command" in raw:
        return NotifySettings(where, command=_words(raw["command"], f"{where}.command"), when=when)
    url = raw["url"]
    if not (isinstance(url, str) and _ADDRESS.match(url)) or "${" in VARIABLE.sub("", url):
        raise UsageError(f'{where}.url must be an address such as https://host/path, or "${{NAME}}".')
    return NotifySettings(where, url=url, when=when)
