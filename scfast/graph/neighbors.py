"""Nearest neighbours: exact, or approximate with a measured recall."""

import math
from typing import Any, Self

import numpy as np

from scfast.errors import InputError, check_choice, check_whole
from scfast.graph import rapids
from scfast.graph.index import Index
from scfast.inputs import Points, as_matrix, as_points
from scfast_kernels.arrays import namespace, on_gpu
from scfast_kernels.jit import Array
from scfast_kernels.portable.blocks import put_self_first

METRICS, MODES = ("euclidean", "cosine"), ("auto", "exact", "approximate")
LEAST_RECALL = 0.99
_AIMED_RECALL, _PROBES = 0.994, 1000
_STRETCHES = np.geomspace(4, 1.1, 14).tolist()
# "auto" stays exact up to these: dimensions, and values read (about ten core-seconds).
_FEW_DIMENSIONS, _AFFORDABLE = 16, 4e11
_WORTHWHILE = 0.75  # the share of the exact work that approximation must get under


class Neighbors(tuple[Array, Array]):
    """`indices, distances`, with a `recall`: 1 if `exact`, and else measured on a sample."""

    recall: float
    exact: bool

    def __new__(cls, pair: tuple[Array, Array], recall: float | None = None) -> Self:
        self = super().__new__(cls, pair)
        self.exact, self.recall = recall is None, 1.0 if recall is None else recall
        return self

    def nearest(self, k: int) -> tuple[Array, Array]:
        """The first k columns, so that one search serves every smaller k."""
        xp = namespace(self[0])
        return xp.ascontiguousarray(self[0][:, :k]), xp.ascontiguousarray(self[1][:, :k])


def _directions(z: Any) -> Array:
    """Unit vectors. Those of no length get an axis of their own, at distance 1 from the rest."""
    x = as_matrix(z).astype(float)
    xp, largest = namespace(x), abs(x).max(axis=1, keepdims=True)
    x = xp.concatenate([x, (largest == 0).astype(float)], axis=1) if not largest.all() else x
    x /= xp.where(largest == 0, 1, largest)
    return x / xp.linalg.norm(x, axis=1, keepdims=True)


class _Probe:
    """A sample of cells, and their exact neighbours."""

    def __init__(self, index: Index, k: int, rng: np.random.Generator) -> None:
        points, n = index.points, len(index.points)
        rows = namespace(points).asarray(rng.choice(n, min(_PROBES, n), replace=False))
        self._index, self._k, self._cells = index, k, points[rows]
        self.exact = index.search(k, queries=self._cells)

    def measure(self, stretch: float) -> tuple[float, float, float]:
        """The recall, with ties as found; its standard error; the share of the exact work."""
        found = self._index.search(self._k, stretch, self._cells)
        hits = (found.squares[:, 1:] <= self.exact.squares[:, -1:]).mean(axis=1)
        error = float(hits.std()) / math.sqrt(len(hits))
        return float(hits.mean()), error, float(found.work / self.exact.work)


def _tune(
    index: Index, k: int, always: bool, rng: np.random.Generator
) -> tuple[float, float | None]:
    """The stretch to search with, chosen on one sample of cells, and its recall on another."""
    probe = _Probe(index, k, rng)
    if always or probe.exact.work * len(index.points) > _AFFORDABLE:
        for stretch in _STRETCHES:
            recall, _, work = probe.measure(stretch)
            if work > _WORTHWHILE and not always:
                break
            if recall >= _AIMED_RECALL:
                recall, error, _ = _Probe(index, k, rng).measure(stretch)
                if recall - 3 * error >= LEAST_RECALL:
                    return stretch, recall
    return 1, None


def _distances(squares: Array, unit: float, metric: str) -> Array:
    xp = namespace(squares)
    lengths = xp.sqrt(squares) * np.float32(unit)
    return lengths * lengths / np.float32(2) if metric == "cosine" else lengths


def prepare_points(z: Any, metric: str) -> Points:
    """Validated points whose Euclidean distances have the order of those of `z` under `metric`."""
    return as_points(_directions(z) if metric == "cosine" else z)


def _prepare(z: Any, k: int, metric: str) -> tuple[Array, float, int]:
    check_choice("metric", metric, METRICS)
    check_whole("The number of neighbours", k)
    points = prepare_points(z, metric)
    return points.values, points.unit, int(k)  # a narrow NumPy integer would overflow


def _check_enough(n_cells: int, k: int) -> None:
    if n_cells < k:
        raise InputError(
            f"{k:,} neighbours, the cell included, need as many cells, but there are {n_cells:,}. "
            "Ask for fewer."
        )


def knn(
    z: Any,
    k: int = 15,
    *,
    metric: str = "euclidean",
    mode: str = "auto",
    seed: int = 0,
    engine: str = "scfast",
) -> Neighbors:
    """Each cell's k nearest cells: itself first, then by distance, then by index.

    Parameters
    ----------
    z
        (cells, dimensions), NumPy or CuPy.
    metric
        "euclidean" or "cosine".
    mode
        "exact", "approximate", or "auto": exact unless that is slow, which takes a CPU, more than
        16 dimensions and many cells. An approximate search has a recall of at least 0.99.
    seed
        Changes only an approximate result.
    engine
        "scfast", or "rapids" for cuML's brute-force search.

    Returns
    -------
    int32 `indices` and float32 `distances`, both (cells, k). The pair has `.recall` and `.exact`.
    """
    check_choice("mode", mode, MODES)
    check_whole("seed", seed, 0)
    x, unit, k = _prepare(z, k, metric)
    _check_enough(len(x), k)
    recall = None
    if rapids.chosen(engine):
        indices, squares = rapids.search(x, k)
    else:
        rng, heavy = np.random.default_rng(seed), len(x) * x.size > _AFFORDABLE
        slow = mode == "auto" and heavy and x.shape[1] > _FEW_DIMENSIONS and not on_gpu(x)
        index, always = Index(x, rng), mode == "approximate"
        stretch, recall = _tune(index, k, always, rng) if (slow or always) and k > 1 else (1, None)
        indices, squares, _ = index.search(k, stretch)
    put_self_first(len(x), indices, squares)
    return Neighbors((indices, _distances(squares, unit, metric)), recall)


def query(reference: Any, queries: Any, k: int = 15, *, metric: str = "euclidean") -> Neighbors:
    """The exact k nearest cells of `reference` to each of `queries`."""
    reference, queries = as_matrix(reference), as_matrix(queries, "The query")
    if reference.shape[1] != queries.shape[1]:
        raise InputError(
            f"The query has {queries.shape[1]} dimensions and the reference {reference.shape[1]}."
        )
    x, unit, k = _prepare(namespace(reference).concatenate([reference, queries]), k, metric)
    _check_enough(len(reference), k)
    found = Index(x[: len(reference)], np.random.default_rng(0)).search(k, 1, x[len(reference) :])
    return Neighbors((found.indices, _distances(found.squares, unit, metric)))
