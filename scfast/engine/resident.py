"""Cells on the device, how they get there, and minibatches drawn from them."""

import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from scfast import devices
from scfast.data.buffers import Buffers, aligned
from scfast.data.cells import Encoded
from scfast.data.rows import Room, Rows
from scfast.engine.runtime import Runtime
from scfast.models import noise
from scfast.models.interface import Minibatch, Tensor
from scfast_kernels.jit import Array


class Resident(NamedTuple):
    """The last row is always empty, to fill calls with."""

    # Unsigned, because TensorFlow keeps int32 tensors on the host.
    indptr: Tensor
    indices: Tensor
    values: Tensor
    ids: Tensor  # each cell's row in the input
    codes: Tensor
    numeric: Tensor

    def minibatch(self, rows: Tensor, weights: Tensor, key: Tensor) -> Minibatch:
        """A cell's noise depends on its id plus `key`, and on nothing else."""
        codes, numeric = (
            ops.take(table, rows, axis=0) if table.shape[1] else table
            for table in (self.codes, self.numeric)
        )
        keys = noise.mix(ops.take(self.ids, rows) + key)
        csr = self.indptr, self.indices, self.values
        unsigned = ops.cast(rows, "uint32")
        return Minibatch(*csr, unsigned, ops.cast(codes, "int32"), numeric, weights, keys)


class Cargo(NamedTuple):
    """Counts that are yet to be read."""

    indptr: Array
    types: Sequence[Any]  # the narrowest that hold the values and the indices
    fill: Callable[[Rows], None]


class Carrier:
    """Takes cells to the device. Several threads may use it at once."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._buffers = runtime, Buffers()

    def _send(self, array: Array) -> Tensor:
        array = array.view(np.uint32) if array.dtype == np.int32 else array
        in_place = self._runtime.device == "cpu" and array.size
        return self._runtime.backend.adopt(array) if in_place else self._runtime.put(array)

    def _counts(self, cargo: Cargo, size: int) -> list[Tensor]:
        """The values and the indices, with room for `size`."""
        rows = Rows(self._buffers(size, np.float32), self._buffers(size, np.int32), cargo.indptr)
        cargo.fill(rows)
        return [self._send(rows.data), self._send(rows.indices)]

    def _with_cells(
        self, counts: list[Tensor], indptr: Array, ids: Array, covariates: Encoded, n_rows: int
    ) -> Resident:
        def padded(array: Array, length: int, dtype: Any, filler: int = 0) -> Tensor:
            out = aligned((length, *array.shape[1:]), dtype)
            out[: len(array)], out[len(array) :] = array, filler
            return self._send(out)

        return Resident(
            padded(indptr, n_rows + 2, np.uint32, indptr[-1]),
            counts[1],
            counts[0],
            padded(ids, n_rows + 1, np.uint32),
            padded(covariates.codes.take(ids, axis=0), n_rows + 1, np.uint32),
            padded(covariates.numeric.take(ids, axis=0), n_rows + 1, np.float32),
        )

    def whole(self, rows: Rows, ids: Array, covariates: Encoded) -> Resident:
        """`rows` are aligned, and in the kernels' types."""
        counts = [self._send(rows.data), self._send(rows.indices)]
        return self._with_cells(counts, rows.indptr, ids, covariates, ids.size)

    def window(self, cargo: Cargo, ids: Array, covariates: Encoded, room: Room) -> Resident:
        """Windows with the same `room` have the same shapes, so they share one program."""
        counts = self._counts(cargo, max(room.values, int(cargo.indptr[-1])))
        return self._with_cells(counts, cargo.indptr, ids, covariates, room.rows)


class PinnedCarrier(Carrier):
    """Counts cross to a GPU in their compact types, from pinned memory, and are widened there.

    The copies have a stream of their own, so they overlap with the steps.
    """

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._pinned = import_module("cupyx").empty_pinned
        cupy = devices.import_cupy()
        self._stream = cupy.cuda.Stream(non_blocking=True)
        cupy.zeros(1, np.uint8).astype(np.float32)  # raises if CuPy cannot compile its kernels

    def _counts(self, cargo: Cargo, size: int) -> list[Tensor]:
        cupy = devices.import_cupy()  # this is a reader thread
        # Always of one size, so that CuPy's pools use them again.
        hosts, used = [self._pinned(size, dtype) for dtype in cargo.types], int(cargo.indptr[-1])
        cargo.fill(Rows(hosts[0], hosts[1], cargo.indptr))
        with self._stream:
            wide = [cupy.zeros(size, dtype) for dtype in (np.float32, np.uint32)]
            for host, out in zip(hosts, wide, strict=True):
                compact = cupy.empty(size, host.dtype)[:used]
                compact.set(host[:used], self._stream)
                out[:used] = compact
            self._stream.synchronize()
            return [self._runtime.backend.adopt(array) for array in wide]


def carrier_for(runtime: Runtime) -> Carrier:
    if runtime.device == "cuda":
        try:
            return PinnedCarrier(runtime)
        except Exception as error:  # CuPy's import, driver and compiler errors share no base
            warnings.warn(
                f"Copies to the GPU will be slower, as CuPy failed: {error}", stacklevel=1
            )
    return Carrier(runtime)
