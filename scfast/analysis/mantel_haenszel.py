"""Rates of all genes, corrected for covariates with no model, by Mantel and Haenszel's estimator.

Each side's fraction of the counts is averaged over the covariates' levels with the same weights,
which are largest where both sides have many counts.
"""

import numpy as np
from scipy.sparse import csr_matrix

from scfast.analysis.cell_sums import CellSums
from scfast.analysis.contrasts import Contrasts
from scfast.analysis.rate_ratios import EPSILON, SideCounts
from scfast.data.counts import View
from scfast_kernels.groups import group_sums
from scfast_kernels.jit import Array


def _sum_libraries(view: View, pair_codes: Array, pair_count: int) -> Array:
    libraries = np.zeros(pair_count)
    for rows, chunk in view.chunks():
        np.add.at(libraries, pair_codes[rows], chunk @ np.ones(chunk.shape[1], chunk.dtype))
    return libraries


def _weigh_pairs(contrasts: Contrasts, groups: Array, level_weights: Array) -> Array:
    """From (sides, tested groups, pairs) weights, keep those of the pairs on each side."""
    in_group = groups == contrasts.tested[:, None]
    in_reference = ~in_group if contrasts.reference is None else groups == contrasts.reference
    return level_weights * np.stack(np.broadcast_arrays(in_group, in_reference))


def _sum_by_pair(chunk: csr_matrix, local_codes: Array, pair_count: int) -> Array:
    """Dense if the pairs are few, and otherwise sparse."""
    if pair_count * chunk.shape[1] <= chunk.nnz:
        return group_sums(chunk, local_codes, pair_count)
    cell_count = len(local_codes)
    return csr_matrix((np.ones(cell_count), (local_codes, np.arange(cell_count)))) @ chunk


def estimate_side_counts(
    view: View, contrasts: Contrasts, levels: Array, weights: Array
) -> tuple[list[SideCounts], Array]:
    """Return both sides of each comparison, and each group's cells with a count of each gene.

    `contrasts` and `levels` describe the cells of `view`, and the (groups, 1) `weights` undo the
    sampling of the groups. The counts are read twice.
    """
    group_count = len(contrasts.names)
    level_count = int(levels.max()) + 1
    pair_codes = contrasts.codes.astype(np.int64) * level_count + levels
    libraries = _sum_libraries(view, pair_codes, group_count * level_count)
    libraries = libraries.reshape(group_count, level_count)
    side_libraries = np.stack(contrasts.sides(weights * libraries))
    level_weights = side_libraries[::-1] / (side_libraries.sum(axis=0) + EPSILON)
    exposures = (level_weights * side_libraries).sum(axis=2, keepdims=True)
    squared_libraries = level_weights**2 * np.stack(contrasts.sides(weights**2 * libraries))
    count_weights = squared_libraries.sum(axis=2, keepdims=True) / (exposures + EPSILON)

    sums = CellSums(group_count, view.shape[1])
    moments = np.zeros((2, 2, len(contrasts.tested), view.shape[1]))  # by weights, and by squares
    for rows, chunk in view.chunks():
        sums.add_chunk(contrasts.codes[rows], chunk)
        pairs, local_codes = np.unique(pair_codes[rows], return_inverse=True)
        groups, pair_levels = np.divmod(pairs, level_count)
        pair_weights = _weigh_pairs(contrasts, groups, level_weights[:, :, pair_levels])
        pair_weights *= weights[groups, 0]
        powers = np.stack([pair_weights, pair_weights**2]).reshape(-1, pairs.size)
        moments += (powers @ _sum_by_pair(chunk, local_codes, pairs.size)).reshape(moments.shape)

    totals, poisson_variances = moments
    side_variances = np.stack(sums.compute_side_variances(contrasts, weights))
    overdispersions = side_variances / (
        np.stack(contrasts.sides(weights**2 * sums.totals)) + EPSILON
    )
    variances = poisson_variances * np.maximum(overdispersions, 1)
    detection_counts = contrasts.sides(sums.detection_counts)
    fields = zip(totals, exposures, variances, count_weights, detection_counts, strict=True)
    return [SideCounts(*side) for side in fields], sums.detection_counts
