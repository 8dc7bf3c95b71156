"""Rows of a sparse matrix as plain arrays, in whatever types they are stored."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from scfast.errors import InputError
from scfast_kernels.cpu import rows as kernels
from scfast_kernels.groups import offsets_of
from scfast_kernels.jit import Array


class Room(NamedTuple):
    rows: int
    values: int


class Rows(NamedTuple):
    """As SciPy's CSR takes them. `indptr` starts at 0."""

    data: Array
    indices: Array
    indptr: Array

    @classmethod
    def of(cls, matrix: csr_matrix) -> "Rows":
        return cls(matrix.data[: matrix.nnz], matrix.indices[: matrix.nnz], matrix.indptr)

    @classmethod
    def of_dense(cls, block: Array) -> "Rows":
        stored = block != 0
        columns = np.broadcast_to(np.arange(block.shape[1], dtype=np.int32), block.shape)
        return cls(block[stored], columns[stored], offsets_of(np.count_nonzero(stored, axis=1)))

    @classmethod
    def empty(cls, lengths: Array, data: Array, indices: Array) -> "Rows":
        """Room for rows of these lengths, in the given types."""
        indptr = offsets_of(lengths)
        return cls(np.empty(indptr[-1], data), np.empty(indptr[-1], indices), indptr)

    def matrix(self, n_columns: int) -> csr_matrix:
        """In float32, as models take counts. Arrays of the right type are not copied."""
        typed = self.data.astype("f", copy=False), self.indices.astype("i", copy=False)
        arrays = (np.asarray(array.data) for array in typed)  # SciPy copies what it sees is a view
        return csr_matrix((*arrays, self.indptr), shape=(len(self.indptr) - 1, n_columns))

    def between(self, start: int, stop: int) -> "Rows":
        """A view, or a read if the arrays are on disk."""
        indptr = self.indptr[start : stop + 1]
        span = slice(int(indptr[0]), int(indptr[-1]))
        return Rows(self.data[span], self.indices[span], indptr - indptr[0])

    def copy_to(self, out: "Rows", chosen: Array | slice, targets: Array) -> None:
        """Write the chosen rows at these offsets of `out`."""
        starts = self.indptr[:-1][chosen].astype(np.int64)
        sizes = self.indptr[1:][chosen] - starts
        for source, target in zip(self[:2], out[:2], strict=True):
            kernels.copy_spans(np.require(source, None, ("C", "W")), starts, sizes, target, targets)

    def narrowed(self) -> "Rows":
        """The same numbers in the smallest types that hold them exactly."""
        return Rows(_narrowed(self.data, "BHf"), _narrowed(self.indices, "Hi"), self.indptr)


def _narrowed(values: Array, types: str) -> Array:
    if values.dtype == types[0]:
        return values
    largest = values.max(initial=0)
    for dtype in map(np.dtype, types):
        if dtype.kind == "f" or float(largest) <= np.iinfo(dtype).max:
            with np.errstate(invalid="ignore", over="ignore"):
                if np.array_equal(cast := values.astype(dtype, copy=False), values):
                    return cast
    return values


def gathered(chunks: Iterable[tuple[slice, csr_matrix]], n_rows: int, room: int) -> Rows:
    """Chunks as one, copied once if their first tells their size, and within `room` bytes."""
    arrays, indptr = (
        [np.empty(0, np.float32), np.empty(0, np.int32)],
        np.zeros(n_rows + 1, np.int64),
    )
    for rows, chunk in chunks:
        start = int(indptr[rows.start])
        if 12 * (stop := start + chunk.nnz) > room:
            raise InputError("The counts do not fit in memory. Read them with chunks().")
        indptr[1:][rows] = chunk.indptr[1:] + np.int64(start)
        for i, values in enumerate(Rows.of(chunk)[:2]):
            if stop > arrays[i].size or values.itemsize > arrays[i].itemsize:
                size = min(
                    3 * stop * n_rows // (2 * rows.stop), room // 12
                )  # untouched, it is free
                old, arrays[i] = arrays[i], np.empty(size, np.result_type(arrays[i], values))
                arrays[i][:start] = old[:start]
                del old
            arrays[i][start:stop] = values
    for array in arrays:
        array.resize(indptr[-1], refcheck=False)
    return Rows(arrays[0], arrays[1], indptr)


def cut(offsets: Array, room: Room) -> Iterator[tuple[int, int]]:
    """Spans that cover the rows, each within the room unless it is a single row."""
    start, n_rows = 0, len(offsets) - 1
    while start < n_rows:
        stop = int(np.searchsorted(offsets, offsets[start] + room.values, side="right")) - 1
        stop = min(max(stop, start + 1), start + room.rows)
        yield start, stop
        start = stop


def regroup(chunks: Iterable[Rows], room: Room) -> Iterator[list[Rows]]:
    """The same rows, as lists of pieces that fill the room. It must hold the longest row."""
    pieces, left = list[Rows](), room
    for chunk in chunks:
        while n_rows := len(chunk.indptr) - 1:
            fitting = min(int(np.searchsorted(chunk.indptr, left.values, "right")) - 1, left.rows)
            pieces.append(chunk.between(0, fitting))
            chunk = chunk.between(fitting, n_rows)
            left = Room(left.rows - fitting, left.values - pieces[-1].data.size)
            if fitting < n_rows:
                yield pieces
                pieces, left = [], room
    yield pieces


def round_up(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def take_columns(chunk: csr_matrix, places: Array, n_columns: int) -> csr_matrix:
    """Move each column to its place, or drop it where that is -1."""
    given = Rows.of(chunk)
    out = np.zeros_like(given.indptr), np.empty_like(given.indices), np.empty_like(given.data)
    kernels.take_columns(given.indptr, given.indices, given.data, places, out)
    used = out[0][-1]
    part = csr_matrix((out[2][:used], out[1][:used], out[0]), shape=(chunk.shape[0], n_columns))
    part.sort_indices()
    return part
