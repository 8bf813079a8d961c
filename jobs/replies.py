"""The first step of replies.yaml."""

import re

from shop import find_order


def named_order(row) -> dict | str:
    named = re.search(r"A-\d+", row["text"])
    return find_order(named[0]) if named else "none named"
