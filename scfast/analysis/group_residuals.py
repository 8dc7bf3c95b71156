"""How far each group lies from the rest of its cluster, beyond the effect of its batch.

A group is the cells of one cluster in one batch. Every distance is squared. A batch's effect on a
group is estimated from that batch's other clusters, so that a group cannot explain itself.
"""

from typing import NamedTuple

import numpy as np

from scfast.analysis.group_moments import GroupProfiles, make_indicator
from scfast_kernels.jit import Array

# A group's difference must exceed the sum of these multiples of three distances.
_BATCH_EFFECT_FACTOR = 0.75
_CLUSTER_DISTANCE_FACTOR = 0.15
_NOISE_FACTOR = 0.5

_HALF_WEIGHT_CELL_COUNT = 20  # a group of n cells has the weight n / (n + this)
_MAX_EFFECT_SCALE = 3  # a cell type may respond so many times as strongly as the others
_MIN_CLUSTER_SLOPE = 0.5
_MAX_ASSUMED_EFFECT = 0.25  # of the distance between clusters
_SINGLE_CLUSTER_FACTOR = 4  # of the median distance, when no distance between clusters exists
_ITERATION_COUNT = 20
_RIDGE = 0.01
_EPSILON = 1e-6


class Groups(NamedTuple):
    """One value for each group. Clusters and batches are codes from 0."""

    clusters: Array
    batches: Array
    sizes: Array


class GroupResiduals(NamedTuple):
    """One value for each group, which is NaN for a group that is alone in its cluster."""

    differences: Array  # from the rest of the cluster, less sampling noise and the batch's effect
    batch_effects: Array  # the mean distance of the batch's other groups from their clusters
    thresholds: Array


def _dot_rows(first: Array, second: Array) -> Array:
    return np.einsum("ij,ij->i", first, second)


def _sum_others(codes: Array, values: Array) -> Array:
    """For each item, the sum of a vector over the other items with its code."""
    return np.bincount(codes, values)[codes] - values


def _average_by_code(codes: Array, weights: Array, rows: Array) -> Array:
    totals = np.maximum(np.bincount(codes, weights), _EPSILON)
    return make_indicator(codes, len(totals), weights / totals[codes]) @ rows


def _average_others(codes: Array, weights: Array, rows: Array) -> Array:
    """For each row, the weighted mean of the other rows with its code; 0 if they have no weight."""
    totals = _sum_others(codes, weights)
    means = (make_indicator(codes, codes.max() + 1, weights) @ rows)[codes]
    means -= weights.astype(np.float32)[:, None] * rows
    means /= np.where(totals > _EPSILON, totals, np.inf)[:, None]
    return means


def _compute_cluster_distance(groups: Groups, means: Array) -> float:
    """The weighted mean over pairs of clusters; 0 with one cluster."""
    sizes = np.bincount(groups.clusters, groups.sizes)
    weights = sizes / (sizes + _HALF_WEIGHT_CELL_COUNT)
    weights /= weights.sum()
    centers = _average_by_code(groups.clusters, groups.sizes, means)
    centers -= weights @ centers
    pair_weight = 1 - weights @ weights
    variance = weights @ _dot_rows(centers, centers)
    return float(2 * variance / pair_weight) if pair_weight > _EPSILON else 0.0


def _compute_cluster_slopes(batches: Array, weights: Array, means: Array, rest: Array) -> Array:
    """For each batch, the slope of its groups' means on those of the rest of their clusters.

    It is near 1 if the batch has the cell types of its clusters. It is near 0 for a batch of one
    cell type that was spread over several clusters, whose effect cannot be estimated.
    """
    centered_rest = rest - _average_by_code(batches, weights, rest)[batches]
    centered_means = means - _average_by_code(batches, weights, means)[batches]
    covariances = np.bincount(batches, weights * _dot_rows(centered_means, centered_rest))
    variances = np.bincount(batches, weights * _dot_rows(centered_rest, centered_rest))
    return covariances / np.maximum(variances, _EPSILON)


def _predict_shifts(groups: Groups, weights: Array, effect_weights: Array, means: Array) -> Array:
    """Each group's shift from the rest of its cluster, if means were cluster plus batch terms."""
    clusters, batches, sizes = groups
    totals = np.bincount(batches, effect_weights) + _RIDGE
    by_batch = make_indicator(batches, len(totals), effect_weights / totals[batches])
    batch_terms = np.zeros((len(totals), means.shape[1]), np.float32)
    for _ in range(_ITERATION_COUNT):
        cluster_terms = _average_by_code(clusters, weights, means - batch_terms[batches])
        deviations = means - cluster_terms[clusters]
        batch_terms = by_batch @ deviations
    shifts = _average_others(batches, effect_weights, deviations)
    shifts -= _average_others(clusters, sizes, shifts)
    return shifts


def _assume_effect(
    distances: Array, is_compared: Array, is_informative: Array, cluster_distance: float
) -> float:
    """The effect of a batch that has no other cluster to estimate it from."""
    if is_informative.any():
        return float(np.median(distances[is_informative]))
    median = float(np.median(distances[is_compared]))
    if not cluster_distance:
        return _SINGLE_CLUSTER_FACTOR * median
    return min(median, _MAX_ASSUMED_EFFECT * cluster_distance)


def compute_group_residuals(groups: Groups, profiles: GroupProfiles) -> GroupResiduals:
    """At least one cluster must have two groups."""
    clusters, batches, sizes = groups
    rest_sizes = _sum_others(clusters, sizes)
    is_compared = rest_sizes > 0
    rest_means = _average_others(clusters, sizes, profiles.means)
    rest_noise = _sum_others(clusters, sizes**2 * profiles.noise) / np.maximum(rest_sizes, 1) ** 2
    noise = profiles.noise + rest_noise
    weights = sizes / (sizes + _HALF_WEIGHT_CELL_COUNT)
    slopes = _compute_cluster_slopes(batches, weights * is_compared, profiles.means, rest_means)
    effect_weights = weights * is_compared * (slopes[batches] > _MIN_CLUSTER_SLOPE)
    observed = np.subtract(profiles.means, rest_means, out=rest_means)
    distances = _dot_rows(observed, observed) - noise

    other_weights = _sum_others(batches, effect_weights)
    has_estimate = other_weights > _EPSILON
    predicted = _predict_shifts(groups, weights, effect_weights, profiles.means)
    products = _dot_rows(observed, predicted) * has_estimate
    squared_norms = _dot_rows(predicted, predicted)
    scales = np.clip(products / (squared_norms + _EPSILON), 0, _MAX_EFFECT_SCALE)
    differences = distances - 2 * scales * products + scales**2 * squared_norms

    cluster_distance = _compute_cluster_distance(groups, profiles.means)
    assumed_effect = _assume_effect(distances, is_compared, effect_weights > 0, cluster_distance)
    effects = _sum_others(batches, effect_weights * distances) / np.maximum(other_weights, _EPSILON)
    effects = np.maximum(np.where(has_estimate, effects, assumed_effect), 0)
    thresholds = _BATCH_EFFECT_FACTOR * effects + _CLUSTER_DISTANCE_FACTOR * cluster_distance
    thresholds += _NOISE_FACTOR * noise + _EPSILON
    columns = np.maximum(differences, 0), effects, thresholds
    return GroupResiduals(*(np.where(is_compared, values, np.nan) for values in columns))
