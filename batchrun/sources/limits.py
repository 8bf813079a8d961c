"""How much an input may hold."""

from typing import Any

from ..errors import UsageError

ROW_LIMIT = 16_000_000
NESTING_LIMIT = 100
# A packed file may grow by this ratio or to this size, whichever is more. Real text packs about 10 to 1.
UNPACKED_RATIO = 200
UNPACKED_FLOOR = 250_000_000


def row_too_long(place: str) -> UsageError:
    return UsageError(
        f"{place} is longer than the limit of {ROW_LIMIT:,} characters a row. "
        "Keep large content in files, and put their paths in the rows."
    )


def check_unpacked(name: str, packed: int, unpacked: int) -> None:
    if unpacked > UNPACKED_FLOOR and unpacked > UNPACKED_RATIO * packed:
        raise UsageError(
            f"{name} unpacks to more than the limit of {UNPACKED_FLOOR // 10**6} MB and {UNPACKED_RATIO} "
            "times its size. If it really holds that much, give it as a plain CSV or JSONL file."
        )


def nests_too_deeply(value: Any) -> bool:
    level = [value]
    for _ in range(NESTING_LIMIT):
        children = (child for node in level for child in (node.values() if type(node) is dict else node))
        if not (level := [child for child in children if type(child) in (dict, list)]):
            return False
    return True
