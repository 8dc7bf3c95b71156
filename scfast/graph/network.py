"""A graph with integer weights, and the steps that Leiden and Louvain take on it."""

import math

import numpy as np

from scfast_kernels.arrays import namespace, read_scalars
from scfast_kernels.groups import csr_arrays, offsets_of
from scfast_kernels.jit import Array
from scfast_kernels.launch import import_kernels
from scfast_kernels.portable.communities import Graph, Partition, Refinement, add_by_label

_LARGEST_WEIGHT, _LEAST_MEDIAN, _LARGEST_TOTAL = 2.0**16, 2.0**10, 2.0**52
_MOST_ROUNDS = 40


def _as_integers(values: Array) -> Array:
    """Rounding hides last-digit differences between machines, and integers add in any order."""
    xp = namespace(values)
    if not len(values):
        return values.astype(np.int64)
    sample = xp.sort(values[:: len(values) // 1000 + 1])
    middle = sample[(len(sample) - 1) // 2], sample[len(sample) // 2]
    largest, *middle_values = read_scalars(values.max(), *middle)
    median = float(np.mean(middle_values, dtype=np.float32))
    finer = 2.0 ** max(math.ceil(math.log2(_LEAST_MEDIAN / _LARGEST_WEIGHT * largest / median)), 0)
    top = min(_LARGEST_WEIGHT * finer, _LARGEST_TOTAL / len(values))
    return xp.rint(values / np.float32(largest) * np.float32(top)).astype(np.int64)


def renumber(labels: Array, limit: int) -> tuple[Array, Array]:
    """Labels under `limit` become 0, 1, ... in the same order. Their count stays on the device."""
    xp = namespace(labels)
    used = xp.zeros(limit, np.uint8)
    used[labels] = 1
    ranks = xp.cumsum(used, dtype=np.uint32)
    return ranks[labels] - np.uint32(1), ranks[-1]


def _sum_by_label(values: Array, labels: Array, label_count: int) -> Array:
    totals = namespace(values).zeros(label_count, np.int64)
    add_by_label(len(values), values, labels, totals)
    return totals


class Network:
    """`max_degree` is an upper bound on the length of the graph's rows."""

    def __init__(self, graph: Graph, max_degree: int) -> None:
        self.graph, self.n, self.xp = graph, len(graph.starts), namespace(graph.starts)
        self.max_degree = max_degree
        self._kernels = import_kernels("communities", graph.starts)

    @classmethod
    def of(cls, matrix: Array) -> "Network":
        """From a symmetric CSR matrix with an empty diagonal and no stored zeros."""
        xp, (indptr, targets, values) = namespace(matrix), csr_arrays(matrix)
        volumes = xp.zeros(matrix.shape[0], np.int64)
        graph = Graph(indptr[:-1], indptr[1:], targets, _as_integers(values), volumes)
        network = cls(graph, int((graph.ends - graph.starts).max()))
        volumes[:] = network.degrees()
        return network

    def alone(self) -> Array:
        return self.xp.arange(self.n, dtype=np.uint32)

    def partition(self, labels: Array) -> Partition:
        """There is room for a spare label for each vertex."""
        volumes = _sum_by_label(self.graph.volumes, labels, 2 * self.n)
        return Partition(labels.copy(), volumes, labels.copy())

    def inside(self, labels: Array) -> Array:
        """Each vertex's weight to its own community."""
        weights = self.xp.empty(self.n, np.int64)
        self._kernels.sum_internal_weights(self.graph, labels, weights)
        return weights

    def degrees(self) -> Array:
        """Each vertex's weight to all others."""
        return self.inside(self.xp.zeros(self.n, np.uint32))

    def move(self, partition: Partition, price: float, rng: np.random.Generator) -> None:
        """Move vertices to their best communities, until none has a better one.

        `price` is the resolution over the total volume.
        """
        round_keys = rng.integers(2**32, size=_MOST_ROUNDS)
        self._kernels.move_vertices(self.graph, self.max_degree, partition, price, round_keys)

    def refine(self, partition: Partition, price: float, rng: np.random.Generator) -> Array:
        """Split each community into parts that are connected, and well connected to the rest."""
        xp, graph, key = self.xp, self.graph, int(rng.integers(2**32))
        parts = Partition(self.alone(), graph.volumes.copy(), self.alone())
        marks = xp.zeros(self.n, np.uint8), xp.zeros(self.n, np.uint8), xp.empty(self.n, np.int64)
        state = Refinement(parts, self.inside(partition.labels), *marks)
        self._kernels.refine_communities(graph, self.max_degree, partition, state, price, key)
        return parts.labels

    def merge(self, labels: Array) -> tuple["Network", Array]:
        """Return the network with a vertex for each label, and each vertex's index in it.

        The labels are under `n`. If they are all distinct, the network is this one.
        """
        xp = self.xp
        codes, code_count = renumber(labels, self.n)
        degrees = _sum_by_label(self.graph.ends - self.graph.starts, codes, self.n)
        capacities = xp.minimum(degrees, code_count)
        starts = offsets_of(capacities)
        count, size, max_degree = map(int, read_scalars(code_count, starts[-1], capacities.max()))
        if count == self.n:
            return self, self.alone()
        edges = xp.empty(size, np.uint32), xp.empty(size, np.int64)
        volumes = _sum_by_label(self.graph.volumes, codes, count)
        merged = Graph(starts[:count].copy(), starts[1 : count + 1].copy(), *edges, volumes)
        self._kernels.merge_rows(self.graph, codes, merged, max_degree)
        return Network(merged, max_degree), codes
