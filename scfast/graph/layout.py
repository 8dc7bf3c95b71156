"""UMAP's layout, from coarse to fine.

Neighbours are merged level by level. The coarsest graph is laid out first, and each layout starts
the next. That gives the overall shape that a spectral start would, at a fraction of its cost, and
needs no special case for a graph in pieces.
"""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from scfast.errors import InputError, check_positive, check_whole
from scfast.graph import rapids
from scfast.graph.checks import as_graph, as_neighbors
from scfast.graph.network import Network
from scfast.inputs import as_points
from scfast_kernels.arrays import beside, to_host
from scfast_kernels.groups import count_codes, group_sums
from scfast_kernels.jit import Array
from scfast_kernels.launch import import_kernels
from scfast_kernels.portable.layout import CERTAIN, NEGATIVE_SAMPLES, Epochs, Forces

_COARSEST, _COARSE_EPOCHS = 30, 150
_COARSE_EDGES = 5  # that act on a merged vertex in an epoch, as on a cell with 15 neighbours
_NEGATIVE_SAMPLES_PER_EDGE, _JITTER, _FIRST_WIDTH = 5, 0.1, 10


def fit_curve(min_dist: float, spread: float) -> tuple[float, float]:
    """a and b, so that 1 / (1 + a d^2b) is near 1 up to min_dist and then decays."""
    from scipy.optimize import curve_fit  # slow to import

    check_positive("spread", spread)
    if not isinstance(min_dist, Real) or not 0 <= float(min_dist) <= spread:
        raise InputError(f"min_dist must be from 0 to the spread, {spread}, not {min_dist}.")
    d = np.linspace(0, 3, 300)
    wanted = np.exp(-np.maximum(d - min_dist / spread, 0))
    (a, b), _ = curve_fit(lambda d, a, b: 1 / (1 + a * d ** (2 * b)), d, wanted)
    return float(a / spread ** (2 * b)), float(b)


@dataclass(frozen=True)
class Layout:
    a: float
    b: float
    n_components: int
    rng: np.random.Generator

    def _noise(self, network: Network, width: float) -> Array:
        noise = np.zeros((network.n, 3), np.float32)
        noise[:, : self.n_components] = self.rng.random((network.n, self.n_components)) - 0.5
        return network.xp.asarray(noise * np.float32(width))

    def _descend(self, network: Network, scales: Array, initial: Array, epoch_count: int) -> Array:
        order = np.resize(self.rng.permutation(network.n), network.n + NEGATIVE_SAMPLES)
        keys = self.rng.integers(2**32, size=epoch_count)
        rates = 1 - np.arange(epoch_count) / epoch_count
        arrays = keys, rates.astype(np.float32), order.astype(np.uint32)
        epochs = Epochs(*map(network.xp.asarray, arrays))
        forces = Forces(*map(np.float32, (self.a, self.b, _NEGATIVE_SAMPLES_PER_EDGE)))
        kernels = import_kernels("layout", initial)
        arguments = network.graph, network.max_degree, scales, initial, forces, epochs
        return kernels.optimize_layout(*arguments)

    def _first(self, network: Network, points: Array) -> Array:
        """The principal components of the points, if there are any."""
        if points is None:
            return self._noise(network, _FIRST_WIDTH)
        points = to_host(points)  # there are few, and loading cuSOLVER takes longer than the layout
        centred = points - points.mean(axis=0)
        axes = np.linalg.svd(centred, full_matrices=False)[2][: self.n_components]
        flat, positions = centred @ axes.T, self._noise(network, _JITTER)
        flat *= _FIRST_WIDTH / (float(flat.max() - flat.min()) or 1)
        positions[:, : len(axes)] += network.xp.asarray(flat.astype(np.float32))
        return positions

    def _start(self, network: Network, points: Array) -> Array:
        xp = network.xp
        parts = network.refine(network.partition(xp.zeros(network.n, np.uint32)), 0.0, self.rng)
        if network.n <= _COARSEST:
            return self._first(network, points)
        coarse, codes = network.merge(parts)
        if coarse is network:
            return self._first(network, points)
        if points is not None:
            points = group_sums(points, codes, coarse.n) / count_codes(codes, coarse.n)[:, None]
        scales = (_COARSE_EDGES * CERTAIN / xp.maximum(coarse.degrees(), 1)).astype(np.float32)
        placed = self._descend(coarse, scales, self._start(coarse, points), _COARSE_EPOCHS)
        return placed[codes] + self._noise(network, _JITTER)

    def run(self, graph: Array, epochs: int, points: Array = None) -> Array:
        network = Network.of(graph)
        largest = int(network.graph.weights.max()) if graph.nnz else 1
        scales = network.xp.full(network.n, CERTAIN / largest, np.float32)
        positions = self._descend(network, scales, self._start(network, points), epochs)
        return positions[:, : self.n_components].copy()


def umap(
    graph: Any,
    *,
    z: Any = None,
    n_components: int = 2,
    min_dist: float = 0.5,
    spread: float = 1.0,
    epochs: int | None = None,
    seed: int = 0,
    engine: str = "scfast",
    neighbors: tuple[Any, Any] | None = None,
) -> Array:
    """A UMAP of the graph: (cells, n_components) float32. The defaults are scanpy's.

    `z`, the embedding that the graph came from, puts parts that no edge joins near their like.
    The engine "rapids" needs it, and the `neighbors` from `knn`.
    """
    graph, (a, b) = as_graph(graph), fit_curve(min_dist, spread)
    n, points = graph.shape[0], None if z is None else beside(as_points(z).values, graph)
    epochs = (500 if n <= 10_000 else 200) if epochs is None else epochs
    check_whole("epochs", epochs)
    check_whole("seed", seed, 0)
    if n_components not in (1, 2, 3):
        raise InputError(f"n_components must be 1, 2 or 3, not {n_components!r}.")
    if points is not None and len(points) != n:
        raise InputError(f"The graph has {n:,} cells and the embedding {len(points):,}.")
    if not rapids.chosen(engine):
        layout = Layout(a, b, int(n_components), np.random.default_rng(seed))
        return layout.run(graph, int(epochs), points)
    if points is None or neighbors is None:
        raise InputError("The engine rapids lays out z and its neighbors, so give both.")
    options = {"n_components": n_components, "n_epochs": epochs, "a": a, "b": b}
    return rapids.layout(points, as_neighbors(*neighbors), seed, **options)
