"""`retry` and `errors` in the job file."""

import dataclasses
import difflib
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from ..errors import ERROR_TYPES, PERSON_TYPES, UsageError
from . import values as v
from .setting_types import (
    Code,
    check_code,
)
from .values import Count, Duration, Fraction, Text

Backoff = Literal["exponential", "fixed"]
# What a rule does with an error once its attempts are used up.
Then = Literal["fail", "fallback", "skip", "stop", "pause"]
# Between two probes of a usage limit, unless its rule or its error says.
PAUSE_WAIT = 900.0


def _when(value: Any, where: str) -> Code:
    if callable(value) or ":" in str(value):
        return check_code(value, where)
    name: str = v.check(Text, value, where)
    if name in ERROR_TYPES or re.fullmatch(r"[1-5](\d\d|xx)", name):
        return name
    if not name.isidentifier():
        raise v.bad(where, value, "an error type, an exception class, an HTTP status or file.py:predicate")
    # Any class name is allowed, so only a near miss of an error type can be caught.
    types = {known.casefold(): known for known in ERROR_TYPES}
    close = difflib.get_close_matches(name.casefold(), types, n=1, cutoff=0.85)
    if close and not name.endswith(("Error", "Exception")):
        raise UsageError(f"{where} cannot be {name!r}. Did you mean {types[close[0]]!r}?")
    return name


def _pattern(value: Any, where: str) -> str:
    pattern: str = v.check(Text, value, where)
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(
            f"{where} is {pattern[:200]!r}, which is no regular expression: {error}. "
            "To match a sign such as ( or * itself, put a backslash before it."
        ) from None
    return pattern


@dataclass(frozen=True)
class RetrySettings:
    attempts: Count = 3
    backoff: Backoff = "exponential"
    wait: Duration = 0.5
    max_wait: Duration = 60.0
    deadline: Duration = 1800.0
    jitter: Fraction = 0.25


@dataclass(frozen=True)
class RuleSettings:
    when: tuple[Annotated[Code, _when], ...] = ()
    then: Then | None = None
    # Only the retry keys that the rule itself sets.
    retry: dict[str, Any] = dataclasses.field(default_factory=dict)
    name: str = ""
    matches: Annotated[str, _pattern] | None = None


RETRY_KEYS = tuple(field.name for field in dataclasses.fields(RetrySettings))


def _rule(value: Any, where: str) -> RuleSettings:
    raw = v.mapping(value, where, ("when", "matches", "then", *RETRY_KEYS))
    given = v.check_keys(RetrySettings, {key: raw.pop(key) for key in RETRY_KEYS if key in raw}, where)
    made: RuleSettings = v.check(RuleSettings, raw, where)
    if not (made.when or made.matches):
        raise UsageError(f"{where} needs `when`: the errors that it is for, such as [Timeout, 503].")
    for name in (name for name in made.when if name in PERSON_TYPES):
        if given or made.then not in ("fail", "stop"):
            raise UsageError(
                f"{where}: {name} takes only `then: fail` or `then: stop`, as the row needs a person's word."
            )
    if made.then == "pause":
        for key in (key for key in given if key != "wait"):
            raise UsageError(
                f"{where}.{key} cannot go with `then: pause`, which takes only `wait`. "
                "Remove it; limits.max_runtime bounds a pause."
            )
        given = {"wait": PAUSE_WAIT} | given
    return dataclasses.replace(made, retry=given, name=where)


Rule = Annotated[RuleSettings, _rule]
