"""Texts as numbers: the words and pieces of words in them, and what they mean."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
from sklearn.preprocessing import normalize

from .embedding import EmbeddingModel

type Matrix = NDArray[np.float32]

# Only the start of a long text is read, so that a row's time and memory are bounded.
MOST_CHARACTERS = 2000
_MOST_CHARACTERS_FOR_PIECES = 400
# Hashing needs no vocabulary, so texts can be read a page at a time.
_HASHED = {"n_features": 2**17, "alternate_sign": False, "norm": None, "dtype": np.float32}
_WORDS = HashingVectorizer(ngram_range=(1, 2), token_pattern=r"\w+", **_HASHED)
_PIECES = HashingVectorizer(analyzer="char_wb", ngram_range=(3, 5), **_HASHED)


class Features(NamedTuple):
    """Each has a row for each text."""

    # A sparse matrix.
    words: Any
    # It has no columns if there is no embedding model.
    vectors: Matrix

    def at(self, indexes: Sequence[int] | slice) -> Features:
        return Features(self.words[indexes], self.vectors[indexes])


def read(texts: Sequence[str], model: EmbeddingModel | None) -> Features:
    """They are still to be weighted."""
    starts = [text[:_MOST_CHARACTERS_FOR_PIECES] for text in texts]
    words = _WORDS.transform(texts) + _PIECES.transform(starts)
    return Features(words, model.embed(texts) if model else np.zeros((len(texts), 0), np.float32))


def joined(parts: Sequence[Features]) -> Features:
    words, vectors = zip(*parts, strict=True)
    return Features(sparse.vstack(words, format="csr"), np.concatenate(vectors))


class Weighting:
    """Plays down what most of a batch's texts have in common, and gives each row a length of 1."""

    def __init__(self, features: Features) -> None:
        self._tf_idf = TfidfTransformer(sublinear_tf=True).fit(features.words)
        self._mean = features.vectors.mean(axis=0)

    def __call__(self, features: Features) -> Features:
        vectors = normalize(features.vectors - self._mean) if self._mean.size else features.vectors
        return Features(self._tf_idf.transform(features.words, copy=False), vectors)
