"""The table that `annotate` returns."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from scfast_kernels.jit import Array

MAX_NOVEL_CONFIDENCE = 0.5


class Predictions:
    """Filled in a window of cells at a time. A cell that is never set has no counts."""

    def __init__(self, cell_count: int, labels: Sequence[str], has_probabilities: bool) -> None:
        self.has_probabilities = has_probabilities
        self._labels = labels
        self._codes = np.full(cell_count, -1, np.int32)
        self._confidence = np.zeros(cell_count, np.float32)
        self._novelty = np.full(cell_count, np.inf, np.float32)
        width = len(labels) if has_probabilities else 0
        self._probabilities = np.full((cell_count, width), np.nan, np.float32)

    def set_labels(self, rows: Array, codes: Array, confidence: Array, novelty: Array) -> None:
        self._codes[rows] = codes
        self._novelty[rows] = novelty
        max_confidence = np.where(self._novelty[rows] > 1, MAX_NOVEL_CONFIDENCE, 1)
        self._confidence[rows] = np.minimum(confidence, max_confidence)

    def set_probabilities(self, rows: Array, codes: Array, probabilities: Array) -> None:
        """`probabilities` are of the labels `codes`, and the others have 0."""
        self._probabilities[rows] = 0
        self._probabilities[np.ix_(rows, codes)] = probabilities

    def to_table(self, index: pd.Index) -> pd.DataFrame:
        categories = pd.Index(self._labels, dtype=object)
        columns = {
            "predicted_label": pd.Categorical.from_codes(self._codes, categories),
            "confidence": self._confidence,
            "novelty": self._novelty,
            "novel": self._novelty > 1,
        }
        names = [f"probability_{label}" for label in self._labels]
        columns |= dict(zip(names, self._probabilities.T, strict=False))
        return pd.DataFrame(columns, index, copy=False)
