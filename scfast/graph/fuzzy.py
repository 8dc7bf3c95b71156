"""The weighted graph of nearest neighbours."""

from typing import Any

import numpy as np

from scfast.graph.checks import as_neighbors
from scfast_kernels.arrays import namespace, on_gpu, sparse_namespace
from scfast_kernels.groups import offsets_of
from scfast_kernels.jit import Array
from scfast_kernels.launch import import_kernels, workspace
from scfast_kernels.portable import fuzzy


def connectivities(indices: Any, distances: Any) -> Array:
    """scanpy's graph from the result of `knn`: symmetric float32 CSR, SciPy or CuPy."""
    return fuzzy_graph(*as_neighbors(indices, distances))


def fuzzy_graph(indices: Array, distances: Array) -> Array:
    """From checked neighbours, each cell first."""
    xp, (n, k) = namespace(indices), indices.shape
    indices = xp.ascontiguousarray(indices, np.int32).view(np.uint32)
    distances = xp.ascontiguousarray(distances, np.float32)
    weights, both = xp.zeros((n, k), np.float32), xp.empty((n, k), np.float32)
    mean = distances.mean(dtype=float).astype(np.float32).reshape(1)
    lanes = 1 if on_gpu(indices) else 64
    scratch, items = (
        workspace(indices, n, (fuzzy.STATE_ROWS + k) * lanes, np.float32),
        -(-n // lanes),
    )
    fuzzy.directed_weights(items, distances, mean, lanes, weights, cost=1500 * k, scratch=scratch)
    sizes, extra = xp.empty(n, np.int64), xp.zeros(n, np.int64)
    fuzzy.combine_directions(n, indices, weights, both, sizes, extra, cost=k * (k + 10))
    indptr = offsets_of(sizes + extra)
    edge_count = int(indptr[-1])
    csr = indptr, xp.empty(edge_count, np.int32), xp.empty(edge_count, np.float32)
    fuzzy.scatter_edges(n, indices, both, indptr[:-1] + sizes, csr, cost=10 * k)
    import_kernels("sorting", indices).sort_rows(indptr[:-1], indptr[1:], *csr[1:])
    if edge_count < 2**31:  # CuPy would synchronise to find that int32 suffices
        csr = indptr.astype(np.int32), *csr[1:]
    return sparse_namespace(indices).csr_matrix(csr[::-1], shape=(n, n))
