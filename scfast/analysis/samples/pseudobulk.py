"""Sums of counts over the cells of each pseudobulk, in one streamed pass."""

from typing import NamedTuple

import numpy as np

from scfast.data.counts import View
from scfast_kernels.jit import Array

BYTES_PER_SUM = 8
BYTES_PER_DETECTION_COUNT = 4


class PseudobulkSums(NamedTuple):
    counts: Array  # (pseudobulks, genes)
    detection_counts: Array  # (groups, genes): the cells with a count


def sum_pseudobulks(view: View, pseudobulk_codes: Array, group_codes: Array) -> PseudobulkSums:
    """`pseudobulk_codes` has a code for each cell of `view`, `group_codes` for each pseudobulk."""
    gene_count = view.shape[1]
    counts = np.zeros((len(group_codes), gene_count))
    detection_counts = np.zeros((group_codes.max() + 1, gene_count), np.int32)
    for rows, chunk in view.chunks():
        codes = pseudobulk_codes[rows].astype(np.intp)
        for sums, row_codes, values in (
            (counts, codes, chunk.data.astype(float)),
            (detection_counts, group_codes[codes].astype(np.intp), np.int32(1)),
        ):
            flat_indices = np.repeat(row_codes * gene_count, np.diff(chunk.indptr))
            flat_indices += chunk.indices
            np.add.at(sums.reshape(-1), flat_indices, values)
    return PseudobulkSums(counts, detection_counts)
