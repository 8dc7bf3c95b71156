"""Agreement between two labellings. Cells that either leaves unlabelled do not count."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln

from scfast.inputs import as_labels
from scfast.metrics.score import Score, left_out, undefined
from scfast_kernels.arrays import namespace, on_gpu, to_host
from scfast_kernels.cpu.chance import expected_information
from scfast_kernels.groups import count_codes
from scfast_kernels.jit import Array

_NO_CELLS = "no cell has both labels"


class _Table(NamedTuple):
    """The counts of a contingency table and of its margins, without their zeros."""

    cells: Array
    rows: Array
    columns: Array
    note: str

    @property
    def n(self) -> int:
        return int(self.cells.sum())

    @property
    def identical(self) -> bool:
        return len(self.cells) == len(self.rows) == len(self.columns)


def _count_distinct(codes: Array, limit: int) -> Array:
    """On the host: a row of the distinct codes, all under `limit`, and a row of their counts."""
    xp = namespace(codes)
    if limit > len(codes):
        return to_host(xp.stack(xp.unique(codes, return_counts=True)))
    counts = count_codes(codes, limit)
    distinct = xp.flatnonzero(counts)
    return to_host(xp.stack([distinct, counts[distinct]]))


def _sum_margin(codes: Array, counts: Array) -> Array:
    totals = np.bincount(codes, counts).astype(np.int64)
    return totals[totals > 0]


def _table(first: Any, second: Any) -> _Table:
    a = as_labels(first, second if on_gpu(second) else None)
    b = as_labels(second, a.codes, len(a.codes))
    height = len(a.names)
    width = len(b.names)
    pairs = a.codes.astype(np.int64) * (width + 1) + b.codes  # each last code is for no label
    distinct, counts = _count_distinct(pairs, (height + 1) * (width + 1))
    rows, columns = np.divmod(distinct, width + 1)
    is_known = (rows < height) & (columns < width)
    cells = counts[is_known]
    row_totals = _sum_margin(rows[is_known], cells)
    column_totals = _sum_margin(columns[is_known], cells)
    return _Table(cells, row_totals, column_totals, left_out(int(counts[~is_known].sum())))


def _pairs(counts: Array) -> int:
    return int((counts * (counts - 1) // 2).sum())


def _entropy(counts: Array) -> float:
    shares = counts / counts.sum()
    return float(-(shares * np.log(shares)).sum())


def ari(a: Any, b: Any) -> Score:
    """The adjusted Rand index."""
    table = _table(a, b)
    if not table.n or table.identical:
        return Score(1, table.note) if table.n else undefined(_NO_CELLS)
    # Products of these overflow 64 bits from about 100,000 cells, so they are Python integers.
    both, rows, columns, total = *map(_pairs, table[:3]), math.comb(table.n, 2)
    excess, most = both * total - rows * columns, (rows + columns) * total - 2 * rows * columns
    return Score(2 * excess / most, table.note)


def _information(a: Any, b: Any, adjusted: bool) -> Score:
    table = _table(a, b)
    if not table.n or table.identical:
        return Score(1, table.note) if table.n else undefined(_NO_CELLS)
    if min(len(table.rows), len(table.columns)) == 1:
        return Score(0, table.note)
    mean = (_entropy(table.rows) + _entropy(table.columns)) / 2
    shared, chance = max(2 * mean - _entropy(table.cells), 0), 0.0
    if adjusted:
        rows, columns = (np.unique(margin, return_counts=True) for margin in table[1:3])
        chance = expected_information(rows, columns, gammaln(np.arange(table.n + 1) + 1.0))
    return Score((shared - chance) / (mean - chance), table.note)


def nmi(a: Any, b: Any) -> Score:
    """Mutual information over the mean of the two entropies."""
    return _information(a, b, False)


def ami(a: Any, b: Any) -> Score:
    """As `nmi`, adjusted for chance."""
    return _information(a, b, True)
