"""Approximate principal axes of a sparse matrix."""

import numpy as np
from scipy.sparse import csr_matrix

from scfast_kernels.jit import Array

_ITERATION_COUNT = 4


def estimate_principal_axes(
    matrix: csr_matrix, component_count: int, rng: np.random.Generator
) -> Array:
    """An orthonormal basis (columns, components), by subspace iteration on the centred rows."""
    axes = rng.normal(size=(matrix.shape[1], component_count)).astype(np.float32)
    for _ in range(_ITERATION_COUNT):
        scores = matrix @ axes
        axes = np.linalg.qr(matrix.T @ (scores - scores.mean(axis=0)))[0]
    return axes
