"""Test graphs and scores on a GPU: `python -m scfast.metrics.selftest cuda [CASE...]`.

Each case builds its input on the host, so that cases can compile and run in separate processes.
Where SciPy or the planted groups give the expected result, no CPU kernel has to be compiled.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from scfast import devices, graph, metrics, proof
from scfast_kernels.arrays import beside, to_host
from scfast_kernels.jit import Array

TOLERANCE = 1e-3
_GROUP_COUNT = 3
Comparisons = list[tuple[Array, Array]]  # actual and expected results


class _Sample:
    """Cells in well separated groups."""

    def __init__(self, cell_count: int, dimension_count: int = 10) -> None:
        rng = np.random.default_rng(0)
        self.labels = np.arange(cell_count) % _GROUP_COUNT
        centers = 12 * np.eye(_GROUP_COUNT, dimension_count)[self.labels]
        self.points = (centers + rng.normal(size=centers.shape)).astype(np.float32)
        rates = 0.3 + np.eye(_GROUP_COUNT, 9)[self.labels]
        self.counts = sparse.csr_matrix(rng.poisson(rates).astype(np.float32))
        self.batches = rng.integers(2, size=cell_count)
        self.neighbor_count = min(15, cell_count // _GROUP_COUNT)
        distances, indices = KDTree(self.points).query(self.points, self.neighbor_count)
        self.indices = indices.astype(np.int32)
        self.distances = distances.astype(np.float32)

    @cached_property
    def adjacency(self) -> sparse.csr_matrix:
        """The symmetric neighbor graph, whose components are the groups."""
        rows, ranks = np.nonzero(self.distances)
        weights = np.full(rows.size, 0.5, np.float32)
        shape = self.labels.size, self.labels.size
        directed = sparse.csr_matrix((weights, (rows, self.indices[rows, ranks])), shape)
        return directed + directed.T


def _to_gpu(array: Array) -> Array:
    return beside(array, devices.import_cupy().empty(0))


def _compare_with_cpu(function: Callable[..., Any], *arrays: Array) -> Comparisons:
    return [(np.asarray(function(*map(_to_gpu, arrays))), np.asarray(function(*arrays)))]


def _compare_knn(sample: _Sample) -> Comparisons:
    distances = graph.knn(_to_gpu(sample.points), sample.neighbor_count)[1]
    return [(to_host(distances), sample.distances)]


def _compare_connectivities(sample: _Sample) -> Comparisons:
    def compute_weights(indices: Array, distances: Array) -> Array:
        return to_host(graph.connectivities(indices, distances).data)

    return _compare_with_cpu(compute_weights, sample.indices, sample.distances)


def _compare_clusters(find_clusters: Callable[..., Array], sample: _Sample) -> Comparisons:
    clusters = to_host(find_clusters(_to_gpu(sample.adjacency), 0.01))
    return [(clusters[:, None] == clusters, sample.labels[:, None] == sample.labels)]


def _compare_umap(sample: _Sample) -> Comparisons:
    """A layout is chaotic, so what is compared is whether it keeps the groups apart."""
    layout = to_host(graph.umap(_to_gpu(sample.adjacency), z=_to_gpu(sample.points), epochs=20))
    nearest = KDTree(layout).query(layout, 2)[1][:, 1]
    return [(sample.labels[nearest], sample.labels)]


def _compare_lisi(sample: _Sample) -> Comparisons:
    def compute_lisi(points: Array, batches: Array) -> Array:
        return to_host(metrics.lisi(points, batches, 5))

    return _compare_with_cpu(compute_lisi, sample.points, sample.batches)


def _compare_ari(sample: _Sample) -> Comparisons:
    return _compare_with_cpu(metrics.ari, sample.labels, np.minimum(sample.labels, 1))


def _compare_separation(sample: _Sample) -> Comparisons:
    def compute_scores(points: Array, labels: Array, counts: Array, batches: Array) -> Any:
        return [
            score(space, labels)
            for space in (points, metrics.GeneSpace(counts, batches))
            for score in (metrics.silhouette, metrics.calinski_harabasz, metrics.davies_bouldin)
        ]

    arrays = sample.points, sample.labels, sample.counts, sample.batches
    ((actual, expected),) = _compare_with_cpu(compute_scores, *arrays)
    return list(zip(actual, expected, strict=True))


_CASES: dict[str, Callable[[_Sample], Comparisons]] = {
    "knn": _compare_knn,
    "connectivities": _compare_connectivities,
    "leiden": partial(_compare_clusters, graph.leiden),
    "louvain": partial(_compare_clusters, graph.louvain),
    "umap": _compare_umap,
    "lisi": _compare_lisi,
    "ari": _compare_ari,
    "separation": _compare_separation,
}


def _compare_case(case: str, cell_count: int) -> Comparisons:
    name, *dimension_count = case.split(":")
    return _CASES[name](_Sample(cell_count, *map(int, dimension_count)))


def largest_error(n_cells: int = 2000, cases: Sequence[str] = devices.SELFTEST_CASES) -> float:
    errors = [
        np.linalg.norm(np.subtract(actual, expected, dtype=float)) / np.linalg.norm(expected)
        for case in cases
        for actual, expected in _compare_case(case, n_cells)
    ]
    return float(np.max(errors))


if __name__ == "__main__":
    proof.answer(partial(largest_error, cases=sys.argv[2:] or devices.SELFTEST_CASES), TOLERANCE)
