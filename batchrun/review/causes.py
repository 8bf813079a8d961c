"""A batch's failures, grouped by cause."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from ..files.suggestions import suggestion

# What differs between rows that fail for one reason: quoted values, addresses, and anything with a digit.
# An HTTP status or an exit code is a cause, and stays.
_PARTICULARS = r"""'[^']*'|"[^"]*"|\w+://\S+|\S+@\S+|(?<!HTTP )(?<!exit )(?<![\w.-])[\w.-]*\d[\w.-]*"""
KEYS_LISTED = 3


def group_failures(failures: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """The commonest first."""
    table = pd.DataFrame(failures, dtype=object)
    if table.empty:
        return []
    shape = table["error"].str.slice(0, 300).str.replace(_PARTICULARS, "*", regex=True)
    groups = table.groupby([table["error_type"], shape], sort=False)
    causes = groups.agg(
        type=("error_type", "first"),
        count=("key", "size"),
        message=("error", "first"),
        retryable=("retryable", "all"),
    )
    causes["keys"] = groups["key"].agg(lambda keys: list(keys[:KEYS_LISTED]))
    causes["suggestion"] = causes["type"].map(suggestion)
    records: Any = causes.sort_values("count", ascending=False, kind="stable").to_dict("records")
    return list(records)
