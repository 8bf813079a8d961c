"""A batch's answers against a gold column: accuracy, the classes and their confusions."""

import functools
import itertools
import statistics
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import jsontext
from ..checkpoint import scoring
from ..checkpoint.batches import StoredBatch
from ..checkpoint.database import Checkpoint
from ..checkpoint.versions import answer_terms
from ..errors import UsageError
from ..job.row import Row
from ..sinks.results import FIELD_LIMIT
from ..text import one_line, plural
from .score import Classes, answer_in, choose_field, gold_column, is_blank, wilson_interval
from .score_gold import Gold, template_reading

# These stand where the id of a class would: for the answer of a row that has failed, and for every class.
FAILED, ANY = "failed", "any"
# With more pairs of a gold value and an answer, the values are no classes, and are no longer kept.
MOST_PAIRS = 50_000
OUTPUTS_SAMPLED = 500
LONGEST_NAME = 200
# Why a row is left out, and the words for it.
LEFT_OUT = {
    "blank": "with blank gold",
    "pending": "pending",
    "skipped": "skipped",
    "by_person": "answered only by a person",
}


class Pair(NamedTuple):
    """The ids of a gold class and of an answer's class."""

    gold: str = ANY
    answer: str = ANY

    def __str__(self) -> str:
        return f"{self.gold}-{self.answer}"

    def includes(self, other: Pair) -> bool:
        return self.gold in (ANY, other.gold) and self.answer in (ANY, other.answer)


@dataclass
class ClassScore:
    name: str
    # The rows with this gold value, those with this answer, and those with both.
    support: int = 0
    answered: int = 0
    right: int = 0
    # Among `support`.
    failed: int = 0

    @property
    def precision(self) -> float | None:
        return self.right / self.answered if self.answered else None

    @property
    def recall(self) -> float | None:
        return self.right / self.support if self.support else None

    @property
    def f1(self) -> float:
        return 2 * self.right / (self.support + self.answered)


