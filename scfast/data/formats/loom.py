"""Loom files, read with h5py: most in the wild would fail a strict check of the format."""

from functools import partial
from pathlib import Path
from typing import Any

import h5py
import pandas as pd

from scfast.data.disk import Scratch
from scfast.data.formats.source import Reading, Source, Stored, decoded, hdf5, made_once, table_of
from scfast.data.matrix import Matrix
from scfast.data.sorter import from_tiles
from scfast.data.tables import find_column
from scfast.errors import InputError, listing

_CELLS = "CellID", "cell_id", "obs_names", "cell_names", "barcode", "barcodes", "colnames"
_GENES = "Gene", "var_names", "gene_names", "gene_name", "Symbol", "Accession", "rownames"


def _attributes(group: Any, size: int) -> pd.DataFrame:
    """Those with one plain value for each item; not embeddings, for instance."""
    columns = {
        name: decoded(item[...].ravel())
        for name, item in group.items()
        if isinstance(item, h5py.Dataset) and item.size == size and not item.dtype.names
    }
    return table_of(range(size), **columns)


def read_loom(path: Path, reading: Reading, scratch: Scratch) -> Source:
    with hdf5(path) as file:
        n_genes, n_cells = file["matrix"].shape
        obs = _attributes(file.get("col_attrs", {}), n_cells)
        var = _attributes(file.get("row_attrs", {}), n_genes)
        places = {"X": "matrix"} | {name: f"layers/{name}" for name in file.get("layers", ())}
    if reading.cell_names is None and (name := find_column(obs, _CELLS)):
        obs.index = pd.Index(obs.pop(name).to_numpy()).astype(str)
    if name := find_column(var, _GENES):
        var.index = pd.Index(var[name].to_numpy()).astype(str)
    elif reading.gene_names is None:
        raise InputError(
            f"Which row attribute of {path} names the genes? It has {listing(var.columns)}. "
            "Name one with --gene-names (gene_names=)."
        )

    def sort(place: str) -> Matrix:
        with hdf5(path) as file:
            return from_tiles(file[place], scratch, genes_first=True)

    matrices = {name: Stored(var, made_once(partial(sort, at))) for name, at in places.items()}
    return Source(str(path), obs, matrices, [path])
