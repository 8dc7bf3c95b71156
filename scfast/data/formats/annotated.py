"""AnnData: in memory, backed, as h5ad of any age, or as zarr."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import anndata
import h5py
import pandas as pd
import zarr
from scipy import sparse

from scfast.data import matrix
from scfast.data.disk import Scratch, unlocked
from scfast.data.formats.source import Source, Stored, blaming, decoded, hdf5
from scfast.data.matrix import Compressed, Dense, Matrix, MatrixError
from scfast.data.rows import Rows
from scfast.data.sorter import Sorter, from_tiles, transposed
from scfast.errors import InputError

_TALLEST = 4  # chunks' worth of a dense array that may be read at once


def read_element(element: Any, name: object) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", anndata.OldFormatWarning)
        try:
            return anndata.io.read_elem(element)
        except Exception as error:  # anndata's error for an unknown encoding is private
            raise InputError(f"anndata cannot read {element.name} of {name}: {error}") from error


def _read_table(root: Any, key: str, name: object) -> pd.DataFrame:
    if not hasattr(root[key], "dtype"):
        table = read_element(root[key], name)
        if not isinstance(table, pd.DataFrame):
            raise InputError(f"{key} of {name} is not a table, so the file may be damaged.")
        return table
    # anndata 0.6 kept records, with codes in them and the categories in uns.
    records = root[key][:]
    index, *names = (column for column in records.dtype.names if records[column].ndim == 1)
    columns = {column: decoded(records[column]) for column in names}
    for column in names:
        if (place := f"uns/{column}_categories") in root and columns[column].dtype.kind == "i":
            categories = decoded(root[place][...].ravel())
            columns[column] = pd.Categorical.from_codes(columns[column], categories)
    return pd.DataFrame(columns, index=pd.Index(decoded(records[index])).astype(str))


def _vector(array: Any, n_columns: int) -> Any:
    if isinstance(array, h5py.Dataset):
        return unlocked(array)
    # zarr reads a lost file as zeros. It also skips writing zeros, which few values or genes give.
    if min(array.size, n_columns) > 1 and array.nchunks_initialized < array.nchunks:
        raise MatrixError(f"is corrupt: some files of {array.name} are missing")
    return array


def _compressed(arrays: Rows, shape: Any, layout: str, scratch: Scratch) -> Matrix:
    n_cells, n_genes = map(int, shape)
    if layout.startswith("csr"):
        return Compressed(arrays, (n_cells, n_genes))
    if layout.startswith("csc"):
        return transposed(Compressed(arrays, (n_genes, n_cells)), scratch)
    raise MatrixError(f"has the encoding {layout!r}, which is not CSR, CSC or dense")


def _as_matrix(x: Any, scratch: Scratch) -> Matrix:
    x = x.group if isinstance(x, anndata.abc.CSRDataset | anndata.abc.CSCDataset) else x
    if sparse.issparse(x):
        x = x if x.format == "csc" else x.tocsr()
        return _compressed(Rows.of(x), x.shape, x.format, scratch)
    if isinstance(x, h5py.Group | zarr.Group):
        old = "h5sparse_format" in x.attrs
        layout = decoded([x.attrs["h5sparse_format" if old else "encoding-type"]])[0]
        shape = x.attrs["h5sparse_shape" if old else "shape"]
        data, indices = (_vector(x[key], min(shape)) for key in ("data", "indices"))
        return _compressed(Rows(data, indices, x["indptr"]), shape, str(layout), scratch)
    if len(x.shape) != 2:
        raise MatrixError("is not a matrix")
    if not isinstance(x, h5py.Dataset | zarr.Array) or x.chunks is None:
        return Dense(x.to_numpy() if isinstance(x, pd.DataFrame) else x)
    if x.chunks[0] * x.shape[1] > _TALLEST * matrix.CHUNK_VALUES:
        return from_tiles(x, scratch, genes_first=False)
    return Dense(x, x.chunks[0])


class _Opener:
    """A file is open only while it is read. A matrix that had to be sorted is sorted once."""

    def __init__(
        self, root: Callable[[], AbstractContextManager[Any]], place: str, scratch: Scratch
    ) -> None:
        self._root, self._place, self._scratch = root, place, scratch
        self._sorted: Sorter | None = None

    @contextmanager
    def __call__(self) -> Iterator[Matrix]:
        with self._root() as root:
            found = self._sorted or _as_matrix(root[self._place], self._scratch)
            self._sorted = found if isinstance(found, Sorter) else None
            yield found


def in_memory(adata: anndata.AnnData, scratch: Scratch) -> Source:
    def stored(var: pd.DataFrame, get: Callable[[], Any]) -> Stored:
        return Stored(var.copy(), _Opener(lambda: nullcontext({"": get()}), "", scratch))

    matrices = {} if adata.X is None else {"X": stored(adata.var, lambda: adata.X)}
    if adata.raw is not None:
        matrices["raw"] = stored(adata.raw.var, lambda: adata.raw.X)
    for name in filter(None, adata.layers):
        matrices[name] = stored(adata.var, partial(adata.layers.__getitem__, name))
    return Source("the AnnData", adata.obs.copy(), matrices)


@contextmanager
def _zarr(path: Path) -> Iterator[Any]:
    with blaming(path):
        yield zarr.open_group(path, mode="r")


def on_disk(path: Path, scratch: Scratch) -> Source:
    opened = partial(_zarr if path.is_dir() else hdf5, path)
    with opened() as root:
        if "obs" not in root or "var" not in root:
            raise InputError(f"{path} is a zarr store but not an AnnData: it has no obs and var.")
        obs, var = (_read_table(root, key, path) for key in ("obs", "var"))
        if path.is_dir() and any((table.index == "").sum() > 1 for table in (obs, var)):
            raise InputError(f"{path} is corrupt: some files of its names are missing.")
        places = {"X": ("X", var)}
        for raw in ("raw/", "raw."):
            if f"{raw}X" in root:
                places["raw"] = f"{raw}X", _read_table(root, f"{raw}var", path)
        places |= {name: (f"layers/{name}", var) for name in root.get("layers", ())}
        matrices = {
            name: Stored(genes, _Opener(opened, place, scratch))
            for name, (place, genes) in places.items()
            if place in root and root[place].attrs.get("encoding-type") != "null"
        }
    files = sorted(f for f in path.rglob("*") if f.is_file()) if path.is_dir() else [path]
    return Source(str(path), obs, matrices, files)
