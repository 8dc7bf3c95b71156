"""How labels mix among neighbours: LISI (Korsunsky et al. 2019) and kBET (Büttner et al. 2019)."""

import warnings
from typing import Any

import numpy as np
from scipy.special import chdtri

from scfast.errors import InputError, check_positive
from scfast.graph.neighbors import knn
from scfast.inputs import Labels, as_labels, as_matrix
from scfast.metrics.score import Score, undefined
from scfast.metrics.worst_population import aggregate_by_label, attach_worst_population
from scfast_kernels.arrays import namespace, to_host
from scfast_kernels.jit import Array
from scfast_kernels.launch import workspace
from scfast_kernels.portable import mixing

_LEAST_CELLS = 4
_SIGNIFICANCE = 0.05


def _squared_shares(indices: Array, weights: Array, codes: Array, scales: Array) -> Array:
    (n, k), out = indices.shape, namespace(indices).empty(len(indices))
    sums = workspace(indices, n, len(scales), np.float64)
    mixing.squared_shares(n, indices, weights, codes, scales, out, cost=5 * k, scratch=sums)
    return out


def neighbor_weights(distances: Array, perplexity: float) -> Array:
    (n, k), weights = distances.shape, namespace(distances).zeros(distances.shape, np.float32)
    gaps = workspace(distances, n, k, np.float32)
    mixing.perplexity_weights(
        n, distances, np.float32(perplexity), weights, cost=8 * k, scratch=gaps
    )
    return weights


def inverse_simpson(indices: Array, weights: Array, labels: Labels) -> Array:
    xp, count = namespace(indices), len(labels.names)
    return xp.clip(1 / _squared_shares(indices, weights, labels.codes, xp.ones(count)), 1, count)


def lisi(z: Any, labels: Any, perplexity: float = 30) -> Array:
    """For each cell, the effective number of labels among its neighbours.

    It is NaN for a cell with no label, which is nobody's neighbour either, and for one whose
    3 x `perplexity` neighbours are all equally far, as among many duplicates.
    """
    z = as_matrix(z)
    xp, labels = namespace(z), as_labels(labels, z, len(z))
    check_positive("perplexity", perplexity)
    if perplexity < _LEAST_CELLS / 3:
        raise InputError(
            f"perplexity must be at least 4/3, for three neighbours, not {perplexity}."
        )
    known, values = xp.flatnonzero(labels.codes < len(labels.names)), xp.full(len(z), np.nan)
    if len(known) < _LEAST_CELLS:
        raise InputError(
            f"LISI needs {_LEAST_CELLS} cells with labels, and there are {len(known)}."
        )
    if 3 * perplexity > len(known):
        perplexity = len(known) / 3
        warnings.warn(
            f"With only {len(known)} cells, LISI's perplexity was lowered to {perplexity:.3g}.",
            stacklevel=2,
        )
    indices, distances = knn(z[known] if labels.n_missing else z, int(3 * perplexity + 1e-9))
    weights = neighbor_weights(distances, perplexity)
    values[known] = inverse_simpson(indices, weights, labels._replace(codes=labels.codes[known]))
    return values


def summarize_lisi(values: Array, labels: Labels | None, batches: Labels | None = None) -> Score:
    """The median of `values`, with the label of the lowest median as its `worst`.

    With `batches`, a label that occurs in one batch cannot be the worst, as it has none to mix.
    """
    values = to_host(values)
    if np.isnan(values).all():
        return undefined("every cell's neighbours are equally far")
    median = Score(float(np.nanmedian(values)))
    if labels is None:
        return median
    by_label = aggregate_by_label(values, labels.codes, labels, "median")
    if batches is not None:
        batch_counts = aggregate_by_label(batches.codes, labels.codes, labels, "nunique")
        by_label = {name: value for name, value in by_label.items() if batch_counts[name] > 1}
    return attach_worst_population(median, by_label, labels)


def acceptance_rate(indices: Array, batches: Labels) -> float:
    """The share of cells whose neighbours' batches pass a chi-squared test against the whole."""
    xp, (n, k) = namespace(indices), indices.shape
    scales = n / k / batches.sizes.astype(float)
    statistics = _squared_shares(indices, xp.ones((1, k), np.float32), batches.codes, scales) - k
    return float((statistics <= float(chdtri(len(batches.names) - 1, _SIGNIFICANCE))).mean())
