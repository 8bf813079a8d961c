"""What `score` prints."""

import itertools
from collections.abc import Iterator

from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint
from ..checkpoint.folder import JobFolder
from ..checkpoint.search import results_at
from ..review.score_batch import ANY, FAILED, Pair, Score
from ..review.summary import batch_files
from ..text import one_line, plural
from ..web.wording import percent
from .render import command_line, labelled, width

CLASSES_LISTED = 20
CONFUSIONS_LISTED = 10
KEYS_LISTED = 3
NAME_WIDTH = 48
# The room that a confusion needs besides its two names.
OTHER_COLUMNS = 34


def score_lines(folder: JobFolder, db: Checkpoint, batch: StoredBatch, score: Score) -> Iterator[str]:
    def keys(pair: Pair) -> str:
        rows = score.wrong_rows(pair)
        first = [one_line(result.key, 24) for result in results_at(db, batch, rows[:KEYS_LISTED])]
        return ", ".join([*first, "..."] if len(rows) > KEYS_LISTED else first)

    def names(pair: Pair) -> list[str]:
        return [one_line(score.name(id), (width() - OTHER_COLUMNS) // 2) for id in pair]

    low, high = map(percent, score.interval)
    yield f"{folder.name}: {score.field or 'output'} against {score.gold}, in batch {batch.name}"
    yield from labelled("Accuracy", [f"{percent(score.right / score.rows)} (95% interval: {low} to {high})"])
    yield from labelled(
        "Rows", [f"{score.rows:,} scored: {score.right:,} right, {score.rows - score.right:,} wrong"]
    )
    if score.failed:
        yield from labelled(
            "Failed", [f"{score.failed:,}, counted as wrong. Keys: {keys(Pair(ANY, FAILED))}"]
        )
    if score.left_out_words:
        yield from labelled("Left out", [score.left_out_words])
    if score.macro_f1 is not None:
        yield from labelled("Macro F1", [percent(score.macro_f1)])
    yield from labelled("Note", score.warnings)
    yield from _class_lines(score)
    if commonest := list(itertools.islice(score.confusions.items(), CONFUSIONS_LISTED)):
        yield ""
        yield from table_lines(
            "><<<",
            ["Rows", "Gold", "Answer", "Keys"],
            *([f"{count:,}", *names(pair), keys(pair)] for pair, count in commonest),
        )
    if rest := len(score.confusions) - len(commonest):
        yield f"  ... and {plural(rest, 'rarer confusion')}"
    if score.right < score.rows:
        place = {"job": folder.name, "batch": batch.name, "files": batch_files(folder, batch)}
        yield ""
        yield from labelled(
            "Next", [f"{command_line(place, 'view')}  # the confusion matrix and the wrong rows"]
        )


def _class_lines(score: Score) -> Iterator[str]:
    classes = list(score.gold_classes.values())
    if not classes:
        return
    yield ""
    yield from table_lines(
        "<>>>>",
        ["Class", "Rows", "Precision", "Recall", "F1"],
        *(
            [one.name, f"{one.support:,}", *map(percent, (one.precision, one.recall, one.f1))]
            for one in classes[:CLASSES_LISTED]
        ),
    )
    if rest := classes[CLASSES_LISTED:]:
        yield f"  ... and {len(rest):,} more, with an F1 from {percent(rest[0].f1)}; --json has them all"


def table_lines(alignments: str, *rows: list[str]) -> Iterator[str]:
    cells = [[one_line(cell, NAME_WIDTH) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  " + "  ".join(map("{:{}{}}".format, row, alignments, widths, strict=True)).rstrip()
