"""Mean expression of groups of cells with its standard error, robust to a few doublets."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from scfast.metrics.sparse_rows import row_totals
from scfast_kernels.jit import Array

RATE_SCALE = 1e4  # a rate is a count per this many of the cell's counts
# A cell's rate is capped at a multiple of its group's typical rate, plus a few counts.
_MAX_RATE_RATIO = 6
_MAX_EXTRA_COUNTS = 3
_PRIOR_DISPERSION = 0.6  # of a negative binomial, which counts as one more cell in a variance

# Yields chunks of cells: their codes (cells, groupings), with -1 for none, and their counts.
ChunkReader = Callable[[], Iterable[tuple[Array, csr_matrix]]]


class Profiles(NamedTuple):
    rates: Array  # (groups, genes)
    errors: Array  # (groups, genes), the standard errors of the rates
    resolutions: Array  # (groups, 1), the rate that one count in the group adds

    def select_genes(self, columns: Array) -> "Profiles":
        return Profiles(self.rates[:, columns], self.errors[:, columns], self.resolutions)


def _add_to_groups(total: Array, counts: csr_matrix, codes: Array, values: Array) -> None:
    """Add `values`, which stand for the entries of `counts`, to the rows `codes` of `total`."""
    rows = np.flatnonzero(codes >= 0)
    shape = len(total), len(codes)
    indicator = csr_matrix((np.ones(len(rows), np.float32), (codes[rows], rows)), shape)
    sums = (indicator @ csr_matrix((values, counts.indices, counts.indptr), counts.shape)).tocoo()
    total[sums.row, sums.col] += sums.data


def estimate_profiles(read_chunks: ChunkReader, group_sizes: Array, gene_count: int) -> Profiles:
    """In two passes. Each grouping has codes of its own, and every cell has a count."""
    sizes = group_sizes.astype(np.float32)[:, None]
    caps, rates, squares = np.zeros((3, len(sizes), gene_count), np.float32)
    resolutions = np.zeros(len(sizes))
    for is_first_pass in (True, False):
        for groupings, counts in read_chunks():
            cell_resolutions = (RATE_SCALE / row_totals(counts)).astype(np.float32)
            lengths = np.diff(counts.indptr)
            entry_resolutions = np.repeat(cell_resolutions, lengths)
            values = counts.data * entry_resolutions
            for codes in groupings.T:
                if is_first_pass:
                    _add_to_groups(caps, counts, codes, np.sqrt(values))
                    np.add.at(resolutions, codes[codes >= 0], cell_resolutions[codes >= 0])
                    continue
                limits = caps[np.repeat(codes, lengths), counts.indices]
                capped = np.minimum(values, limits + _MAX_EXTRA_COUNTS * entry_resolutions)
                _add_to_groups(rates, counts, codes, capped)
                _add_to_groups(squares, counts, codes, np.square(capped))
        if is_first_pass:
            caps[:] = _MAX_RATE_RATIO * np.square(caps / sizes)
    rates /= sizes
    resolutions = (resolutions[:, None] / np.square(sizes)).astype(np.float32)
    deviations = squares - sizes * np.square(rates)
    prior_variances = sizes * rates * resolutions + _PRIOR_DISPERSION * np.square(rates)
    variances = (deviations + prior_variances) / np.square(sizes)
    return Profiles(rates.copy(), np.sqrt(np.maximum(variances, rates * resolutions)), resolutions)
