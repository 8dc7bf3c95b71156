"""Write h5ad files, whole or a chunk of cells at a time."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import anndata
import h5py

from scfast_kernels.jit import Array

_SLOTS = "X", "obs", "var", "obsm", "varm", "obsp", "varp", "layers", "uns"


def make_adata(**slots: Any) -> anndata.AnnData:
    """Cells and genes keep their names, repeated or not: rows go by position."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(Observation|Variable) names are not unique")
        return anndata.AnnData(**slots)


@contextmanager
def writable(path: Path, **options: Any) -> Iterator[h5py.File]:
    """Through a Python file, because HDF5's own driver crashes the process on a full disk."""
    there = path.exists()
    with (
        path.open("r+b" if there else "w+b") as stream,
        h5py.File(stream, "r+" if there else "w", **options) as file,
    ):
        yield file


def write_element(group: h5py.Group, key: str, value: Any, **options: Any) -> None:
    """Columns keep their types, pandas' nullable strings included."""
    with anndata.settings.override(allow_write_nullable_strings=True):
        anndata.io.write_elem(group, key, value, **options)


def write_slots(file: h5py.File, adata: anndata.AnnData) -> None:
    file.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
    for slot in _SLOTS:
        value = getattr(adata, slot)
        if slot in _SLOTS[3:]:
            group = file.require_group(slot)
            group.attrs.update({"encoding-type": "dict", "encoding-version": "0.1.0"})
            for key in filter(None, value):
                write_element(group, key, value[key])
        elif value is not None:
            write_element(file, slot, value)


def write_h5ad(adata: anndata.AnnData, path: Path) -> None:
    with writable(path) as file:
        write_slots(file, adata)


def write_rows(file: h5py.File, key: str, shape: tuple[int, int], chunks: Iterable[Array]) -> None:
    dataset, done = file.create_dataset(key, shape, "float32"), 0
    dataset.attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})
    for chunk in chunks:
        dataset[done : done + len(chunk)] = chunk
        done += len(chunk)
