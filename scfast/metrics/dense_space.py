"""Cells as rows of a dense matrix, for the scores of `separation`."""

from collections.abc import Sequence
from typing import Any

from scfast.inputs import Labels, as_points, centred
from scfast_kernels import distances
from scfast_kernels.groups import group_sums, squares_to
from scfast_kernels.jit import Array


class DenseSpace:
    def __init__(self, x: Any) -> None:
        # Centred, so that cluster means keep their digits in float32.
        self.like = self._x = centred(as_points(x).values)
        self.n_cells = len(self._x)
        self.query_cost = float(self._x.size)

    def sums(self, codes: Array, n_groups: int) -> Array:
        return group_sums(self._x, codes, n_groups)

    def squares_to(self, centres: Array, codes: Array) -> Array:
        return squares_to(self._x, centres, codes)

    def _mean_distances(self, labels: Labels, rows: Array) -> tuple[Array, Array]:
        x, codes, count = self._x, labels.codes, len(labels.names)
        queries, asked = x[rows], codes[rows]
        if labels.n_missing:
            x, codes = x[codes < count], codes[codes < count]
        means = group_sums(x, codes, count) / labels.sizes[:, None]
        squares = squares_to(x, means, codes)[:, None]
        variances = group_sums(squares, codes, count)[:, 0] / labels.sizes
        data = distances.make_blocks(x, codes, count)
        blocks = data if len(rows) == len(x) else distances.make_blocks(queries, asked, count)
        return distances.mean_distances(queries, blocks, data, means, variances, labels.sizes)

    def mean_distances(self, each: Sequence[Labels], rows: Array) -> list[tuple[Array, Array]]:
        return [self._mean_distances(labels, rows) for labels in each]
