"""For `compare`: which of a variant's answers are right, and whether a difference may be chance."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .. import jsontext
from ..checkpoint.history import Record
from .score import Classes, answer_in, choose_field

# A difference may be chance if one as large would come about at least this often between equal variants.
SIGNIFICANCE = 0.05

# By the row's number, whether its answer matches.
type Verdicts = dict[int, bool]


class Answers:
    """One variant's, to the rows of the sample."""

    def __init__(self, items: Sequence[Record], schema: dict[str, Any] | None, field: str | None) -> None:
        self.by_row = {
            item["row"]: answer_in(jsontext.loads(item["output"]), field)
            for item in items
            if item["output"] is not None
        }
        self._failed = {item["row"] for item in items if item["status"] == "failed"}
        self._classes = Classes(schema, field, list(self.by_row.values()))

    def against(self, wanted: Mapping[int, Any]) -> Verdicts:
        """A failed row is wrong. One that is skipped or pending is left out."""
        class_of = self._classes.of
        return {
            row: row in self.by_row and class_of(self.by_row[row]) == class_of(value)
            for row, value in wanted.items()
            if row in self.by_row or row in self._failed
        }


def fields_in(items: Sequence[Record]) -> list[str]:
    outputs = (jsontext.loads(item["output"] or "null") for item in items)
    return list(dict.fromkeys(name for output in outputs if isinstance(output, dict) for name in output))


def field_to_judge(
    fields: Sequence[str], gold: str | None, asked: str | None, of_job: str | None
) -> str | None:
    """None is the whole output. `of_job` is the choice for the job as written."""
    if of_job in fields:
        return of_job
    if gold is None and asked is None and len(fields) > 1:
        return None
    return choose_field(fields, gold or "", asked)


def share_right(verdicts: Verdicts) -> float | None:
    return sum(verdicts.values()) / len(verdicts) if verdicts else None


class Difference(NamedTuple):
    """The rows that only a variant gets right, and those that only the job as written does."""

    better: int
    worse: int

    @classmethod
    def between(cls, variant: Verdicts, job: Verdicts) -> Difference:
        differing = [is_right for row, is_right in variant.items() if row in job and job[row] != is_right]
        return cls(differing.count(True), differing.count(False))

    @property
    def p_value(self) -> float:
        """Of McNemar's exact test: between equal variants, each such row would be the toss of a coin."""
        tosses = self.better + self.worse
        as_uneven = sum(math.comb(tosses, heads) for heads in range(min(self) + 1))
        return min(1.0, 2 * as_uneven / (1 << tosses))

    @property
    def may_be_chance(self) -> bool:
        return self.p_value >= SIGNIFICANCE
