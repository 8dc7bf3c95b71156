"""A neighbour search for `sc.pp.neighbors(transformer=...)`."""

from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_matrix

from scfast.errors import InputError, check_whole, listing
from scfast.graph.neighbors import knn, query
from scfast.inputs import as_matrix
from scfast_kernels.arrays import to_host
from scfast_kernels.jit import Array


def distance_matrix(indices: Array, distances: Array, n_columns: int) -> csr_matrix:
    """Rows stay in order of distance and keep their zeros, as scanpy expects."""
    n, k = indices.shape
    arrays = to_host(distances).ravel(), to_host(indices).ravel(), np.arange(n + 1) * k
    return csr_matrix(arrays, shape=(n, n_columns))


@dataclass
class NeighborsTransformer:
    """As scikit-learn's `KNeighborsTransformer`: a row has `n_neighbors` + 1 distances.

    scanpy keeps the first `n_neighbors`, so that number counts the cell, as it does elsewhere.
    The other arguments are those of `knn`. After `fit_transform`, `recall_` is the search's.
    """

    n_neighbors: int = 15
    metric: str = "euclidean"
    mode: str = "auto"
    seed: int = 0
    engine: str = "scfast"

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return asdict(self)

    def set_params(self, **params: Any) -> Self:
        if unknown := params.keys() - asdict(self).keys():
            raise InputError(f"The parameters are {listing(asdict(self))}, not {listing(unknown)}.")
        vars(self).update(params)
        return self

    def fit(self, x: Any, y: Any = None) -> Self:
        self.reference_ = as_matrix(x)
        return self

    def _width(self) -> int:
        check_whole("n_neighbors", self.n_neighbors)
        return int(self.n_neighbors) + int(len(self.reference_) > self.n_neighbors)

    def transform(self, x: Any) -> csr_matrix:
        """Exact distances from new cells to the fitted ones."""
        if not hasattr(self, "reference_"):
            raise InputError("Call fit before transform.")
        found = query(self.reference_, x, self._width(), metric=self.metric)
        return distance_matrix(found[0], found[1], len(self.reference_))

    def fit_transform(self, x: Any, y: Any = None) -> csr_matrix:
        options: dict[str, Any] = {"mode": self.mode, "seed": self.seed, "engine": self.engine}
        found = knn(x, self.fit(x)._width(), metric=self.metric, **options)
        self.recall_ = found.recall
        return distance_matrix(found[0], found[1], len(x))
