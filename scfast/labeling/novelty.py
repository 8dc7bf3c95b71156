"""Whether a cluster of query cells is of a type that the reference lacks.

A cluster is compared with the nearest prototype, which is a reference type or a cluster in one.
Three things are implausible as a batch effect:

- the loss of that type's markers;
- the gain of genes that are far higher than in every prototype;
- a residual over all genes that is far larger than those of the batch's other types.

Shifts that clusters of other, known types show too are discounted. Without such clusters the
limits are fixed, so a query can be wholly novel.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from scfast.labeling.profiles import Profiles
from scfast_kernels.jit import Array

RATE_FLOOR = 2.0  # added to a rate before its log; differences far below it are ignored
_FLOOR_COUNT = 0.25  # for each cell; in shallow cells or a small panel, it raises that floor
_MIN_LOG_FOLD = 0.5  # of a marker, and of a gain
_MARKER_PRIOR = 3.0  # added to their weighted sum; a type with hardly any marker cannot lose them
_MAX_MARKER_LOSS = 0.5  # a fraction of the markers' log folds
# A gain is a sum of squared log folds. Its limit rises by the same sum for the batch's shift, as
# types respond differently to a batch in proportion to its effect.
_MAX_GAIN = 2.0
_DOMINANT_RATE = 1000.0  # a gene with this tenth of a cell's counts has twice the weight
_GAIN_PER_SEPARATION = 0.1  # a type that is far from all others also varies more
_UNCONFIRMED_GAIN = 6.0  # allowed in addition where no other type shows what the batch effect is
_MAX_ANCHOR_GAIN = 33.0  # the most that a batch effect plausibly adds
_SHIFT_ALLOWANCE = 1.5  # times the other types' mean shift
_MAX_PAIR_MISMATCH = 0.5  # a fraction of the squared distance between two prototypes
_OVERLAP_POWER = 4
_ANCHOR_PRIOR = 0.2  # in types; it shrinks their mean shift towards 0
# A residual is a weighted mean of squared log folds. Its limit is a sum of these five terms.
_MAX_RESIDUAL = 0.02
_RESIDUAL_PER_ANCHOR_RESIDUAL = 2.5
_ANCHOR_QUANTILE = 0.9  # not the median, as a batch can hide several donors
_RESIDUAL_PER_SHIFT = 0.35
_UNCONFIRMED_RESIDUAL = 0.25
_SINGLE_CELL_RESIDUAL = 2.0  # over the squared number of cells, as a few hide their noise
_BIOLOGICAL_VARIANCE = 0.03  # of a log rate; it bounds the weight of a highly expressed gene


class _LogRates(NamedTuple):
    """Each is (groups, genes)."""

    lower: Array
    mean: Array
    upper: Array
    variance: Array  # of `mean`, from sampling

    @classmethod
    def from_profiles(cls, profiles: Profiles, floor: float) -> "_LogRates":
        rates, errors, resolutions = profiles
        return cls(
            np.log(floor + np.maximum(rates - errors - resolutions, 0)),
            np.log(floor + rates),
            np.log(floor + rates + errors + resolutions),
            np.square(errors / (floor + rates + errors / 2)),
        )


def _square_excess(log_folds: Array) -> Array:
    return np.square(np.maximum(log_folds - _MIN_LOG_FOLD, 0))


def _compute_baselines(label_log_rates: Array, labels: Array, floor: float) -> Array:
    """For each of `labels`, each gene's median over all other labels."""
    label_count = len(label_log_rates)
    if label_count == 1:
        return np.full((len(labels), 1), np.log(floor), np.float32)
    ordered = np.sort(label_log_rates, axis=0)
    own = label_log_rates[labels]
    # Without its own value, an order statistic moves up by one unless that value was above it.
    lower, upper = (
        np.where(own > ordered[rank], ordered[rank], ordered[rank + 1])
        for rank in ((label_count - 2) // 2, (label_count - 1) // 2)
    )
    return (lower + upper) / 2


@dataclass(frozen=True)
class _Comparison:
    """Of each cluster with its nearest prototype."""

    clusters: Profiles
    reference: _LogRates
    prototype_labels: Array
    floor: float

    @cached_property
    def _query(self) -> _LogRates:
        return _LogRates.from_profiles(self.clusters, self.floor)

    @cached_property
    def _label_count(self) -> int:
        return int(self.prototype_labels.max()) + 1

    @cached_property
    def _distances(self) -> Array:
        """(clusters, prototypes): squared, beyond the noise, and less a constant in each row."""
        means = self.reference.mean
        offsets = (np.square(means) - self.reference.variance).sum(axis=1, dtype=float)
        return offsets - 2 * self._query.mean @ means.T

    @cached_property
    def _nearest(self) -> _LogRates:
        indices = self._distances.argmin(axis=1)
        return _LogRates(*(field[indices] for field in self.reference))

    @cached_property
    def labels(self) -> Array:
        return self.prototype_labels[self._distances.argmin(axis=1)]

    @cached_property
    def _runner_up(self) -> _LogRates:
        """The nearest of the other labels."""
        is_own_label = self.labels[:, None] == np.arange(self._label_count)
        indices = np.where(is_own_label, np.inf, self._distances[:, : self._label_count]).argmin(1)
        return _LogRates(*(field[indices] for field in self.reference))

    @cached_property
    def separations(self) -> Array:
        """The gain of the nearest prototype over the next nearest type."""
        return _square_excess(self._nearest.lower - self._runner_up.upper).sum(axis=1)

    @cached_property
    def log_folds(self) -> Array:
        return self._query.mean - self._nearest.mean

    def compute_marker_losses(self, shifts: Array) -> Array:
        """Of the markers over the median type; those over the next nearest type can add to it."""
        nearest = self._nearest
        observed = np.log(self.floor + self.clusters.rates + self.clusters.resolutions)
        deficits = nearest.mean + np.minimum(shifts, 0) - observed

        def compute_losses(baselines: Array, upper_baselines: Array) -> Array:
            weights = _square_excess(nearest.lower - upper_baselines)
            folds = nearest.mean - baselines
            lost = np.vecdot(weights, np.clip(deficits, 0, folds))
            return lost / (np.vecdot(weights, folds) + _MARKER_PRIOR)

        medians = _compute_baselines(
            self.reference.mean[: self._label_count], self.labels, self.floor
        )
        losses = compute_losses(medians, medians)
        runner_up_losses = compute_losses(self._runner_up.mean, self._runner_up.upper)
        return np.maximum(losses, (losses + runner_up_losses) / 2)

    def compute_gains(self, shifts: Array) -> Array:
        expected = self._nearest.upper + _SHIFT_ALLOWANCE * np.maximum(shifts, 0)
        ceilings = np.maximum(expected, self.reference.lower.max(axis=0))
        weights = 1 + self.clusters.rates / _DOMINANT_RATE
        return np.vecdot(weights, _square_excess(self._query.lower - ceilings))

    @cached_property
    def gene_weights(self) -> Array:
        """Higher for genes that are expressed and precisely measured. They sum to 1."""
        query = self._query
        labels = slice(self._label_count)
        variances = np.median(query.variance, 0) + np.median(self.reference.variance[labels], 0)
        levels = np.maximum(query.mean.mean(axis=0), self.reference.mean.mean(axis=0))
        weights = np.square(1 - self.floor / np.exp(levels)) / (variances + _BIOLOGICAL_VARIANCE)
        return weights / weights.sum()

    def find_consistent_pairs(self) -> Array:
        """(clusters, clusters): whether the two differ about as their prototypes do.

        Two parts of one novel type can match different labels, but do not differ as those do.
        """

        def compute_distances(values: Array, variances: Array) -> Array:
            products = (values * self.gene_weights) @ values.T
            norms = products.diagonal() - variances @ self.gene_weights
            return norms[:, None] + norms - 2 * products

        nearest = self._nearest
        mismatches = compute_distances(self.log_folds, self._query.variance + nearest.variance)
        return mismatches < _MAX_PAIR_MISMATCH * compute_distances(nearest.mean, nearest.variance)

    def compute_residuals(self, anchor_shares: Array, shifts: Array) -> Array:
        """Beyond the noise, where `shifts` are `anchor_shares` times `log_folds`."""
        noise = (self._query.variance + self._nearest.variance) @ self.gene_weights
        squares = np.square(self.log_folds - shifts) @ self.gene_weights
        return np.maximum(squares - noise - np.square(anchor_shares) @ noise, 0)


def _score_markers(comparison: _Comparison, shifts: Array, max_gains: Array) -> Array:
    return np.hypot(
        comparison.compute_marker_losses(shifts) / _MAX_MARKER_LOSS,
        comparison.compute_gains(shifts) / max_gains,
    )


def _compute_upper_quantiles(values: Array, weights: Array) -> Array:
    """Of `values`, for each row of `weights`; 0 for a row with no weight."""
    order = np.argsort(values)
    totals = np.cumsum(weights[:, order], axis=1)
    indices = np.argmax(totals >= _ANCHOR_QUANTILE * totals[:, -1:], axis=1)
    return values[order][indices] * (totals[:, -1] > 0)


def _weigh_anchors(overlaps: Array, labels: Array) -> Array:
    """Those that best share a cluster's batches dominate. A label has the weight of its best."""
    weights = (overlaps / np.maximum(overlaps.max(axis=1, keepdims=True), 1e-9)) ** _OVERLAP_POWER
    for label in np.unique(labels):
        block = weights[:, labels == label]
        scales = block.max(axis=1) / np.maximum(block.sum(axis=1), 1e-30)
        weights[:, labels == label] = block * scales[:, None]
    return weights


def score_novelty(
    clusters: Profiles,
    cluster_sizes: Array,
    prototypes: Profiles,
    prototype_labels: Array,
    batch_overlaps: Array,
) -> Array:
    """For each cluster; above 1 is novel.

    Prototype i is the whole of label i, and parts of labels follow. `batch_overlaps` (clusters,
    clusters) is from 0 to 1, and says how far two clusters have cells of the same batches.
    """
    cell_resolution = float(np.median(clusters.resolutions[:, 0] * cluster_sizes))
    floor = max(RATE_FLOOR, _FLOOR_COUNT * cell_resolution)
    reference = _LogRates.from_profiles(prototypes, floor)
    comparison = _Comparison(clusters, reference, prototype_labels, floor)
    is_same_label = comparison.labels[:, None] == comparison.labels
    # An anchor is plausibly of a known type, and another such cluster confirms it.
    is_plausible = _score_markers(comparison, 0, _MAX_ANCHOR_GAIN) <= 1
    is_confirmed = comparison.find_consistent_pairs() & ~is_same_label & is_plausible
    is_anchor = is_plausible & is_confirmed.any(axis=1)
    weights = _weigh_anchors(batch_overlaps * is_anchor * ~is_same_label, comparison.labels)
    anchor_counts = weights.sum(axis=1)
    anchor_shares = (weights / (anchor_counts[:, None] + _ANCHOR_PRIOR)).astype(np.float32)
    shifts = anchor_shares @ comparison.log_folds
    uncertainties = np.exp(-2 * anchor_counts)

    max_gains = _MAX_GAIN + _square_excess(np.abs(shifts)).sum(axis=1)
    max_gains += _GAIN_PER_SEPARATION * comparison.separations + _UNCONFIRMED_GAIN * uncertainties
    marker_scores = _score_markers(comparison, shifts, max_gains)
    residuals = comparison.compute_residuals(anchor_shares, shifts)
    max_residuals = (
        _MAX_RESIDUAL
        + _RESIDUAL_PER_ANCHOR_RESIDUAL * _compute_upper_quantiles(residuals, weights)
        + _RESIDUAL_PER_SHIFT * np.square(shifts) @ comparison.gene_weights
        + _UNCONFIRMED_RESIDUAL * uncertainties
        + _SINGLE_CELL_RESIDUAL / np.square(cluster_sizes)
    )
    return np.maximum(marker_scores, np.square(residuals / max_residuals))
