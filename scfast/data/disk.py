"""Vectors on disk that many threads can slice at once, and scratch space for them.

They are read with `pread` and never mapped, so they add nothing to the process's memory.
"""

import os
import weakref
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from isal import isal_zlib

from scfast.files import writing
from scfast_kernels.jit import Array, cache_root

SCRATCH_IN_MEMORY = 1 << 27  # bytes
_GZIP, _SHUFFLE = 1, 2  # HDF5's numbers for its filters


def store_folder(*, make: bool = True) -> Path:
    """Where large files go. They hold users' counts, so only their owner may enter."""
    folder = Path(os.environ.get("SCFAST_STORES") or cache_root() / "stores")
    if make:
        with writing(folder):
            folder.mkdir(0o700, parents=True, exist_ok=True)
    return folder


class OpenFile:
    """Closed with its last user. It stays readable if its name is removed or replaced."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    def read_into(self, out: Array, offset: int) -> Array:
        rest = out.view(np.uint8)
        while rest.size:
            done = os.preadv(self.descriptor, [rest], offset)
            if not done:
                raise OSError("the file ends too soon")
            rest, offset = rest[done:], offset + done
        return out

    def write(self, array: Array, offset: int) -> None:
        rest = np.ascontiguousarray(array).view(np.uint8)
        while rest.size:
            done = os.pwrite(self.descriptor, rest.data, offset)
            rest, offset = rest[done:], offset + done


@dataclass(frozen=True)
class FileVector:
    file: OpenFile
    offset: int
    dtype: np.dtype[Any]
    size: int

    def __getitem__(self, span: slice) -> Array:
        start, stop, _ = span.indices(self.size)
        out = np.empty(stop - start, self.dtype)
        return self.file.read_into(out, self.offset + start * self.dtype.itemsize)

    def expect(self, start: int, stop: int) -> None:
        """Have the system start to read these values."""
        if stop > start and hasattr(os, "posix_fadvise"):
            span = self.offset + start * self.dtype.itemsize, (stop - start) * self.dtype.itemsize
            os.posix_fadvise(self.file.descriptor, *span, os.POSIX_FADV_WILLNEED)


class _ExtentVector:
    """An unfiltered chunked dataset. Chunks that are adjacent in the file take a single read."""

    def __init__(self, file: OpenFile, dataset: Any, chunks: Array) -> None:
        offsets, byte_counts = chunks.T
        previous_ends = np.append(-1, offsets + byte_counts)[:-1]
        first_chunks = np.flatnonzero(offsets != previous_ends)
        self.dtype = dataset.dtype
        self.size = dataset.size
        self._file = file
        self._bounds = [*(first_chunks * dataset.chunks[0]).tolist(), self.size]
        self._offsets = offsets[first_chunks].tolist()

    def __getitem__(self, span: slice) -> Array:
        start, stop, _ = span.indices(self.size)
        out = np.empty(stop - start, self.dtype)
        for extent in range(bisect_right(self._bounds, start) - 1, bisect_left(self._bounds, stop)):
            low = max(start, self._bounds[extent])
            high = min(stop, self._bounds[extent + 1])
            offset = self._offsets[extent] + (low - self._bounds[extent]) * self.dtype.itemsize
            self._file.read_into(out[low - start : high - start], offset)
        return out


class _DeflatedVector:
    def __init__(self, file: OpenFile, dataset: Any, filters: list[int], chunks: Array) -> None:
        self._file, self._filters, self._chunks = file, filters, chunks
        self.dtype, self.size, self._step = dataset.dtype, dataset.size, dataset.chunks[0]

    def __getitem__(self, span: slice) -> Array:
        start, stop, _ = span.indices(self.size)
        out, width = np.empty(stop - start, self.dtype), self.dtype.itemsize
        for first in range(start - start % self._step, stop, self._step):
            offset, n_bytes = self._chunks[first // self._step].tolist()
            low, high = max(start - first, 0), min(stop - first, self._step)
            part = out[first + low - start : first + high - start]
            packed = self._file.read_into(np.empty(n_bytes, np.uint8), offset)
            plain = np.frombuffer(isal_zlib.decompress(packed, bufsize=self._step * width), "B")
            if _SHUFFLE in self._filters:
                for byte, plane in enumerate(plain.reshape(width, self._step)):
                    part.view(np.uint8)[byte::width] = plane[low:high]
            else:
                part[:] = plain.view(self.dtype)[low:high]
        return out


def unlocked(dataset: Any) -> Any:
    """An HDF5 vector that is read and inflated outside h5py's global lock, if its layout allows."""
    plan = dataset.id.get_create_plist()
    filters = [plan.get_filter(i)[0] for i in range(plan.get_nfilters())]
    plain = dataset.file.driver == "sec2" and not dataset.file.userblock_size
    known = filters in ([], [_GZIP], [_SHUFFLE, _GZIP]) and dataset.dtype.kind in "iuf"
    if not (plain and known and dataset.ndim == 1 and dataset.file.mode == "r"):
        return dataset
    file = OpenFile(os.dup(dataset.file.id.get_vfd_handle()))
    if dataset.chunks is None:
        offset = dataset.id.get_offset()
        return dataset if offset is None else FileVector(file, offset, dataset.dtype, dataset.size)
    chunks = np.zeros((-(-dataset.size // dataset.chunks[0]), 2), np.int64)
    step = dataset.chunks[0]

    def note(chunk: Any) -> None:
        if not chunk.filter_mask:
            chunks[chunk.chunk_offset[0] // step] = chunk.byte_offset, chunk.size

    dataset.id.chunk_iter(note)
    if not chunks.all():
        return dataset
    if filters:
        return _DeflatedVector(file, dataset, filters, chunks)
    return _ExtentVector(file, dataset, chunks)


class Scratch:
    """Keeps vectors in memory at first, and then in a nameless file, which no crash can leave."""

    def __init__(self, in_memory: int | None = None) -> None:
        self._room, self._end = SCRATCH_IN_MEMORY if in_memory is None else in_memory, 0

    @cached_property
    def _file(self) -> OpenFile:
        with TemporaryFile(dir=store_folder()) as file:
            return OpenFile(os.dup(file.fileno()))

    def keep(self, vector: Array) -> Any:
        if vector.nbytes <= self._room:
            self._room -= vector.nbytes
            return vector
        with writing(f"scratch data in {store_folder()} (SCFAST_STORES names that folder)"):
            self._file.write(vector, self._end)
        self._end += vector.nbytes
        return FileVector(self._file, self._end - vector.nbytes, vector.dtype, vector.size)