class Score:
    """It is complete once `read` has ended. Of a wrong row it holds only the number."""

    def __init__(self, db: Checkpoint, batch: StoredBatch, gold: Gold) -> None:
        self._batch = batch
        self.gold = gold_column(gold.column, batch.layout.columns)
        self.field = _field_for(db, batch, gold._replace(column=self.gold))
        outputs = map(jsontext.loads, scoring.own_outputs(db, batch, OUTPUTS_SAMPLED))
        answers = (answer_in(output, self.field) for output in outputs)
        examples = [answer for answer in answers if 0 < len(jsontext.as_text(answer)) <= LONGEST_NAME]
        self._classes = Classes(answer_terms(db, batch.version).schema, self.field, examples)
        # A class is spelt as the task mostly does, since gold that was typed by hand varies more.
        spellings = Counter((self._classes.of(each), self._classes.name(each)) for each in examples)
        self._usual_names = dict(spelling for spelling, _ in reversed(spellings.most_common()))
        self.right = 0
        self.left_out = dict.fromkeys(LEFT_OUT, 0)
        # The scored rows whose result is a person's by now.
        self.overruled = 0
        self.has_classes = True
        self._names: dict[str, str] = {}
        self._right_by_class = Counter[str]()
        self._wrong: dict[tuple[str, str], array[int]] = defaultdict(lambda: array("i"))
        self._not_choices: set[str] = set()

    def read(self, db: Checkpoint) -> Iterator[None]:
        """Yields after each stretch of rows, so that a reader can give up."""
        for stretch in scoring.own_answers(db, self._batch, self.gold):
            for row, cells, status, output, is_overruled in stretch:
                gold = Row(jsontext.loads(cells or "{}")).get(self.gold)
                if is_blank(gold):
                    self.left_out["blank"] += 1
                elif status == "pending" and is_overruled:
                    self.left_out["by_person"] += 1
                elif status in ("pending", "skipped"):
                    self.left_out[status] += 1
                else:
                    self.overruled += bool(is_overruled)
                    self._add(row, gold, output)
            yield

    def _add(self, row: int, gold: Any, output: str | None) -> None:
        wanted = self._class_of(gold)
        given = FAILED if output is None else self._class_of(answer_in(jsontext.loads(output), self.field))
        if given == wanted:
            self.right += 1
        if not self.has_classes:
            if given != wanted:
                self._wrong[ANY, FAILED if given == FAILED else ANY].append(row)
            return
        if given == wanted:
            self._right_by_class[wanted] += 1
        else:
            self._wrong[wanted, given].append(row)
        if len(self._right_by_class) + len(self._wrong) > MOST_PAIRS:
            self._forget_classes()

    def _class_of(self, value: Any) -> str:
        found = self._classes.of(value)
        if self.has_classes and found not in self._names:
            name = self._usual_names.get(found) or self._classes.name(value)
            self._names[found] = one_line(name, LONGEST_NAME) or "(blank)"
            if self._classes.choices and not self._classes.is_choice(value):
                self._not_choices.add(found)
        return found

    def _forget_classes(self) -> None:
        by_pair, self.has_classes = dict(self._wrong), False
        for kept in (self._wrong, self._names, self._right_by_class, self._not_choices):
            kept.clear()
        for (_, answer), rows in by_pair.items():
            self._wrong[ANY, FAILED if answer == FAILED else ANY].extend(rows)

    @functools.cached_property
    def wrong(self) -> dict[Pair, Sequence[int]]:
        """The numbers of the wrong rows, with the commonest pair first."""
        found = sorted(self._wrong.items(), key=lambda entry: -len(entry[1]))
        return {Pair(*pair): rows for pair, rows in found}

    def wrong_rows(self, among: Pair) -> Sequence[int]:
        """In order."""
        chosen = (rows for pair, rows in self.wrong.items() if among.includes(pair))
        return array("i", sorted(itertools.chain.from_iterable(chosen)))

    @functools.cached_property
    def rows(self) -> int:
        return self.right + sum(map(len, self.wrong.values()))

    @functools.cached_property
    def failed(self) -> int:
        return sum(len(rows) for pair, rows in self.wrong.items() if pair.answer == FAILED)

    @property
    def interval(self) -> tuple[float, float]:
        return wilson_interval(self.right, self.rows)

    @functools.cached_property
    def classes(self) -> dict[str, ClassScore]:
        """By id, the lowest F1 first. Answers that are no row's gold value come last."""
        if not self.has_classes:
            return {}
        found = {id: ClassScore(name) for id, name in self._names.items()}
        for id, count in self._right_by_class.items():
            found[id].support = found[id].answered = found[id].right = count
        for (gold, answer), rows in self.wrong.items():
            found[gold].support += len(rows)
            if answer == FAILED:
                found[gold].failed += len(rows)
            else:
                found[answer].answered += len(rows)

        def rank(id: str) -> tuple[Any, ...]:
            one = found[id]
            return not one.support, one.f1, -one.support, -one.answered, one.name

        return {id: found[id] for id in sorted(found, key=rank)}

    @functools.cached_property
    def gold_classes(self) -> dict[str, ClassScore]:
        return {id: one for id, one in self.classes.items() if one.support}

    @property
    def macro_f1(self) -> float | None:
        return statistics.fmean(one.f1 for one in self.gold_classes.values()) if self.gold_classes else None

    @functools.cached_property
    def confusions(self) -> dict[Pair, int]:
        """The commonest first."""
        pairs = self.wrong.items() if self.has_classes else ()
        return {pair: len(rows) for pair, rows in pairs if pair.answer != FAILED}

    def name(self, id: str) -> str:
        return self._names.get(id, id)

    @property
    def left_out_words(self) -> str:
        return ", ".join(f"{count:,} {LEFT_OUT[why]}" for why, count in self.left_out.items() if count)

    @property
    def problem(self) -> str | None:
        """Why there is no accuracy."""
        if self.rows:
            return None
        advice = (
            "`batchrun resume` runs the pending ones" if self.left_out["pending"] else "Name another column"
        )
        reasons = self.left_out_words or "the batch has none"
        return f"No row can be scored against {self.gold!r}: {reasons}. {advice}."

    @functools.cached_property
    def warnings(self) -> list[str]:
        """What may make the figures misleading."""
        found = []
        if key := template_reading(self._batch, self.gold):
            found.append(
                f"{key} reads {self.gold!r}, so the task sees the right answer. "
                "Take it out of the template, and list it in input.ignore."
            )
        if odd := [one for id, one in self.gold_classes.items() if id in self._not_choices]:
            rows, names = plural(sum(one.support for one in odd), "row"), _some(one.name for one in odd)
            found.append(f"The gold value of {rows} matches no choice in task.output: {names}.")
        if self.overruled:
            found.append(
                f"A person has answered {plural(self.overruled, 'row')}. "
                "The score is for what the task itself gave there."
            )
        if not self.has_classes:
            found.append("There are too many different values to score them by class.")
        return found

    def as_json(self) -> dict[str, Any]:
        return {
            "batch": self._batch.name,
            "gold": self.gold,
            "field": self.field,
            "rows": self.rows,
            "right": self.right,
            "failed": self.failed,
            "left_out": self.left_out,
            "accuracy": self.right / self.rows,
            "interval": list(self.interval),
            "macro_f1": self.macro_f1,
            "classes": [
                vars(one) | {"precision": one.precision, "recall": one.recall, "f1": one.f1}
                for one in self.classes.values()
            ],
            "confusions": [
                {"gold": self.name(pair.gold), "answer": self.name(pair.answer), "count": count}
                for pair, count in self.confusions.items()
            ],
            "warnings": self.warnings,
        }


def score_of(db: Checkpoint, batch: StoredBatch, gold: Gold) -> Score:
    """Raises UsageError if no row can be scored."""
    score = Score(db, batch, gold)
    for _ in score.read(db):
        pass
    if score.problem:
        raise UsageError(score.problem)
    return score


def output_fields(db: Checkpoint, batch: StoredBatch) -> list[str] | None:
    """The declared ones, or else those of the first outputs. None while nothing is known."""
    if batch.fields:
        return batch.fields
    found: dict[str, None] | None = None
    for output in map(jsontext.loads, scoring.own_outputs(db, batch, OUTPUTS_SAMPLED)):
        found = (found or {}) | dict.fromkeys(output if isinstance(output, dict) else ())
        if len(found) > FIELD_LIMIT:
            break
    return None if found is None else list(found)


def _field_for(db: Checkpoint, batch: StoredBatch, gold: Gold) -> str | None:
    fields = output_fields(db, batch)
    return gold.field if fields is None else choose_field(fields, gold.column, gold.field)


def _some(names: Iterable[str]) -> str:
    first = [repr(one_line(name, 40)) for name in itertools.islice(names, 6)]
    return ", ".join([*first[:5], "..."] if first[5:] else first)
