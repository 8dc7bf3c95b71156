"""The counts of a model's genes with the cells shuffled once, in memory or on disk.

A block of neighbouring cells is then a random sample, however the input was sorted. Training takes
whole blocks in random order, which a disk reads quickly, and it takes them in that same order from
memory. So where the counts are kept never changes a model.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from isal.isal_zlib import crc32, crc32_combine
from scipy.sparse import csr_matrix

from scfast.data.ahead import ahead
from scfast.data.buffers import aligned
from scfast.data.disk import Scratch
from scfast.data.rows import Room, Rows, cut
from scfast.data.sorter import Sorter
from scfast_kernels.groups import offsets_of
from scfast_kernels.jit import Array
from scfast_kernels.launch import n_threads

BLOCK_VALUES, WINDOW_VALUES = 1 << 18, 1 << 23  # on average
_BLOCK_CELLS, WINDOW_CELLS = 1 << 11, 1 << 16  # at most


@dataclass(frozen=True)
class Packed:
    """A cell's place is its position here, and its row is its position in the input."""

    rows: Array  # of each place
    indptr: Array
    n_genes: int
    block: int  # cells
    digest: str  # of the counts
    read: Callable[[int, int], Rows]  # between two places, which start blocks or end the data
    expect: Callable[[int, int], None] | None = None  # says that such a read will come
    in_memory: Rows | None = None
    # A faster `fill_blocks`. It returns False for other dtypes than `types`, or after a bad read.
    try_read_blocks: Callable[[Array, Rows], bool] | None = None

    def __len__(self) -> int:
        return int(self.rows.size)

    @property
    def n_values(self) -> int:
        return int(self.indptr[-1])

    def lengths(self, places: Array) -> Array:
        return self.indptr[places + 1] - self.indptr[places]

    @cached_property
    def empty(self) -> Array:
        """By row: whether a cell has no counts."""
        empty = np.empty(len(self), bool)
        empty[self.rows] = self.indptr[1:] == self.indptr[:-1]
        return empty

    def libraries(self) -> Array:
        """By row: each cell's total."""
        totals, ones = np.empty(len(self), np.float32), np.ones(self.n_genes, np.float32)

        def sum_span(span: tuple[int, int]) -> None:
            totals[self.rows[slice(*span)]] = self.read(*span).matrix(self.n_genes) @ ones

        # A span on disk takes memory while it is summed, and a span in memory takes none.
        list(ahead(sum_span, self.spans(), 2 if self.in_memory is None else n_threads()))
        return totals

    def room(self, places: Array, n_rows: int | None = None) -> Room:
        """For a window of these cells: by default, of as many as suit their size.

        The values are Bernstein's bound on a random sample, which fails with a chance of exp(-40).
        """
        lengths = self.lengths(places).astype(np.int32)
        mean, longest = max(lengths.mean(), 1), int(lengths.max())
        n = n_rows or int(min(max(WINDOW_VALUES // mean, 1), WINDOW_CELLS, places.size))
        spread = np.sqrt(n) * lengths.std(dtype=np.float32)
        return Room(n, int(min(n * mean + 9 * spread + 27 * longest, n * longest)) + 1)

    @cached_property
    def types(self) -> list[Any]:
        """Of the stored values and indices."""
        return [array.dtype for array in self.read(0, 0)[:2]]

    def fill(self, places: Array, out: Rows) -> None:
        """Write these cells to `out` in the order given. Each block that has one is read once."""
        order = np.argsort(places)
        rising, targets = places[order], out.indptr[order]
        edges = np.flatnonzero(np.diff(rising // self.block, prepend=-1, append=-1)).tolist()
        starts = (rising[edges[:-1]] // self.block * self.block).tolist()
        spans = [(start, min(start + self.block, len(self))) for start in starts]
        if self.expect:  # a disk is quicker with many requests at once
            for span in spans:
                self.expect(*span)
        for span, (first, last) in zip(spans, pairwise(edges), strict=True):
            self.read(*span).copy_to(out, rising[first:last] - span[0], targets[first:last])

    def list_block_cells(self, block_indices: Array) -> Array:
        """The shuffled indices of all cells of these blocks, which are sorted ascending."""
        indices = (block_indices[:, None] * self.block + np.arange(self.block)).ravel()
        return indices[: np.searchsorted(indices, len(self))]

    def fill_blocks(self, block_indices: Array, out: Rows) -> None:
        """Write whole blocks to `out`, whose `indptr` is that of their cells."""
        if not (self.try_read_blocks and self.try_read_blocks(block_indices, out)):
            self.fill(self.list_block_cells(block_indices), out)

    def chunks(self, places: Array) -> Iterator[csr_matrix]:
        lengths = self.lengths(places)
        for start, stop in cut(offsets_of(lengths), Room(WINDOW_CELLS, WINDOW_VALUES // 4)):
            out = Rows.empty(lengths[start:stop], np.float32, np.int32)
            self.fill(places[start:stop], out)
            yield out.matrix(self.n_genes)

    def spans(self) -> Iterator[tuple[int, int]]:
        """Of whole blocks."""
        edges = np.append(np.arange(0, len(self), self.block), len(self))
        for first, last in cut(self.indptr[edges], Room(WINDOW_CELLS, WINDOW_VALUES)):
            yield int(edges[first]), int(edges[last])

    def loaded(self, thread_count: int = 1) -> "Packed":
        """In memory, in the types that the kernels take."""
        size = max(self.n_values, 1)
        whole = Rows(aligned(size, np.float32), aligned(size, np.int32), self.indptr)

        def load_span(span: tuple[int, int]) -> None:
            source = self.read(*span)
            target = whole.between(*span)
            target.data[:] = source.data
            target.indices[:] = source.indices

        list(ahead(load_span, self.spans(), thread_count))
        return replace(self, read=whole.between, expect=None, in_memory=whole, try_read_blocks=None)

    def spilled(self) -> "Packed":
        """As whole blocks in scratch space, which a disk reads quickly."""
        keep = Scratch(0).keep
        parts = {span[0]: Rows(*map(keep, self.read(*span))) for span in self.spans()}
        starts = np.array(list(parts))

        def read(start: int, stop: int) -> Rows:
            first = int(starts[np.searchsorted(starts, start, "right") - 1])
            return parts[first].between(start - first, stop - first)

        return replace(self, read=read, in_memory=None)


def make_shuffled_indices(cell_count: int) -> Array:
    """For each input row, its index in packed counts."""
    indices = np.arange(cell_count, dtype=np.int32)
    np.random.default_rng(0).shuffle(indices)
    return indices


def pack(
    chunks: Iterable[tuple[slice, csr_matrix]],
    shape: tuple[int, int],
    scratch: Scratch,
    thread_count: int = 1,
) -> Packed:
    """The order is the same for every seed, so that runs can share a store."""
    n_cells, n_genes = shape
    places = make_shuffled_indices(n_cells)

    def narrow_chunk(item: tuple[slice, csr_matrix]) -> tuple[slice, Rows, list[tuple[int, int]]]:
        """Also returns the CRC-32 and the byte count of each array that the digest covers."""
        rows = Rows.of(item[1])
        rows = rows._replace(data=rows.data.astype(np.float32, copy=False))
        arrays = rows.data, rows.indices, np.diff(rows.indptr)
        return item[0], rows.narrowed(), [(crc32(array), array.nbytes) for array in arrays]

    sorter, sums = Sorter(scratch), [0, 0, 0]
    for span, rows, checksums in ahead(narrow_chunk, chunks, thread_count):
        sums = [crc32_combine(old, *new) for old, new in zip(sums, checksums, strict=True)]
        sorter.add(rows, places[span])
    sorter.finish(shape)
    order = np.empty_like(places)
    order[places] = np.arange(n_cells, dtype=np.int32)
    block = min(max(BLOCK_VALUES * n_cells // max(int(sorter.indptr[-1]), 1), 1), _BLOCK_CELLS)
    digest = "".join(f"{value:08x}" for value in sums)
    return Packed(order, sorter.indptr, n_genes, block, digest, sorter.rows)
