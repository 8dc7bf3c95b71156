"""Serve cells to the compiled programs: from the device, or from disk in the background."""

from collections.abc import Generator, Iterable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from scfast.data.ahead import ahead
from scfast.data.cells import Cells, Encoded
from scfast.data.counts import View
from scfast.data.rows import Room, Rows, cut, regroup
from scfast.engine.resident import Cargo, Carrier, Resident, carrier_for
from scfast.engine.runtime import Runtime
from scfast_kernels.groups import offsets_of
from scfast_kernels.jit import Array

READERS = {"cpu": 1, "cuda": 6}  # on a CPU, the cores are for the steps
# A GPU's steps index the rows of whole blocks. A CPU's run faster on rows in their own order.
WHOLE_BLOCK_DEVICES = {"cuda"}
_BLOCK_CAPACITY_FACTOR = 1.5  # for the blocks' other cells, such as filtered ones
_PARTIAL_BLOCK_COUNT = 4  # of a request: at its two ends, and at those of the validation cells


class Window(NamedTuple):
    resident: Resident
    rows: Array  # of the resident cells


class Feed:
    def __init__(self, runtime: Runtime, cells: Cells) -> None:
        self.cells = cells
        self._runtime = runtime
        self._whole = None
        if (rows := cells.counts.in_memory) is not None:
            self._whole = Carrier(runtime).whole(rows, cells.counts.rows, cells.covariates)

    @cached_property
    def _carrier(self) -> Carrier:
        return carrier_for(self._runtime)

    def serve(self, requests: Iterable[Array], room: Room) -> Generator[Window]:
        """Each request is an array of places, in any shape and order."""
        if (whole := self._whole) is not None:
            return (Window(whole, places) for places in requests)
        load = self._load_rows
        if self._runtime.device in WHOLE_BLOCK_DEVICES:
            load = self._load_blocks
            room = self._add_block_capacity(room)
        return ahead(partial(load, self._carrier, room), requests, READERS[self._runtime.device])

    def _add_block_capacity(self, capacity: Room) -> Room:
        packed = self.cells.counts
        row_count = int(_BLOCK_CAPACITY_FACTOR * capacity.rows)
        row_count = min(row_count + _PARTIAL_BLOCK_COUNT * packed.block, len(packed))
        row_count = max(row_count, capacity.rows)
        return Room(row_count, capacity.values * row_count // capacity.rows)

    def _load_rows(self, carrier: Carrier, capacity: Room, request: Array) -> Window:
        """Only the requested cells, in the request's order."""
        packed = self.cells.counts
        indices = request.ravel()
        indptr = offsets_of(packed.lengths(indices))
        cargo = Cargo(indptr, packed.types, partial(packed.fill, indices))
        resident = carrier.window(cargo, packed.rows[indices], self.cells.covariates, capacity)
        return Window(resident, np.arange(indices.size, dtype=np.int32).reshape(request.shape))

    def _load_blocks(self, carrier: Carrier, capacity: Room, request: Array) -> Window:
        """Every block that holds a requested cell, unless they exceed `capacity`."""
        packed = self.cells.counts
        request_blocks = request // packed.block
        is_requested = np.bincount(request_blocks.ravel()) > 0
        block_indices = np.flatnonzero(is_requested)
        if (block_indices.size - 1) * packed.block >= capacity.rows:
            return self._load_rows(carrier, capacity, request)
        indices = packed.list_block_cells(block_indices)
        indptr = offsets_of(packed.lengths(indices))
        if indices.size > capacity.rows or indptr[-1] > capacity.values:
            return self._load_rows(carrier, capacity, request)
        cargo = Cargo(indptr, packed.types, partial(packed.fill_blocks, block_indices))
        resident = carrier.window(cargo, packed.rows[indices], self.cells.covariates, capacity)
        skipped_rows = np.cumsum(~is_requested, dtype=np.int32) * np.int32(packed.block)
        return Window(resident, (request - skipped_rows.take(request_blocks)).astype(np.int32))


class Part:
    """Some of a feed's cells, such as those for training. Their places rise."""

    def __init__(self, feed: Feed, places: Array) -> None:
        self.feed, self.places, self.packed = feed, places, feed.cells.counts

    @property
    def rows(self) -> Array:
        return self.packed.rows[self.places]

    @cached_property
    def room(self) -> Room:
        return self.packed.room(self.places)

    def windows(self) -> Iterator[Window]:
        """In order."""
        spans = list(cut(offsets_of(self.packed.lengths(self.places)), self.room))
        return self.feed.serve((self.places[start:stop] for start, stop in spans), self.room)


def _cargo(pieces: list[Rows]) -> Cargo:
    def fill(out: Rows) -> None:
        for i in range(2):
            np.concatenate([piece[i] for piece in pieces], out=out[i][: out.indptr[-1]])

    lengths = np.concatenate([np.diff(piece.indptr) for piece in pieces])
    return Cargo(offsets_of(lengths), (np.float32, np.int32), fill)


def input_windows(
    runtime: Runtime, view: View, covariates: Encoded, room: Room
) -> Iterator[tuple[Window, Array]]:
    """Cells straight from their input, in order, each window with which of them have no counts."""
    carrier, done = carrier_for(runtime), 0
    for pieces in regroup((Rows.of(chunk) for _, chunk in view.chunks()), room):
        cargo = _cargo(pieces)
        empty = np.diff(cargo.indptr) == 0
        rows = np.arange(empty.size, dtype=np.int32)
        yield Window(carrier.window(cargo, done + rows, covariates, room), rows), empty
        done += rows.size
