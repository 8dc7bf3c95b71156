"""Rank genes by `seurat_v3` (Stuart et al. 2019), from one pass over the cells.

The method clips each gene at a ceiling that is known only once the pass is over. That ceiling is
about the root of the gene's sum, or more, so the few values that could pass it are kept aside.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix
from skmisc.loess import loess

from scfast_kernels.cpu.moments import OUTLIER, SQUARES, SUM, add_moments
from scfast_kernels.jit import Array

MOST_GROUPS = 256  # each takes a loess fit and a row of the table
_LEAST_CELLS = 20  # a smaller batch says too little about variance to rank genes alone
_LEAST_MEANS = 30  # distinct gene means, for a local fit
_FIRST_PRUNING = 1 << 21  # outliers


def group_batches(batches: Array) -> NDArray[np.int16]:
    """Each cell's group, or -1, as it is for a batch of -1.

    Small batches go together, and with the next smallest if still too few. Of too many groups,
    some are taken at even steps of size.
    """
    sizes = np.bincount(batches[batches >= 0])
    order = np.argsort(sizes, kind="stable")
    pooled = int((sizes < _LEAST_CELLS).sum())
    if sizes[order[:pooled]].sum() < _LEAST_CELLS:
        pooled += 1
    groups = np.arange(sizes.size)
    groups[order[:pooled]] = order[0]
    names = groups[order[max(pooled - 1, 0) :]]
    steps = np.linspace(0, names.size - 1, min(names.size, MOST_GROUPS)).round().astype(int)
    numbers = np.full(sizes.size, -1, np.int16)
    numbers[np.sort(names[steps])] = np.arange(steps.size)
    return np.asarray(np.append(numbers[groups], np.int16(-1))[batches])


def _trend(x: NDArray[np.float64], y: NDArray[np.float64]) -> Any:
    """Log variance as a smooth function of log mean."""
    distinct = np.unique(x).size
    if distinct >= _LEAST_MEANS:
        for span in (0.3, 0.6, 1.0):  # where many genes share one mean, a narrow fit is singular
            fit = loess(x, y, span=span, degree=2)
            try:
                fit.fit()
            except ValueError:
                continue
            return fit.outputs.fitted_values.copy()
    powers = np.vander(x, min(distinct, 2))
    return powers @ np.linalg.lstsq(powers, y)[0]


class Moments:
    def __init__(self, n_groups: int, n_genes: int) -> None:
        self._table, self._sizes = np.zeros((n_groups, n_genes, 2)), np.zeros(n_groups, np.int64)
        self._places, self._values = list[Array](), list[Array]()
        self._n_outliers, self._most_outliers = 0, _FIRST_PRUNING
        self.n_cells = np.zeros(n_genes, np.int64)  # in which each gene was counted

    def add(self, chunk: csr_matrix, groups: NDArray[np.int16]) -> None:
        places, values = np.empty(chunk.nnz, np.int64), np.empty(chunk.nnz)
        csr = chunk.indptr, chunk.indices, chunk.data
        used = add_moments(csr, groups, self._table, self.n_cells, (places, values))
        self._sizes += np.bincount(groups[groups >= 0], minlength=self._sizes.size)
        self._places.append(places[:used].copy())
        self._values.append(values[:used].copy())
        self._n_outliers += used
        if self._n_outliers > self._most_outliers:
            self._prune()

    def merge(self, other: "Moments") -> None:
        """Add other cells' moments. An outlier of the total is an outlier of its partial sum."""
        self._table += other._table
        self._sizes += other._sizes
        self.n_cells += other.n_cells
        self._places += other._places
        self._values += other._values

    def _prune(self) -> None:
        """As sums grow, most values stop being outliers."""
        places, values = np.concatenate(self._places), np.concatenate(self._values)
        still = values**2 > OUTLIER * self._table.reshape(-1, 2)[places, SUM]
        self._places, self._values = [places[still]], [values[still]]
        self._n_outliers = int(still.sum())
        self._most_outliers = 2 * self._n_outliers + _FIRST_PRUNING

    def _normalised_variance(self, group: int, eligible: Array) -> NDArray[np.float64]:
        """The variance of each gene's clipped, standardised counts."""
        n, n_genes = int(self._sizes[group]), eligible.size
        sums, squares = self._table[group, :, SUM], self._table[group, :, SQUARES]
        means, freedom, expected = sums / n, max(n - 1, 1), np.ones(n_genes)
        variances = (squares - sums * means) / freedom
        if (varies := eligible & (variances > 0)).any():
            expected[varies] = 10 ** _trend(np.log10(means[varies]), np.log10(variances[varies]))
        ceilings = np.maximum(np.sqrt(expected * n) + means, np.sqrt(OUTLIER * sums))
        own = self._places[0] // n_genes == group
        genes, values = self._places[0][own] % n_genes, self._values[0][own]
        over = values > ceilings[genes]
        clipped, lost, lost_squares = (
            np.bincount(genes[over], values[over] ** power, n_genes) for power in range(3)
        )
        sums = sums - lost + clipped * ceilings
        squares = squares - lost_squares + clipped * ceilings**2
        return np.asarray((n * means**2 + squares - 2 * sums * means) / (freedom * expected))

    def choose(self, n_top: int, eligible: NDArray[np.bool_]) -> NDArray[np.intp]:
        """Columns in input order. Across groups, genes go by median rank, then by frequency."""
        columns = np.flatnonzero(eligible)
        if n_top >= columns.size:
            return columns
        self._prune()
        groups = np.flatnonzero(self._sizes >= self._sizes.max().clip(1, _LEAST_CELLS))
        ranks = np.full((max(groups.size, 1), columns.size), np.inf, np.float32)
        for group, out in zip(groups.tolist(), ranks, strict=False):
            # Rare genes tie exactly. NumPy's default sort breaks those ties as it does for scanpy.
            order = np.argsort(-self._normalised_variance(group, eligible)[columns])
            out[order[:n_top]] = np.arange(n_top)
        ranks.sort(axis=0)
        times, each = np.isfinite(ranks).sum(axis=0), np.arange(columns.size)
        median = ranks[(times - 1) // 2, each] + ranks[times // 2, each]
        return np.sort(columns[np.lexsort((-times, median))[:n_top]])
