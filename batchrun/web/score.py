"""A score as a page shows it: the confusion matrix, and some of the wrong rows."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from .. import jsontext
from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint
from ..checkpoint.scoring import own_output_at
from ..checkpoint.search import results_at
from ..job.row import Row
from ..review.score import answer_in
from ..review.score_batch import ANY, FAILED, Pair, Score
from ..sinks.results import Result
from ..text import one_line
from .items import brief_input

MATRIX_CLASSES = 100
# So many answers that are no row's gold value get a column of their own.
MATRIX_STRAYS = 3
SHADES = 5
CLASSES_LISTED = 500
CONFUSIONS_LISTED = 10
# A report holds this many wrong rows. Each of the commonest confusions is sure of the second number.
WRONG_ROWS_LISTED = 3000
SURE_OF = 20


class Cell(NamedTuple):
    pair: Pair
    rows: int
    # From 1 to SHADES, by its share of the gold class.
    shade: int


class Matrix(NamedTuple):
    """Gold classes go down and answers go across. The column ANY has the answers with none of their own."""

    columns: list[str]
    lines: dict[str, list[Cell | None]]


def score_parts(score: Score) -> dict[str, Any]:
    """What score.html needs."""
    return {
        "score": score,
        "matrix": _matrix(score),
        "classes": list(itertools.islice(score.gold_classes.items(), CLASSES_LISTED)),
        "confusions": list(itertools.islice(score.confusions.items(), CONFUSIONS_LISTED)),
        "pair": Pair,
    }


def _matrix(score: Score) -> Matrix:
    classes = score.gold_classes
    most_wrong = sorted(classes, key=lambda id: classes[id].right - classes[id].support)[:MATRIX_CLASSES]
    golds = sorted(most_wrong, key=lambda id: _natural_order(classes[id].name))
    strays = (id for id in score.classes if id not in classes)
    columns = dict.fromkeys([*golds, *itertools.islice(strays, MATRIX_STRAYS)])
    counts = Counter({Pair(id, id): classes[id].right for id in golds})
    for (gold, answer), rows in score.wrong.items():
        counts[Pair(gold, answer if answer in columns or answer == FAILED else ANY)] += len(rows)
    columns |= dict.fromkeys(id for id in (ANY, FAILED) if any(counts[Pair(gold, id)] for gold in golds))

    def cell(pair: Pair) -> Cell | None:
        # The root keeps small shares apart, which most confusions are.
        shade = math.ceil(SHADES * math.sqrt(counts[pair] / classes[pair.gold].support))
        return Cell(pair, counts[pair], shade) if shade else None

    return Matrix(list(columns), {gold: [cell(Pair(gold, id)) for id in columns] for gold in golds})


def _natural_order(name: str) -> list[str]:
    """In it, 2 comes before 10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name.casefold())]


def report_parts(db: Checkpoint, batch: StoredBatch, score: Score) -> dict[str, Any]:
    """What report_score.html needs. Its `examples` are wrong rows, by gold class and then by pair."""
    chosen = dict(itertools.islice(_in_turn(score), WRONG_ROWS_LISTED))
    found: dict[Pair, list[Any]] = defaultdict(list)
    for result in results_at(db, batch, list(chosen)):
        found[chosen[result.row]].append(wrong_row(db, batch, score, result))
    by_class: dict[str, dict[Pair, list[Any]]] = defaultdict(dict)
    for pair in filter(found.get, score.wrong):
        by_class[pair.gold][pair] = found[pair]

    def wrong_link(pair: Pair) -> str:
        is_held = pair.gold == ANY or pair in found or (pair.answer == ANY and pair.gold in by_class)
        return f"#wrong-{pair}" if is_held else ""

    return score_parts(score) | {"examples": by_class, "examples_held": len(chosen), "wrong_link": wrong_link}


def _in_turn(score: Score) -> Iterator[tuple[int, Pair]]:
    """After the commonest pairs have had their share, each pair gives one row in its turn."""
    turns = []
    for place, (pair, rows) in enumerate(score.wrong.items()):
        sure = SURE_OF if place < CONFUSIONS_LISTED else 0
        yield from ((row, pair) for row in rows[:sure])
        turns.append(zip(rows[sure:WRONG_ROWS_LISTED], itertools.repeat(pair)))
    for turn in itertools.zip_longest(*turns):
        yield from filter(None, turn)


def wrong_row(db: Checkpoint, batch: StoredBatch, score: Score, result: Result) -> dict[str, Any]:
    """Its gold value and the task's answer are as they were written."""
    values, output = Row(result.input_values()), own_output_at(db, batch, result.row)
    answer = jsontext.as_text(answer_in(jsontext.loads(output or "null"), score.field))
    others = {name: value for name, value in values.items() if name != score.gold}
    return {
        "key": one_line(result.key, 200),
        "input": brief_input(others, result.key),
        "cells": {
            "Gold": one_line(jsontext.as_text(values.get(score.gold)), 200),
            "Answer": "(failed)" if output is None else one_line(answer, 200),
        },
        "error": result.error_type and one_line(f"{result.error_type}: {result.error}", 200),
    }
