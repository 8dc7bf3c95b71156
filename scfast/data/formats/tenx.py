"""Cell Ranger's HDF5 files: a group for each genome up to version 2, and then one for all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

from scfast.data.disk import unlocked
from scfast.data.formats.source import Source, Stored, decoded, hdf5, table_of
from scfast.data.matrix import Compressed, Matrix
from scfast.data.rows import Rows
from scfast.errors import InputError, listing

_PARTS = {"barcodes", "data", "indices", "indptr", "shape"}
_COLUMNS = {"id": "gene_ids", "feature_type": "feature_types", "genome": "genome"}


def matrix_groups(file: h5py.File) -> list[str]:
    return [key for key, item in file.items() if isinstance(item, h5py.Group) and {*item} >= _PARTS]


def _choose(path: Path, groups: list[str], genome: str | None) -> str:
    if "matrix" in groups:
        return "matrix"
    if genome in groups or (genome is None and len(groups) == 1):
        return genome or groups[0]
    raise InputError(
        f"{path} has counts for the genomes {listing(groups)}. Name one with --genome (genome=)."
    )


def _genes(group: h5py.Group) -> Any:
    if "features" not in group:
        return table_of(decoded(group["gene_names"]), gene_ids=decoded(group["genes"]))
    features = group["features"]
    columns = {name: decoded(features[key]) for key, name in _COLUMNS.items() if key in features}
    return table_of(decoded(features["name"]), **columns)


def read_10x(path: Path, genome: str | None) -> Source:
    with hdf5(path) as file:
        key = _choose(path, matrix_groups(file), genome)
        obs, var = table_of(decoded(file[key]["barcodes"])), _genes(file[key])
        var = var if key == "matrix" else var.assign(genome=key)
        probes = "features/probe_region" in file[key]

    @contextmanager
    def opened() -> Iterator[Matrix]:
        with hdf5(path) as file:  # genes by cells in CSC, which is cells by genes in CSR
            group = file[key]
            n_genes, n_cells = map(int, group["shape"])
            data, indices = unlocked(group["data"]), unlocked(group["indices"])
            yield Compressed(Rows(data, indices, group["indptr"]), (n_cells, n_genes))

    notes = ["The features are probes, and each is taken as a gene"] if probes else []
    return Source(str(path), obs, {"X": Stored(var, opened)}, [path], False, notes)
