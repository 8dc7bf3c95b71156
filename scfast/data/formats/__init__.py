"""Tell an input's format, by its structure wherever it has one, and open it."""

import os
import re
from pathlib import Path
from typing import Any

import anndata
import h5py

from scfast.data.disk import Scratch
from scfast.data.formats import annotated, loom, market, store, table, tenx
from scfast.data.formats.source import Reading, Source, blaming, hdf5
from scfast.data.formats.text import COMPRESSION
from scfast.errors import InputError, listing

_TABLE = re.compile(rf".*\.(csv|tsv|tab|txt){COMPRESSION}", re.IGNORECASE)
_ZARR = "zarr.json", ".zgroup"
_CURES = {
    r"h5ad|h5|hdf5|loom": "is not an HDF5 file, so it is damaged or misnamed.",
    r"(h5ad|h5|loom)\.(gz|bz2|xz)|tar|tar\.\w+|tgz|zip": "is compressed. Unpack it first.",
    rf"(rds|rda|rdata|qs){COMPRESSION}": "is an R object. Save its counts as h5ad or a 10x folder.",
    r"xlsx?|ods": "is a spreadsheet. Save it as CSV.",
    r".*": "is in none of the formats h5ad, zarr, 10x, Matrix Market, loom, CSV or TSV.",
}


def _from_hdf5(path: Path, reading: Reading, scratch: Scratch) -> Source:
    with hdf5(path) as file:
        keys, is_10x = list(file), tenx.matrix_groups(file)
        is_loom = isinstance(file.get("matrix"), h5py.Dataset)
    if "mod" in keys:
        raise InputError(f"{path} is a MuData file. Save its RNA modality as h5ad.")
    if "obs" in keys and "var" in keys:
        return annotated.on_disk(path, scratch)
    if is_10x:
        return tenx.read_10x(path, reading.genome)
    if is_loom:
        return loom.read_loom(path, reading, scratch)
    if "umi" in keys:
        raise InputError(f"{path} lists molecules, not counts. Use filtered_feature_bc_matrix.h5.")
    raise InputError(
        f"{path} is an HDF5 file with no matrix of h5ad, 10x or loom; it has {listing(keys)}."
    )


def _from_path(path: Path, reading: Reading, scratch: Scratch) -> Source:
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.is_dir():
        if any((path / name).exists() for name in _ZARR):
            return annotated.on_disk(path, scratch)
        path = market.find_matrix(path, reading.genome)
    if not path.is_file():
        raise InputError(f"{path} is not a regular file, and inputs are read more than once.")
    if store.is_store(path):
        return store.as_source(path, scratch)
    if h5py.is_hdf5(path):
        return _from_hdf5(path, reading, scratch)
    if market.MATRIX.fullmatch(path.name):
        return market.read_market(path, reading, scratch)
    if _TABLE.fullmatch(path.name):
        return table.read_table(path, reading.orientation, scratch)
    cure = next(
        c for end, c in _CURES.items() if re.fullmatch(rf"(?is).*\.({end})", "." + path.name)
    )
    raise InputError(f"{path} {cure}")


def open_source(item: Any, reading: Reading, scratch: Scratch) -> Source:
    if isinstance(item, anndata.AnnData):
        return annotated.in_memory(item, scratch)
    if not isinstance(item, str | os.PathLike):
        raise InputError(f"Expected a path or an AnnData, not {type(item).__name__}.")
    path = Path(item).expanduser().absolute()
    with blaming(path):
        return _from_path(path, reading, scratch)
