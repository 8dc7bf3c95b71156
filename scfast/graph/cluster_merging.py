"""Merge adjacent clusters that no valley of density separates.

Modularity cuts a homogeneous population into more parts the more cells it has. The density of the
embedding does not depend on their number, so it decides which of the parts belong together.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from scfast_kernels.arrays import beside, to_host
from scfast_kernels.groups import group_by
from scfast_kernels.jit import Array

MIN_VALLEY_RATIO = 0.5  # two clusters merge if the density between them stays above this
_MAX_SAMPLE_SIZE = 1000  # cells of each initial cluster
_MAX_DIMENSION_COUNT = 64
_MAX_DENSITY_RATIO = 4  # between the two means, after tilting
_BANDWIDTH = 0.4  # in standard deviations within the two clusters
# A few cells give a noisy density, so the bandwidth is multiplied by 1 + this / cells.
_SMOOTHING_CELL_COUNT = 20
_MIN_CELL_COUNT = 10  # in that formula
# Along the discriminant, the two clusters' means are at 0 and 1.
_BIN_WIDTH = 1 / 40
_BIN_CENTERS = np.arange(-40, 81) * _BIN_WIDTH
_MIN_DENSITY = 1e-30
_POSITIONS = np.linspace(0, 1, 41)
_SQUARED_OFFSETS = (_POSITIONS[:, None] - _BIN_CENTERS) ** 2


@dataclass(frozen=True)
class _Cluster:
    points: NDArray[np.float64]  # (sampled cells, dimensions)
    weights: NDArray[np.float64]  # the number of cells that each point represents

    @cached_property
    def size(self) -> float:
        return float(self.weights.sum())

    @cached_property
    def mean(self) -> NDArray[np.float64]:
        return self.weights @ self.points / self.size

    @cached_property
    def covariance(self) -> NDArray[np.float64]:
        centered = self.points - self.mean
        return (centered.T * self.weights) @ centered / self.size


def _compute_valley_ratio(first: _Cluster, second: _Cluster) -> float:
    """The lowest density between the means, over the lower of the peaks on its two sides.

    The density is of both clusters' cells along Fisher's discriminant. 1 means no valley.
    """
    difference = second.mean - first.mean
    if not difference.any():
        return 1.0
    covariance = (first.covariance + second.covariance) / 2
    # Without shrinkage, few cells in many dimensions could always be separated.
    dimensions_per_cell = len(difference) / (len(first.points) + len(second.points))
    shrinkage = (1e-3 + 4 * dimensions_per_cell**2) * np.trace(covariance) / len(difference)
    shrinkage += 1e-9 * difference @ difference
    direction = np.linalg.solve(covariance + shrinkage * np.eye(len(difference)), difference)
    direction /= direction @ difference

    histogram = np.zeros(len(_BIN_CENTERS))
    for cluster in (first, second):
        positions = cluster.points @ direction - first.mean @ direction
        bins = np.rint((positions - _BIN_CENTERS[0]) / _BIN_WIDTH).clip(0, len(histogram) - 1)
        histogram += np.bincount(bins.astype(np.intp), cluster.weights, len(histogram))
    cell_count = max(min(first.size, second.size), _MIN_CELL_COUNT)
    bandwidth = _BANDWIDTH * (1 + _SMOOTHING_CELL_COUNT / cell_count)
    variance = float(direction @ covariance @ direction)
    kernel_variance = max(bandwidth**2 * variance, _BIN_WIDTH**2 / 4)
    density = np.exp(_SQUARED_OFFSETS / (-2 * kernel_variance)) @ histogram
    # The tail of a large cluster would fill the valley before a rare one. An exponential tilt
    # evens the two ends out, and cannot put a valley into a log-concave density such as a normal.
    density = np.maximum(density, _MIN_DENSITY)
    log_ratio = np.log(density[0] / density[-1])
    max_log_ratio = np.log(_MAX_DENSITY_RATIO)
    density *= np.exp((log_ratio - log_ratio.clip(-max_log_ratio, max_log_ratio)) * _POSITIONS)
    left_peaks = np.maximum.accumulate(density)
    right_peaks = np.maximum.accumulate(density[::-1])[::-1]
    return float(np.min(density / np.minimum(left_peaks, right_peaks)))


def _sample_clusters(z: Array, labels: Array, cluster_count: int) -> list[_Cluster]:
    """A bounded sample of each cluster, on the host."""
    members, bounds = group_by(labels, cluster_count)
    bounds = to_host(bounds)
    sizes = np.diff(bounds)
    rng = np.random.default_rng(0)
    samples = [rng.choice(size, min(size, _MAX_SAMPLE_SIZE), replace=False) for size in sizes]
    indices = np.concatenate(
        [start + sample for start, sample in zip(bounds, samples, strict=False)]
    )
    points = to_host(z[members[beside(indices, members)]]).astype(np.float64)
    points -= points.mean(axis=0)
    if points.shape[1] > _MAX_DIMENSION_COUNT:
        points = points @ np.linalg.svd(points, full_matrices=False)[2][:_MAX_DIMENSION_COUNT].T
    parts = np.split(points, np.cumsum([len(sample) for sample in samples])[:-1])
    return [
        _Cluster(part, np.full(len(part), size / len(part)))
        for part, size in zip(parts, sizes, strict=True)
    ]


def merge_clusters(
    z: Array, labels: Array, cluster_count: int, adjacent_pairs: Iterable[tuple[int, int]]
) -> NDArray[np.int32]:
    """For each cluster, the lowest label among those that it merges with.

    The adjacent pair with the shallowest valley merges first, and the result is then compared with
    the neighbours of both. `labels` has every value from 0 to `cluster_count` - 1.
    """
    clusters = _sample_clusters(z, labels, cluster_count)
    targets = np.arange(cluster_count, dtype=np.int32)

    def score_pairs(pairs: Iterable[Iterable[int]]) -> dict[tuple[int, int], float]:
        ordered = sorted({(low, high) for low, high in map(sorted, pairs) if low != high})
        return {(a, b): _compute_valley_ratio(clusters[a], clusters[b]) for a, b in ordered}

    ratios = score_pairs(adjacent_pairs)
    while ratios:
        kept, absorbed = max(ratios, key=ratios.__getitem__)
        if ratios[kept, absorbed] < MIN_VALLEY_RATIO:
            break
        targets[targets == absorbed] = kept
        clusters[kept] = _Cluster(
            np.concatenate([clusters[kept].points, clusters[absorbed].points]),
            np.concatenate([clusters[kept].weights, clusters[absorbed].weights]),
        )
        outdated = [pair for pair in ratios if kept in pair or absorbed in pair]
        for pair in outdated:
            del ratios[pair]
        ratios |= score_pairs(targets[list(pair)].tolist() for pair in outdated)
    return targets
