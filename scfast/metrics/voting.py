"""Labels for new cells from their nearest reference cells, with a calibrated confidence."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from scfast.graph.neighbors import knn, query
from scfast_kernels.jit import Array

_NEIGHBOURS = 10
_MIN_WEIGHT = 1e-6  # of a label that no neighbour has
_USUAL = 0.99  # the share of the reference's own cells that count as like it
_LEAST_HELD = 100  # cells, to calibrate on them alone


class Votes(NamedTuple):
    codes: Array
    confidence: Array
    remoteness: Array  # above 1 is unlike the reference
    neighbor_codes: Array  # (cells, neighbours)
    neighbor_weights: Array

    def compute_probabilities(self, label_count: int) -> Array:
        """The winner has its confidence. The others share the rest by their votes."""
        rows = np.arange(len(self.codes))
        weights = np.full((len(rows), label_count), _MIN_WEIGHT, np.float32)
        np.add.at(weights, (rows[:, None], self.neighbor_codes), self.neighbor_weights)
        weights[rows, self.codes] = 0
        totals = np.maximum(weights.sum(axis=1), _MIN_WEIGHT)
        weights *= ((1 - self.confidence) / totals)[:, None]
        weights[rows, self.codes] = self.confidence
        return weights


def _weigh_neighbors(distances: Array) -> Array:
    return np.exp(-2 * np.square(distances / np.maximum(distances[:, -1:], 1e-30)))


def _tally(codes: Array, distances: Array) -> tuple[Array, Array]:
    """Each row's winner, and its share of the weight. Nearer cells weigh more."""
    weights = _weigh_neighbors(distances)
    each = [(weights * (codes == column[:, None])).sum(axis=1) for column in codes.T]
    shares, rows = np.stack(each, axis=1) / weights.sum(axis=1)[:, None], np.arange(len(codes))
    return codes[rows, best := shares.argmax(axis=1)], shares[rows, best]


class _Calibration(NamedTuple):
    spacing: Array  # each reference cell's mean distance to its neighbours
    shares: Array  # and the chance that a winner with that share is right
    chances: Array
    usual: float  # the largest remoteness of a usual cell


@dataclass(frozen=True)
class Reference:
    """Labelled cells in the embedding."""

    names: list[str]
    z: Array
    codes: Array
    unseen: Array  # whether training never saw the cell's label

    @property
    def _k(self) -> int:
        return min(_NEIGHBOURS, len(self.z) - 1)

    @staticmethod
    def _remoteness(spacing: Array, indices: Array, distances: Array) -> Array:
        """A cell's distance to its neighbours, over theirs to their own."""
        return distances.mean(axis=1) / np.maximum(spacing[indices].mean(axis=1), 1e-30)

    @cached_property
    def _calibration(self) -> _Calibration:
        """From each cell's vote among the others."""
        from scipy.optimize import isotonic_regression  # slow to import

        indices, distances = (each[:, 1:] for each in knn(self.z, self._k + 1, mode="exact"))
        (winners, shares), spacing = _tally(self.codes[indices], distances), distances.mean(axis=1)
        fair = self.unseen if self.unseen.sum() >= _LEAST_HELD else slice(None)
        levels, places, sizes = np.unique(shares[fair].round(2), False, True, True)
        right = np.bincount(places, (winners == self.codes)[fair])
        # A miss is added at the top, so that no confidence is 1.
        sizes[-1] += 1
        chances = isotonic_regression(right / sizes, weights=sizes).x
        usual = np.quantile(self._remoteness(spacing, indices, distances)[fair], _USUAL)
        return _Calibration(spacing, levels, chances, max(float(usual), 1.0))

    def vote(self, z: Array) -> Votes:
        (indices, distances), fit = query(self.z, z, self._k), self._calibration
        winners, shares = _tally(self.codes[indices], distances)
        remoteness = self._remoteness(fit.spacing, indices, distances) / fit.usual
        confidence = np.interp(shares, fit.shares, fit.chances)
        weights = _weigh_neighbors(distances)
        return Votes(winners, confidence, remoteness, self.codes[indices], weights)
