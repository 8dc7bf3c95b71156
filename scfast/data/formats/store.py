"""The packed store: one HDF5 file with the shuffled counts of the chosen genes.

Kernels trust what they are given, so every byte is under a checksum: one for each block of counts,
checked at each read, and one in HDF5's user block for all the rest.
"""

import ctypes
import json
import os
import shutil
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
from isal import isal_zlib
from isal.isal_zlib import crc32

from scfast.data.ahead import ahead
from scfast.data.disk import FileVector, OpenFile, Scratch
from scfast.data.formats.annotated import read_element
from scfast.data.formats.source import Source, Stored, blaming, hdf5, made_once, stamps
from scfast.data.genes import Genes
from scfast.data.h5ad import writable, write_element
from scfast.data.matrix import Matrix
from scfast.data.packed import Packed
from scfast.data.rows import Rows
from scfast.data.sorter import Sorter
from scfast.data.tables import as_text
from scfast.errors import InputError, WriteError, listing
from scfast.files import keep_private, replacing
from scfast.memory import size_text
from scfast_kernels.cpu.block_reads import read_blocks
from scfast_kernels.groups import offsets_of
from scfast_kernels.jit import Array

FORMAT_VERSION = 1
_MAGIC, _HEADER = b"scfast store ", 512
_BULK = "data", "indices"
_PIECE = 1 << 24  # bytes


class DamagedStoreError(InputError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"The store {path} is truncated or corrupt. Remove it, and pack again.")


@dataclass(frozen=True)
class Contents:
    """All but the counts."""

    genes: Genes
    quality: pd.DataFrame
    recipe: dict[str, Any]  # the inputs and the options
    stamps: dict[str, list[int]]

    def changed_files(self) -> list[str]:
        """A source that is gone whole has not changed: the store may be on another machine."""
        now = stamps([Path(name) for name in self.stamps])
        left = {os.path.dirname(name) for name in now}
        there = (name for name in self.stamps if os.path.dirname(name) in left)
        return [name for name in there if now.get(name) != self.stamps[name]]


