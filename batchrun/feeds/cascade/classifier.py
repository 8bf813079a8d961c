"""The local model: kernel ridge regression, with one score for each value of each field.

It is fitted in one step, and that step also gives what it would have said of each example without having
seen it. So it can be judged with no examples set aside.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg
from numpy.typing import NDArray
from sklearn.metrics.pairwise import linear_kernel

from ... import jsontext
from .features import Features, Matrix

_RIDGE = 0.3
_WEIGHT_OF_WORDS = 0.3
# How fast two texts' likeness falls as they part.
_SHARPNESS = 2.0
_ROWS_AT_ONCE = 2000


class Predictions(NamedTuple):
    # For each row, the number of its value in each field.
    choices: NDArray[np.intp]
    # How far the best score is ahead of the next, in the field where that is least.
    margins: Matrix


class Classifier:
    def __init__(self, features: Features, outputs: Sequence[str]) -> None:
        """`outputs` are the examples' answers, in JSON."""
        answers = [_fields(output) for output in outputs]
        self._names = list(dict.fromkeys(name for answer in answers for name in answer))
        # An optional field that is left out has the value "".
        columns = [[answer.get(name, "") for answer in answers] for name in self._names]
        self._values, numbers = zip(*(np.unique(each, return_inverse=True) for each in columns), strict=True)
        targets = np.hstack(
            [
                np.eye(len(values), dtype=np.float32)[each]
                for values, each in zip(self._values, numbers, strict=True)
            ]
        )
        self._examples, self._prior = features, targets.mean(axis=0)
        kernel = self._likeness(features)
        kernel[np.diag_indices_from(kernel)] += _RIDGE
        inverse = scipy.linalg.inv(kernel, overwrite_a=True, assume_a="pos")
        self._by_example = inverse @ (targets - self._prior)
        unseen = self._choose(targets - self._by_example / inverse.diagonal()[:, np.newaxis])
        # For each example, as if it had been left out.
        self.unseen_margins = unseen.margins
        self.unseen_is_wrong = (unseen.choices != np.transpose(numbers)).any(axis=1)

    def predict(self, features: Features) -> Predictions:
        starts = range(0, len(features.vectors), _ROWS_AT_ONCE)
        pages = (features.at(slice(start, start + _ROWS_AT_ONCE)) for start in starts)
        choices, margins = zip(*(self._choose(self._scores(page)) for page in pages), strict=True)
        return Predictions(np.concatenate(choices), np.concatenate(margins))

    def output(self, choices: NDArray[np.intp]) -> str:
        """One row's, in JSON."""
        chosen = (values[number] for values, number in zip(self._values, choices, strict=True))
        fields = {
            name: jsontext.loads(str(value)) for name, value in zip(self._names, chosen, strict=True) if value
        }
        return jsontext.dumps(fields.get(None, fields))

    def _scores(self, features: Features) -> Matrix:
        scores: Matrix = self._prior + self._likeness(features) @ self._by_example
        return scores

    def _likeness(self, features: Features) -> Matrix:
        """Of each text to each example, from 0 to 1."""
        in_words = _sharpened(linear_kernel(features.words, self._examples.words))
        if not features.vectors.shape[1]:
            return in_words
        in_meaning = _sharpened(features.vectors @ self._examples.vectors.T)
        return _WEIGHT_OF_WORDS * in_words + (1 - _WEIGHT_OF_WORDS) * in_meaning

    def _choose(self, scores: Matrix) -> Predictions:
        ends = np.cumsum([len(values) for values in self._values])
        choices, margins = [], []
        for field in np.split(scores, ends[:-1], axis=1):
            choices.append(field.argmax(axis=1))
            # A field with one value so far has nothing to be ahead of.
            second = np.partition(field, -2, axis=1)[:, -2] if field.shape[1] > 1 else 0
            margins.append(field.max(axis=1) - second)
        return Predictions(np.transpose(choices), np.min(margins, axis=0))


def _sharpened(cosines: Matrix) -> Matrix:
    """For rows of length 1 this is the RBF kernel, in a third of the time that `rbf_kernel` takes."""
    likeness: Matrix = np.exp(_SHARPNESS * (cosines - 1))
    return likeness


def _fields(output: str) -> dict[str | None, str]:
    """Each field's value in JSON. An output that has no fields is one, with no name."""
    value = jsontext.loads(output)
    fields = value if isinstance(value, dict) and value else {None: value}
    return {name: jsontext.canonical(each).decode() for name, each in fields.items()}
