"""Recognise the reference's own cells in a query, by a hash of their counts."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from scfast_kernels.jit import Array


def hash_rows(counts: csr_matrix) -> Array:
    """64 bits for each row. Models store them, so this function must not change."""
    gene_keys = np.random.PCG64(0).random_raw(counts.shape[1])  # NumPy keeps this stream stable
    bits = counts.data.astype(np.float32, copy=False).view(np.uint32)
    terms = gene_keys[counts.indices] * (bits | 1) * (counts.data != 0)
    return np.diff(np.append(np.uint64(0), np.cumsum(terms))[counts.indptr])


class Fingerprints(NamedTuple):
    hashes: Array  # sorted
    codes: Array  # their labels

    @classmethod
    def from_chunks(cls, chunks: Iterable[csr_matrix], codes: Array) -> "Fingerprints":
        hashes = np.concatenate([hash_rows(chunk) for chunk in chunks])
        hashes, first_rows = np.unique(hashes, return_index=True)
        return cls(hashes, codes[first_rows])

    def find_labels(self, hashes: Array) -> Array:
        """The code of the reference cell that has each hash, or -1."""
        indices = np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)
        return np.where(self.hashes[indices] == hashes, self.codes[indices], -1)