def is_store(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def check_space(path: Path, n_bytes: int) -> None:
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if n_bytes > (free := shutil.disk_usage(folder).free):
        raise WriteError(
            f"Packing needs at least {size_text(n_bytes)} in {folder}, which has "
            f"{size_text(free)} free. Make room, or name another folder in SCFAST_STORES."
        )


def _checksum(rows: Rows) -> int:
    return crc32(rows.indices, crc32(rows.data))


def _rest_checksum(file: OpenFile, size: int, bulk: list[list[int]]) -> int:
    edges, total = [_HEADER, *(edge for span in sorted(bulk) for edge in span), size], 0
    for start, stop in zip(edges[::2], edges[1::2], strict=True):
        for first in range(start, stop, _PIECE):
            total = crc32(file.read_into(np.empty(min(_PIECE, stop - first), "B"), first), total)
    return total


def _reserve(file: h5py.File, name: str, size: int, dtype: Any) -> int:
    """A contiguous dataset to be written later, and its offset."""
    plan = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    plan.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    dataset = file.create_dataset(name, (max(size, 1),), dtype, dcpl=plan, fill_time="never")
    return int(dataset.id.get_offset())


def write_store(
    path: Path, packed: Packed, contents: Contents, obs: pd.DataFrame | None = None
) -> None:
    n_blocks, types = -(-len(packed) // packed.block), packed.types
    check_space(path, packed.n_values * sum(dtype.itemsize for dtype in types))
    record = {name: getattr(packed, name) for name in ("n_genes", "block", "digest")}
    record |= {"genes": asdict(contents.genes), "recipe": contents.recipe}
    with replacing(path) as scratch:
        with writable(scratch, userblock_size=_HEADER) as hdf:
            hdf["description"] = json.dumps(record | {"stamps": contents.stamps})
            hdf["rows"], hdf["indptr"] = packed.rows, packed.indptr
            if obs is not None:
                mixed = {name: as_text(obs[name]) for name in obs if obs[name].dtype == object}
                write_element(hdf, "obs", obs.assign(**mixed))
            for name, values in contents.quality.items():
                hdf.require_group("quality").attrs["order"] = list(contents.quality)
                hdf["quality"][name] = values.to_numpy()
            sums_at = _reserve(hdf, "checksums", n_blocks, np.uint32)
            offsets = [
                _reserve(hdf, name, packed.n_values, dtype)
                for name, dtype in zip(_BULK, types, strict=True)
            ]
        if obs is None:
            scratch.chmod(0o600)
        keep_private(scratch, map(Path, contents.stamps))
        file = OpenFile(os.open(scratch, os.O_RDWR))

        def write(span: tuple[int, int]) -> list[int]:
            rows, first = packed.read(*span), int(packed.indptr[span[0]])
            for array, offset in zip(rows, offsets, strict=False):
                file.write(array, offset + first * array.itemsize)
            starts = range(0, span[1] - span[0], packed.block)
            return [_checksum(rows.between(start, start + packed.block)) for start in starts]

        sums = [each for part in ahead(write, packed.spans(), 2) for each in part]
        file.write(np.array(sums, np.uint32), sums_at)
        size = scratch.stat().st_size
        bulk = [
            [at, at + packed.n_values * t.itemsize] for at, t in zip(offsets, types, strict=True)
        ]
        header = {"format_version": FORMAT_VERSION, "size": size, "bulk": bulk}
        header["checksum"] = _rest_checksum(file, size, bulk)
        file.write(np.frombuffer(_MAGIC + json.dumps(header).encode(), "B"), 0)


@cache
def _get_native_functions() -> tuple[int, int, int]:
    """The addresses that `read_blocks` takes. The CRC is ISA-L's, which `isal` links."""
    libc = ctypes.CDLL(None)
    isal = ctypes.CDLL(isal_zlib.__file__)
    functions: Any = getattr(libc, "posix_fadvise", None), libc.pread, isal.crc32_gzip_refl
    fadvise, pread, crc = (ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions)
    return fadvise, pread, crc


class _Blocks:
    def __init__(self, path: Path, rows: Rows, block: int, sums: Array) -> None:
        self._path, self._rows, self._block, self._sums = path, rows, block, sums

    def expect(self, start: int, stop: int) -> None:
        for vector in self._rows[:2]:
            vector.expect(int(self._rows.indptr[start]), int(self._rows.indptr[stop]))

    def try_read_into(self, block_indices: Array, out: Rows) -> bool:
        """See `Packed.try_read_blocks`."""
        indptr = self._rows.indptr
        first_rows = block_indices * self._block
        starts = indptr[first_rows]
        lengths = indptr[np.minimum(first_rows + self._block, indptr.size - 1)] - starts
        targets = offsets_of(lengths)
        vectors = self._rows[:2]
        for vector, array in zip(vectors, out, strict=False):
            if array.dtype != vector.dtype or array.size < targets[-1]:
                return False
        return read_blocks(
            _get_native_functions(),
            vectors[0].file.descriptor,
            np.column_stack([each.offset + each.dtype.itemsize * starts for each in vectors]),
            np.column_stack([each.dtype.itemsize * lengths for each in vectors]),
            np.column_stack([each.ctypes.data + each.itemsize * targets[:-1] for each in out[:2]]),
            self._sums[block_indices],
        )

    def read(self, start: int, stop: int) -> Rows:
        try:
            rows = self._rows.between(start, stop)
        except OSError as error:
            raise DamagedStoreError(self._path) from error
        for first in range(0, stop - start, self._block):
            found = _checksum(rows.between(first, first + self._block))
            if found != self._sums[(start + first) // self._block]:
                raise DamagedStoreError(self._path)
        return rows


def _checked_header(path: Path, file: OpenFile) -> dict[str, Any]:
    try:
        text = file.read_into(np.empty(_HEADER, "B"), 0).tobytes()
        header: dict[str, Any] = json.loads(text.removeprefix(_MAGIC).rstrip(b"\0"))
        newer, size = header["format_version"] > FORMAT_VERSION, os.fstat(file.descriptor).st_size
        sound = newer or (
            size == header["size"]
            and header["checksum"] == _rest_checksum(file, size, header["bulk"])
        )
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise DamagedStoreError(path) from error
    if newer:
        raise InputError(
            f"The store {path} has format {header['format_version']}, from a newer scfast."
        )
    if not sound:
        raise DamagedStoreError(path)
    return header


def read_store(path: Path) -> tuple[Packed, Contents]:
    with blaming(path):
        file = OpenFile(os.open(path, os.O_RDONLY))
    header = _checked_header(path, file)
    with hdf5(path) as hdf:
        record, rows, indptr = json.loads(hdf["description"][()]), hdf["rows"][:], hdf["indptr"][:]
        data, indices = (
            FileVector(file, span[0], hdf[name].dtype, int(indptr[-1]))
            for name, span in zip(_BULK, header["bulk"], strict=True)
        )
        blocks = _Blocks(path, Rows(data, indices, indptr), record["block"], hdf["checksums"][:])
        names = hdf["quality"].attrs["order"] if "quality" in hdf else ()
        quality = pd.DataFrame({n: hdf["quality"][n][:] for n in names}, index=range(rows.size))
    packed = Packed(
        rows,
        indptr,
        record["n_genes"],
        record["block"],
        record["digest"],
        blocks.read,
        blocks.expect,
        try_read_blocks=blocks.try_read_into,
    )
    genes = Genes(**record["genes"])
    return packed, Contents(genes, quality, record["recipe"], record["stamps"])


@dataclass(kw_only=True)
class StoreSource(Source):
    """Training takes the counts as they are packed. Others read the cells in their first order."""

    packed: Packed
    contents: Contents


def as_source(path: Path, scratch: Scratch) -> Source:
    packed, contents = read_store(path)
    with hdf5(path) as hdf:
        if "obs" not in hdf:
            raise InputError(
                f"{path} is a store that runs find by themselves. Give its inputs instead: "
                f"{listing(contents.recipe['inputs'], 3)}."
            )
        obs = read_element(hdf["obs"], path)
    if changed := contents.changed_files():
        raise InputError(
            f"The store {path} is out of date: {changed[0]} has changed. Pack it again, with "
            "--overwrite."
        )

    def unshuffled() -> Matrix:
        sorter = Sorter(scratch)
        for start, stop in packed.spans():
            sorter.add(packed.read(start, stop), packed.rows[start:stop])
        return sorter.finish((len(packed), packed.n_genes))

    stored = Stored(contents.genes.var, made_once(unshuffled))
    matrices = dict.fromkeys(["X", contents.recipe["reading"]["layer"] or "X"], stored)
    inputs, origins = contents.recipe["inputs"], [Path(name) for name in contents.stamps]
    title = inputs[0] if len(inputs) == 1 and origins else None
    given = str(path), obs, matrices, [path], False
    return StoreSource(*given, origins=origins, title=title, packed=packed, contents=contents)
