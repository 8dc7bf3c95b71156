"""Sums over each group's cells, from which a gene's overdispersion among them is estimated."""

import numpy as np
from scipy.sparse import csr_matrix

from scfast.analysis.contrasts import Contrasts
from scfast.analysis.rate_ratios import compute_residual_squares
from scfast_kernels.groups import group_sums
from scfast_kernels.jit import Array


def add_by_code(sums: Array, codes: Array, values: Array) -> None:
    """Add each row of dense or CSR `values` to the row of `sums` that its code names."""
    present_codes, local_codes = np.unique(codes, return_inverse=True)
    sums[present_codes] += group_sums(values, local_codes, present_codes.size)


class CellSums:
    """Arrays are (groups, genes), or (groups, 1) for those of library sizes."""

    def __init__(self, group_count: int, gene_count: int) -> None:
        self._gene_sums = np.zeros((4, group_count, gene_count))
        self.totals, self._squares, self._products, self.detection_counts = self._gene_sums
        self.libraries, self._library_squares = np.zeros((2, group_count, 1))

    def add_chunk(self, codes: Array, chunk: csr_matrix) -> None:
        counts = chunk.data
        libraries = chunk @ np.ones(chunk.shape[1])
        products = counts * np.repeat(libraries.astype(counts.dtype), np.diff(chunk.indptr))
        terms = counts, counts * counts, products, np.ones_like(counts)
        for sums, values in zip(self._gene_sums, terms, strict=True):
            add_by_code(sums, codes, csr_matrix((values, chunk.indices, chunk.indptr), chunk.shape))
        self.libraries[:, 0] += np.bincount(codes, libraries, len(self.libraries))
        self._library_squares[:, 0] += np.bincount(codes, libraries**2, len(self.libraries))

    def compute_group_variances(self) -> Array:
        """Of each group's totals."""
        second_moments = self._squares, self._products, self._library_squares
        return compute_residual_squares(self.totals, self.libraries, *second_moments)

    def compute_side_variances(self, contrasts: Contrasts, weights: Array) -> list[Array]:
        """Of the totals on each side of each comparison, with (groups, 1) `weights`."""
        first_moments = self.totals, self.libraries
        second_moments = self._squares, self._products, self._library_squares
        sides = [contrasts.sides(weights * sums) for sums in first_moments]
        sides += [contrasts.sides(weights**2 * sums) for sums in second_moments]
        return [compute_residual_squares(*moments) for moments in zip(*sides, strict=True)]
