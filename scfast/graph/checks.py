"""Check neighbours and graphs that come from a caller, before a kernel trusts them."""

from typing import Any

import numpy as np

from scfast.errors import InputError
from scfast_kernels.arrays import beside, namespace, read_scalars, sparse_namespace
from scfast_kernels.groups import csr_arrays
from scfast_kernels.jit import Array
from scfast_kernels.portable.symmetry import compare_directions


def as_neighbors(indices: Any, distances: Any) -> tuple[Array, Array]:
    xp = namespace(indices)
    indices = xp.asarray(indices)
    distances = xp.asarray(beside(distances, indices))
    if indices.ndim != 2 or indices.shape != distances.shape or indices.dtype.kind not in "iu":
        raise InputError(
            "Neighbours are whole indices and distances, both cells by k, as `knn` gives them; "
            f"these have shapes {indices.shape} and {distances.shape}."
        )
    n, ordered = len(indices), xp.sort(indices, axis=1)
    if not indices.size or ordered[:, 0].min() < 0 or ordered[:, -1].max() >= n:
        raise InputError(f"Every neighbour must be a cell from 0 to {n - 1:,}, with no padding.")
    if (indices[:, 0] != xp.arange(n)).any() or (ordered[:, 1:] == ordered[:, :-1]).any():
        raise InputError("Each row of neighbours must start with its own cell, and repeat none.")
    rising = (distances[:, 2:] >= distances[:, 1:-1]).all() and distances.min() >= 0
    if not (rising and xp.isfinite(distances.max())):
        raise InputError("Each row of distances must be finite, not negative, and in rising order.")
    return indices, distances


def _entries(graph: Any) -> Array:
    xp, sparse = namespace(graph), sparse_namespace(graph)
    graph = graph if hasattr(graph, "nnz") else xp.asarray(graph)
    if graph.ndim != 2 or graph.shape[0] != graph.shape[1] or not graph.shape[0]:
        raise InputError(
            f"A graph is a square matrix of weights, as from `connectivities`; this has shape "
            f"{graph.shape}."
        )
    graph = sparse.csr_matrix(graph, dtype=np.float32)
    if not graph.nnz:
        return graph
    min_weight, max_weight, min_index, max_index = read_scalars(
        graph.data.min(), graph.data.max(), graph.indices.min(), graph.indices.max()
    )
    if not 0 <= min_weight <= max_weight < np.inf:
        raise InputError("A graph's weights must be finite and not negative.")
    if not 0 <= min_index <= max_index < graph.shape[0]:
        raise InputError("The graph is damaged: it has an edge to a vertex that does not exist.")
    if not graph.has_canonical_format or min_weight == 0:
        graph = graph.copy()
        graph.sum_duplicates()
        graph.eliminate_zeros()
    return graph


def as_graph(graph: Any) -> Array:
    """Symmetric CSR with no loops. A directed graph's two directions are averaged."""
    graph = _entries(graph)
    xp, n = namespace(graph), graph.shape[0]
    skew, loops = xp.empty(n, np.int64), xp.empty(n, np.uint8)
    compare_directions(n, csr_arrays(graph), skew, loops, cost=4 * graph.nnz / n)
    if any(read_scalars(skew.sum(), loops.max())):
        edges = ((graph + graph.T) * 0.5).tocoo()
        kept = edges.row != edges.col
        entries = edges.data[kept], (edges.row[kept], edges.col[kept])
        graph = sparse_namespace(graph).csr_matrix(entries, shape=(n, n))
    return graph
