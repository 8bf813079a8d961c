"""Which rows the local model learns from next, and when it has learnt enough.

Asking about the rows that it is least sure of is never a waste while too many guesses are wrong, since
the audit would turn those rows down anyway. So it goes on until its own estimate says that few enough are.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from sklearn.linear_model import LogisticRegression

from .classifier import Classifier, Predictions
from .features import Features, Matrix
from .guess import is_same

# Fitting takes time with the cube of this, and memory with its square.
MOST_EXAMPLES = 5000
# A round adds between these shares to the examples. Smaller rounds would spend their time on fitting.
_LEAST_GROWTH, _MOST_GROWTH = 0.06, 0.2
_FEWEST_IN_ROUND = 20
# This share of a round is drawn at random, since the least sure rows say nothing of the others.
_RANDOM_SHARE = 0.1


class Learning:
    """Its rows are known by their index in `features`."""

    classifier: Classifier

    def __init__(self, features: Features, candidates: Sequence[int], allowed_wrong: float) -> None:
        """`candidates` are the rows of the batch, in random order, with any that are answered already."""
        self._features, self._candidates, self._allowed = features, candidates, allowed_wrong
        self._outputs: dict[int, str] = {}
        self._asked: set[int] = set()
        # How many of the first candidates have been asked for being so.
        self._drawn = 0
        # For each row of the last round that was asked as unsure: its margin, and its guess.
        self._unsure: dict[int, tuple[float, str]] = {}
        # Among the rows that have not been asked.
        self.wrong_share = 1.0

    def draw(self, count: int) -> list[int]:
        drawn = self._candidates[self._drawn : self._drawn + count]
        self._drawn += len(drawn)
        return [index for index in drawn if index not in self._asked]

    def add(self, outputs: Mapping[int, str | None]) -> None:
        """None for a row that the job's model gave no answer for."""
        self._asked.update(outputs)
        self._outputs |= {index: output for index, output in outputs.items() if output is not None}

    @property
    def examples(self) -> int:
        return len(self._outputs)

    def next_round(self) -> list[int]:
        """Fit the classifier, and return the rows to ask. There are none once it has learnt enough."""
        self.classifier = Classifier(self._features.at(list(self._outputs)), list(self._outputs.values()))
        if not (left := [index for index in self._candidates if index not in self._asked]):
            return []
        predictions = self.classifier.predict(self._features.at(left))
        least_sure = np.argsort(predictions.margins)
        chances = self._chances_of_being_wrong(predictions.margins[least_sure])
        self.wrong_share = float(chances.mean())
        if chances.sum() <= self._allowed or self.examples >= MOST_EXAMPLES:
            return []
        # These would have to be asked if it learnt no more. Half of them may teach it the other half.
        doubtful = np.searchsorted(chances.cumsum(), chances.sum() - self._allowed)
        wanted = np.clip(doubtful / 2, _LEAST_GROWTH * self.examples, _MOST_GROWTH * self.examples)
        size = max(round(wanted), _FEWEST_IN_ROUND)
        size = min(size, MOST_EXAMPLES - self.examples)
        drawn = self.draw(round(size * _RANDOM_SHARE))
        self._remember(left, predictions, least_sure[: size - len(drawn)].tolist())
        return list(dict.fromkeys([*drawn, *self._unsure]))

    def _remember(self, left: list[int], predictions: Predictions, chosen: list[int]) -> None:
        self._unsure = {
            left[at]: (predictions.margins[at], self.classifier.output(predictions.choices[at]))
            for at in chosen
        }

    def _chances_of_being_wrong(self, margins: Matrix) -> Matrix:
        """By how it has done on the rows drawn at random, and on the last round's unsure ones."""
        drawn, classifier = set(self._candidates[: self._drawn]), self.classifier
        seen = [
            (classifier.unseen_margins[at], classifier.unseen_is_wrong[at])
            for at, index in enumerate(self._outputs)
            if index in drawn
        ]
        seen += [
            (margin, not is_same(guess, self._outputs[index]))
            for index, (margin, guess) in self._unsure.items()
            if index in self._outputs
        ]
        # A tie is right half of the time at best. This also gives the regression both outcomes to fit.
        seen += [(0.0, True), (0.0, False)]
        known, is_wrong = zip(*seen, strict=True)
        curve = LogisticRegression(alpha=0.001).fit(np.reshape(known, (-1, 1)), is_wrong)
        chances: Matrix = curve.predict_proba(margins.reshape(-1, 1))[:, 1]
        return chances
