"""Read random samples of cells from packed counts or from the inputs, a chunk at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_matrix

from scfast.data.counts import View
from scfast.data.packed import Packed, make_shuffled_indices
from scfast.data.tables import mask_first_rows
from scfast_kernels.jit import Array

Chunks = Iterator[tuple[Array, csr_matrix]]  # the input rows of some cells, and their counts


@dataclass(frozen=True)
class CellReader:
    """Both sources give the same samples, which are the first cells in the order of packing.

    A sample of a large group therefore lies in the first blocks of a store.
    """

    shuffled_rows: Array  # the input rows, in the order of packing
    gene_count: int
    read_cells: Callable[[Array], Chunks]  # takes a boolean mask by input row

    @classmethod
    def from_packed(cls, packed: Packed) -> "CellReader":
        def read_cells(mask: Array) -> Chunks:
            indices = np.flatnonzero(mask[packed.rows])
            start = 0
            for chunk in packed.chunks(indices):
                stop = start + chunk.shape[0]
                yield packed.rows[indices[start:stop]], chunk
                start = stop

        return cls(packed.rows, packed.n_genes, read_cells)

    @classmethod
    def from_view(cls, view: View) -> "CellReader":
        def read_cells(mask: Array) -> Chunks:
            rows = np.flatnonzero(mask)
            for span, chunk in replace(view, mask=mask).chunks():
                yield rows[span], chunk

        return cls(np.argsort(make_shuffled_indices(view.shape[0])), view.shape[1], read_cells)

    def sample_groups(self, codes: Array, sample_size: int) -> Array:
        """A mask of up to `sample_size` cells of each code but -1."""
        mask = np.zeros(len(codes), bool)
        mask[self.shuffled_rows] = mask_first_rows(codes[self.shuffled_rows], sample_size)
        return mask
