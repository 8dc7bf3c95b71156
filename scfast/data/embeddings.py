"""Embeddings in an h5ad file, read and added to without loading its counts."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import anndata
import h5py

from scfast.data.formats.annotated import read_element
from scfast.data.formats.source import hdf5
from scfast.data.h5ad import make_adata, writable, write_element
from scfast.errors import InputError, listing


def embedding_names(path: Path) -> list[str]:
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not h5py.is_hdf5(path):
        raise InputError(f"{path} is not an h5ad file. Convert it with anndata or scanpy.")
    with hdf5(path) as file:
        if not isinstance(file.get("obs"), h5py.Group):
            raise InputError(
                f"{path} is not an h5ad file of anndata 0.7 or later. Save it again with anndata."
            )
        return list(file.get("obsm", ()))


def read_embeddings(path: Path, keys: Iterable[str]) -> anndata.AnnData:
    """The file's cells, and these entries of its `obsm`."""
    stored = embedding_names(path)
    if missing := [key for key in keys if key not in stored]:
        raise InputError(
            f"{path} has no embedding {listing(missing)} in obsm; it has {listing(stored)}. "
            "Name one with --use-rep."
        )
    with hdf5(path) as file:
        obs = read_element(file["obs"], path)
        obsm = {key: read_element(file["obsm"][key], path) for key in keys}
    return make_adata(obs=obs, obsm=obsm)


def read_uns_entries(path: Path, keys: Iterable[str]) -> dict[str, Any]:
    """Those of these entries of `uns` that the file has."""
    with hdf5(path) as file:
        stored = file.get("uns", {})
        return {key: read_element(stored[key], path) for key in keys if key in stored}


def write_copy(
    source: Path, path: Path, results: anndata.AnnData, stale_uns_keys: Iterable[str] = ()
) -> None:
    """Copy the file, with the `obs` of `results` and every entry of its other slots."""
    shutil.copyfile(source, path)
    with writable(path) as file:
        write_element(file, "obs", results.obs)
        for slot in ("obsm", "obsp", "uns"):
            if slot not in file:
                write_element(file, slot, {})
            for key, value in getattr(results, slot).items():
                write_element(file[slot], key, value)
        for key in results.uns:  # colours of the clusters that these replace
            file["uns"].pop(f"{key}_colors", None)
        for key in stale_uns_keys:
            file["uns"].pop(key, None)
