"""What a cascade has saved, and how far its guesses agree with the job's model."""

import math
from collections import Counter
from typing import Any, NamedTuple

from .. import jsontext
from ..checkpoint import audits
from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint
from ..feeds.cascade.audit import CONFIDENCE
from ..job.table_target import WHOLE_OUTPUT
from ..text import dollars, plural


class ClassAgreement(NamedTuple):
    """For one value of one field."""

    field: str
    value: str
    # The rows that have it from the job's model, and from a guess.
    asked: int
    guessed: int
    # The audited rows that the job's model gave it to, and those of them whose guess was the same.
    audited: int
    agreed: int


def cascade_summary(db: Checkpoint, batch: StoredBatch) -> dict[str, Any] | None:
    guessed, most_wrong, calls_saved = audits.standing(db, batch)
    if not (guessed or batch.cascade_target):
        return None
    rows = audits.count_rows(db, batch).answered
    return {
        "target": batch.cascade_target,
        "calls_saved": calls_saved,
        "saved_usd": _saved(db, batch, calls_saved),
        # Rounded down, as it is a lower bound.
        "agreement_at_least": math.floor(10_000 * (rows - most_wrong) / rows) / 10_000 if rows else 1.0,
        "confidence": CONFIDENCE,
    }


def _saved(db: Checkpoint, batch: StoredBatch, calls: int) -> float | None:
    """The job's model at its mean cost for a row, less what a cheaper model has cost for every row."""
    asked_cost, guess_cost, asked = audits.mean_costs(db, batch)
    if asked_cost is None or not calls:
        return None
    guess_cost = guess_cost or 0
    return round(calls * (asked_cost - guess_cost) - (calls + asked) * guess_cost, 10)


def cascade_lines(cascade: dict[str, Any] | None, counts: dict[str, int]) -> list[str]:
    if not cascade:
        return []
    if not (calls := cascade["calls_saved"]):
        if counts["pending"]:
            return ["no guess has passed an audit yet"]
        return ["no guess was used: there were too few rows, or too few guesses were right"]
    saved = f"{plural(calls, 'call')} saved ({calls / counts['total']:.0%} of rows)"
    if money := cascade["saved_usd"]:
        saved += f", about {dollars(money)}" if money > 0 else f", but at {dollars(-money)} more in all"
    bound = math.floor(round(cascade["agreement_at_least"] * 1000, 6)) / 10
    return [
        saved,
        f"at least {bound:g}% of answers agree with the job's model ({cascade['confidence']:.0%} confidence)",
    ]


def agreement_by_class(db: Checkpoint, batch: StoredBatch) -> list[ClassAgreement]:
    """The class with the most disagreements comes first. It is empty for a batch with no guesses."""
    if not (behind := audits.audits_behind(db, batch)):
        return []
    asked, guessed, audited, agreed = (Counter[tuple[str, str]]() for _ in range(4))
    for output, is_guess, count in audits.count_outputs(db, batch):
        for label in _labels(output):
            (guessed if is_guess else asked)[label] += count
    for checked in (each for audit_id in behind for each in audits.checked(db, audit_id)):
        if checked.answer:
            audited.update(_labels(checked.answer))
            agreed.update(_labels(checked.answer) & _labels(checked.guess))
    classes = [
        ClassAgreement(*label, asked[label], guessed[label], audited[label], agreed[label])
        for label in sorted(asked + guessed + audited)
    ]
    return sorted(classes, key=lambda each: each.agreed - each.audited)


def _labels(output: str) -> set[tuple[str, str]]:
    """Each field with its value."""
    value = jsontext.loads(output)
    fields = value if isinstance(value, dict) else {WHOLE_OUTPUT: value}
    return {(name, jsontext.as_text(each)) for name, each in fields.items()}
