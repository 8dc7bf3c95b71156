"""Cells as sparse rows, less the mean of their batch. No dense copy of them is ever made."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from scfast.errors import InputError
from scfast.inputs import Labels, as_labels
from scfast.metrics.sparse_rows import SparseRows
from scfast_kernels.arrays import namespace, on_gpu, sparse_namespace
from scfast_kernels.groups import count_codes, csr_arrays, group_sums
from scfast_kernels.jit import Array
from scfast_kernels.products import add_product, row_dots

_QUERIES = 64  # at once on a CPU, whose cache they fit; a GPU takes 16 times as many
_COST_PER_ENTRY = 2.5  # of a sparse product, against one dimension of a dense distance
_ROUNDING = 1e-12  # a difference under this share of its terms is none


class GeneSpace:
    """Expression for `silhouette`, `calinski_harabasz` and `davies_bouldin`.

    Parameters
    ----------
    data
        A sparse matrix (SciPy or CuPy), a list of chunks of its rows, or the result of
        `open_counts`, which is read again for each pass.
    batches
        A label for each cell. Genes are centred within each batch, so that a clustering gains
        nothing by splitting batches apart.
    normalise
        Take the data as counts: scale each cell to the median library, and log1p.
    """

    def __init__(self, data: Any, batches: Any = None, *, normalise: bool = True) -> None:
        self._chunks = SparseRows(data, normalise)
        self.like, self.n_cells = self._chunks.libraries, len(self._chunks.libraries)
        self._xp = xp = namespace(self.like)
        self.query_cost = _COST_PER_ENTRY * (self._chunks.nnz + 20 * self.n_cells)
        labels = as_labels(xp.zeros(self.n_cells, "i") if batches is None else batches)
        labels = as_labels(labels, self.like, self.n_cells)
        if labels.n_missing:
            raise InputError(f"{labels.n_missing:,} cells have no batch. Fill those values in.")
        self._batches = labels.codes
        self._means = self._raw_sums(labels.codes, len(labels.names)) / labels.sizes[:, None]
        self._squares = self._dots(-2 * self._means, self._batches, 1)  # of each centred row
        self._squares += (self._means**2).sum(axis=1)[self._batches]

    def _raw_sums(self, codes: Array, n_groups: int) -> Array:
        return sum(group_sums(chunk, codes[rows], n_groups) for rows, chunk in self._chunks)

    def _dots(self, table: Array, codes: Array, own: float = 0) -> Array:
        parts = (row_dots(csr_arrays(c), table, codes[rows], own) for rows, c in self._chunks)
        return self._xp.concatenate(list(parts))

    def sums(self, codes: Array, n_groups: int) -> Array:
        n_batches = len(self._means)
        pairs = codes.astype(np.int64) * n_batches + self._batches
        counts = count_codes(pairs, n_groups * n_batches).astype(float)
        raw = self._raw_sums(codes, n_groups)
        sums = raw - counts.reshape(n_groups, n_batches) @ self._means
        return self._xp.where(abs(sums) > _ROUNDING * abs(raw), sums, 0)

    def squares_to(self, centres: Array, codes: Array) -> Array:
        fixed = (centres**2).sum(axis=1)[:, None] + 2 * centres @ self._means.T
        squares = self._squares - 2 * self._dots(centres, codes) + fixed[codes, self._batches]
        terms = self._squares + (self._means**2).sum(axis=1)[self._batches]
        return self._xp.where(squares > _ROUNDING * terms, squares, 0)

    def _distances(self, rows: Array) -> Iterator[tuple[slice, slice, Array]]:
        """Blocks of distances: which cells, to which of `rows`."""
        xp, sparse = self._xp, sparse_namespace(self.like)
        parts = [c[rows[(rows >= r.start) & (rows < r.stop)] - r.start] for r, c in self._chunks]
        queries, step = sparse.vstack(parts, format="csr"), _QUERIES * (16 if on_gpu(rows) else 1)
        means, squares = csr_arrays(sparse.csr_matrix(self._means)), self._squares.astype("f")
        for cells, chunk in self._chunks:
            csr = csr_arrays(chunk)
            for first in range(0, len(rows), step):
                some = slice(first, min(first + step, len(rows)))
                centred = queries[some].toarray() - self._means[self._batches[rows[some]]]
                panel = xp.ascontiguousarray(centred.T, np.float32)
                by_batch = xp.tile(squares[rows[some]], (len(self._means), 1))
                add_product(by_batch, 1, means, panel, 2)
                block = by_batch[self._batches[cells]]
                add_product(block, 1, csr, panel, -2)
                block += squares[cells, None]
                own = xp.flatnonzero((rows[some] >= cells.start) & (rows[some] < cells.stop))
                block[rows[some][own] - cells.start, own] = 0
                yield cells, some, xp.sqrt(xp.maximum(block, 0, out=block), out=block)

    def mean_distances(self, each: Sequence[Labels], rows: Array) -> list[tuple[Array, Array]]:
        xp, results = self._xp, []
        totals = [xp.zeros((len(labels.names) + 1, len(rows))) for labels in each]
        for cells, some, block in self._distances(rows):
            for labels, total in zip(each, totals, strict=True):
                total[:, some] += group_sums(block, labels.codes[cells], len(total))
        for labels, total in zip(each, totals, strict=True):
            own, means = (labels.codes[rows], xp.arange(len(rows))), total[:-1]
            inside = means[own] / xp.maximum(labels.sizes[own[0]] - 1, 1)
            means[own] = np.inf
            results.append((inside, (means / labels.sizes[:, None]).min(axis=0)))
        return results
