"""Neighbours and fine clusters of cells from their own counts, with no model or correction."""

import math
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from scfast.data.principal_axes import estimate_principal_axes
from scfast.graph import connectivities, knn, leiden
from scfast.metrics.sparse_rows import log_normalise
from scfast_kernels.jit import Array

_MEAN_SCALED_COUNT = 0.75  # over genes, to which each cell is scaled
_COMPONENT_COUNT = 30
_MAX_NEIGHBOR_COUNT = 10
_MIN_CELL_COUNT = 30  # in fewer cells, a neighbour is often of another type
_CELLS_PER_NEIGHBOR = 10
_VARIANCE_FLOOR = 0.3  # of the mean over genes; it limits the weight of rarely detected genes
_CELLS_AT_RESOLUTION_1 = 225


class CellGraph(NamedTuple):
    neighbors: Array  # (cells, k), without the cell itself; k is 0 for a few cells
    clusters: Array  # (cells,), with every value from 0 to the largest


def normalize_counts(counts: csr_matrix) -> csr_matrix:
    """log1p at a library size that follows the number of genes. Stored classifiers depend on it."""
    return log_normalise(counts, _MEAN_SCALED_COUNT * counts.shape[1])


def _compute_principal_components(counts: csr_matrix, rng: np.random.Generator) -> Array:
    matrix = normalize_counts(counts)
    cell_count, gene_count = matrix.shape
    means = np.bincount(matrix.indices, matrix.data, gene_count) / cell_count
    squares = np.bincount(matrix.indices, np.square(matrix.data), gene_count) / cell_count
    variances = np.maximum(squares - np.square(means), 1e-12)
    scales = np.sqrt(variances + _VARIANCE_FLOOR * variances.mean()).astype(np.float32)
    matrix.data /= scales[matrix.indices]
    component_count = min(_COMPONENT_COUNT, cell_count // 3, gene_count)
    scores = matrix @ estimate_principal_axes(matrix, component_count, rng)
    return scores - scores.mean(axis=0)


def build_cell_graph(counts: csr_matrix, seed: int) -> CellGraph:
    """The clusters have about 20 to 200 cells each. Of a few cells, each is its own cluster."""
    cell_count = counts.shape[0]
    if cell_count < _MIN_CELL_COUNT:
        return CellGraph(np.empty((cell_count, 0), np.int32), np.arange(cell_count))
    scores = _compute_principal_components(counts, np.random.default_rng(seed))
    scores /= np.maximum(np.linalg.norm(scores, axis=1, keepdims=True), 1e-30)
    neighbor_count = min(cell_count // _CELLS_PER_NEIGHBOR, _MAX_NEIGHBOR_COUNT)
    indices, distances = knn(scores, neighbor_count + 1, mode="exact")
    resolution = math.sqrt(max(cell_count / _CELLS_AT_RESOLUTION_1, 1))
    return CellGraph(indices[:, 1:], leiden(connectivities(indices, distances), resolution, seed))
