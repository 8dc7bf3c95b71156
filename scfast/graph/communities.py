"""Leiden (Traag, Waltman and van Eck 2019) and Louvain (Blondel et al. 2008), for modularity."""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

import numpy as np

from scfast.errors import InputError, check_choice, check_positive, check_whole
from scfast.graph import rapids
from scfast.graph.checks import as_graph
from scfast.graph.cluster_merging import merge_clusters
from scfast.graph.components import components
from scfast.graph.neighbors import prepare_points
from scfast.graph.network import Network, renumber
from scfast.inputs import as_labels
from scfast_kernels.arrays import namespace, to_host
from scfast_kernels.groups import count_codes
from scfast_kernels.jit import Array

ALGORITHMS = ("leiden", "louvain")
AUTO_RESOLUTION = "auto"
Resolution = float | str  # a number, or AUTO_RESOLUTION


def get_numeric_resolution(resolution: Resolution) -> float:
    """The resolution of the search itself. Automatic clusters are merged from those at 1."""
    if not isinstance(resolution, str):
        check_positive("resolution", resolution)
        return resolution
    if resolution != AUTO_RESOLUTION:
        raise InputError(f'resolution must be "auto" or a number above 0, not {resolution!r}.')
    return 1.0


def format_resolution(resolution: Resolution) -> str:
    return resolution if isinstance(resolution, str) else f"{resolution:g}"


def largest_first(labels: Array) -> Array:
    """Renumber the result of `components`. Of equal sizes, the earliest cell's cluster is first."""
    xp, n = namespace(labels), len(labels)
    codes, cluster_count = renumber(labels, n)  # in the order of the clusters' earliest cells
    count = int(cluster_count)
    order = xp.argsort(xp.arange(count) - count * count_codes(codes, count))
    return xp.argsort(order).astype(np.int32)[codes]


class Communities:
    """A symmetric CSR graph, prepared once for any number of resolutions."""

    def __init__(self, graph: Array) -> None:
        self._graph, self._network = graph, Network.of(graph)
        self._total = max(int(self._network.graph.volumes.sum()), 1)

    def _compute_modularity(self, labels: Array, resolution: float) -> Array:
        """A scalar on the device."""
        labels = labels.astype(np.uint32)
        shares = self._network.partition(labels).volumes / self._total
        inside = self._network.inside(labels).sum() / self._total
        return inside - resolution * (shares * shares).sum()

    def modularity(self, labels: Array, resolution: float) -> float:
        return float(self._compute_modularity(labels, float(resolution)))

    def _cycle(self, labels: Array, price: float, rng: np.random.Generator, refine: bool) -> Array:
        """Move and merge, level by level, until nothing merges; then move again on the way back.

        The way back (Rotta and Noack 2011) is cheap, as few vertices lie on a border.
        """
        network, below = self._network, []
        while True:
            partition = network.partition(labels)
            network.move(partition, price, rng)
            communities = renumber(partition.labels, 2 * network.n)[0]
            parts = network.refine(partition, price, rng) if refine else communities
            merged, codes = network.merge(parts)
            if merged is network:
                break
            below.append((network, codes))
            network = merged
            labels = network.alone()
            labels[codes] = communities
        labels = network.alone()
        for network, codes in reversed(below):
            partition = network.partition(labels[codes])
            network.move(partition, price, rng)
            labels = renumber(partition.labels, 2 * network.n)[0]
        return labels

    def _leiden(self, resolution: float, rng: np.random.Generator, n_iterations: int) -> Array:
        best, best_quality = self._network.alone(), -np.inf
        for _ in count() if n_iterations < 0 else range(n_iterations):
            labels = self._cycle(best, resolution / self._total, rng, True)
            quality = self._compute_modularity(labels, resolution)
            is_improved = quality > best_quality
            if n_iterations < 0 and not is_improved:
                break
            best = self._network.xp.where(is_improved, labels, best)
            best_quality = self._network.xp.maximum(quality, best_quality)
        return best

    def descend(self, resolutions: Iterable[float], seed: int) -> Iterator[Array]:
        """Leiden from the highest resolution down: one iteration each, from the last result."""
        rng, labels = np.random.default_rng(seed), self._network.alone()
        for resolution in sorted(resolutions, reverse=True):
            labels = self._cycle(labels, resolution / self._total, rng, True)
            yield components(self._network.graph[:3], labels)

    def merge_by_density(self, labels: Array, z: Array, metric: str = "euclidean") -> Array:
        """Merge adjacent clusters from `find` that no valley of density in `z` separates."""
        xp = namespace(labels)
        cluster_graph = self._network.merge(labels.astype(np.uint32))[0].graph
        starts, ends, neighbors = map(to_host, cluster_graph[:3])
        if len(starts) == len(labels):  # every cell is alone, and `merge` did not renumber them
            return labels
        adjacent_pairs = (
            (cluster, neighbor)
            for cluster, (start, end) in enumerate(zip(starts, ends, strict=True))
            for neighbor in neighbors[start:end].tolist()
        )
        points = prepare_points(z, metric).values
        merged = xp.asarray(merge_clusters(points, labels, len(starts), adjacent_pairs))[labels]
        return largest_first(components(self._network.graph[:3], merged))

    def find(
        self,
        algorithm: str,
        resolution: float,
        seed: int,
        n_iterations: int = 2,
        engine: str = "scfast",
    ) -> Array:
        check_clustering(algorithm, resolution, seed, n_iterations)
        rng, network, resolution = np.random.default_rng(seed), self._network, float(resolution)
        if rapids.chosen(engine) and self._graph.nnz:
            labels = rapids.communities(self._graph, algorithm, resolution, seed)
        elif algorithm == "louvain":
            labels = self._cycle(network.alone(), resolution / self._total, rng, False)
        else:
            labels = self._leiden(resolution, rng, n_iterations)
        # A last move can leave a community in pieces, and parting them only raises modularity.
        return largest_first(components(network.graph[:3], labels))


def check_clustering(algorithm: str, resolution: float, seed: int, n_iterations: int = 2) -> None:
    check_choice("algorithm", algorithm, ALGORITHMS)
    check_positive("resolution", resolution)
    check_whole("seed", seed, 0)
    if n_iterations != -1:
        check_whole("n_iterations, unless it is -1 for until stable,", n_iterations)


def leiden(
    graph: Any,
    resolution: float = 1.0,
    seed: int = 0,
    *,
    n_iterations: int = 2,
    engine: str = "scfast",
) -> Array:
    """Clusters that maximise modularity: int32 labels, largest first, each cluster connected.

    `graph` is a square matrix of weights, SciPy or CuPy. `n_iterations=-1` goes on until an
    iteration gains nothing. With the engine "scfast", threads do not change the labels.
    """
    return Communities(as_graph(graph)).find("leiden", resolution, seed, n_iterations, engine)


def louvain(graph: Any, resolution: float = 1.0, seed: int = 0, *, engine: str = "scfast") -> Array:
    """As `leiden`, with no refinement: faster, and often of a little less modularity."""
    return Communities(as_graph(graph)).find("louvain", resolution, seed, engine=engine)


def modularity(graph: Any, labels: Any, resolution: float = 1.0) -> float:
    """Of any labels, on weights rounded as for `leiden`."""
    check_positive("resolution", resolution)
    graph = as_graph(graph)
    labels = as_labels(labels, graph.data, graph.shape[0])
    if labels.n_missing:
        raise InputError(
            f"Modularity needs a label for every cell; {labels.n_missing:,} have none."
        )
    return Communities(graph).modularity(labels.codes, resolution)
