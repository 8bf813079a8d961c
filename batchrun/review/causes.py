"""A batch's failures, grouped by cause."""

import functools
import re
from collections.abc import Iterable
from typing import Any

from .. import jsontext
from ..policy.suggestions import suggestion

# What differs between rows that fail for one reason: quoted values, addresses, and anything with a digit.
# An HTTP status or an exit code is a cause, and stays.
_PARTICULARS = r"""'[^']*'|"[^"]*"|\w+://\S+|\S+@\S+|(?<!HTTP )(?<!exit )(?<![\w.-])[\w.-]*\d[\w.-]*"""
KEYS_LISTED = 3


def cause_id(error_type: str, message: str) -> str:
    if error_type == "NeedsApproval":
        return _short_digest(error_type)
    return _short_digest(error_type, re.sub(_PARTICULARS, "*", message[:300]))


@functools.lru_cache(1024)
def _short_digest(*shape: str) -> str:
    return jsontext.digest(shape)[:6]


def group_failures(failures: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """The commonest first."""
    import pandas as pd

    table = pd.DataFrame(failures, dtype=object)
    if table.empty:
        return []
    table["id"] = list(map(cause_id, table["error_type"], table["error"], strict=True))
    groups = table.groupby("id", sort=False)
    causes = groups.agg(
        type=("error_type", "first"),
        count=("key", "size"),
        message=("error", "first"),
        retryable=("retryable", "all"),
    )
    examples: dict[str, list[str]] = {}
    for cause, key in groups.head(KEYS_LISTED)[["id", "key"]].itertuples(index=False):
        examples.setdefault(cause, []).append(key)
    causes["keys"] = pd.Series(examples)
    causes["suggestion"] = causes["type"].map(suggestion)
    records: Any = (
        causes.sort_values("count", ascending=False, kind="stable").reset_index().to_dict("records")
    )
    return list(records)
