"""Graphs, clusters and layouts for an AnnData, in the slots that scanpy reads.

`device` is "auto", "cpu" or "cuda"; results are stored as NumPy, SciPy and pandas either way.
With `copy`, a changed copy is returned, and otherwise `adata` itself is changed.
"""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from scfast import devices
from scfast.errors import InputError, listing
from scfast.graph.annotation import add_clusters, add_neighbors, add_umap
from scfast.graph.checks import as_graph
from scfast.graph.communities import (
    AUTO_RESOLUTION,
    Communities,
    Resolution,
    get_numeric_resolution,
)
from scfast.inputs import as_matrix
from scfast_kernels.arrays import beside
from scfast_kernels.jit import Array

__all__ = ["leiden", "louvain", "neighbors", "umap"]
_SCANPY_MAX_DIRECT_VARIABLES = 50  # with no more, scanpy makes its graph from X and not X_pca


def _target(adata: AnnData, copy: bool) -> AnnData:
    if not isinstance(adata, AnnData):
        raise InputError(
            f"scfast.tl takes an AnnData; for a {type(adata).__name__}, see scfast.graph."
        )
    if adata.isbacked and (copy or adata.is_view):
        raise InputError(
            "A backed AnnData can only be changed whole and in place. Use to_memory()."
        )
    return adata.copy() if copy else adata


def load_embedding(adata: AnnData, use_rep: str, device: str) -> Array:
    if use_rep != "X" and use_rep not in adata.obsm:
        raise InputError(
            f"obsm has no {use_rep!r}; it has {listing(adata.obsm)}. Name one with use_rep, or "
            f"store an embedding: adata.obsm[{use_rep!r}] = model.embed(adata)."
        )
    z = as_matrix(adata.X if use_rep == "X" else adata.obsm[use_rep], repr(use_rep))
    return beside(z, devices.marker(device))


def _graph(
    adata: AnnData, neighbors_key: str | None, obsp: str | None, device: str
) -> tuple[Array, Mapping[str, Any]]:
    """The graph, and the parameters that made it."""
    if obsp is not None and neighbors_key is not None:
        raise InputError("Give neighbors_key or obsp, not both.")
    if obsp is None:
        record = adata.uns.get(neighbors_key or "neighbors", {})
    else:
        records = (each for each in adata.uns.values() if isinstance(each, Mapping))
        matches = (each for each in records if str(each.get("connectivities_key")) == obsp)
        record = next(matches, {})
    if neighbors_key is not None and not record:
        raise InputError(
            f"uns has no {neighbors_key!r}. Run scfast.tl.neighbors with that key_added."
        )
    key = obsp or record.get("connectivities_key", "connectivities")
    if key not in adata.obsp:
        raise InputError(f"obsp has no graph {key!r}. Run scfast.tl.neighbors first.")
    return beside(as_graph(adata.obsp[key]), devices.marker(device)), record.get("params") or {}


def _load_graph_embedding(adata: AnnData, params: Mapping[str, Any], device: str) -> Array:
    """The dense embedding from which a graph was made, by scanpy's rules, or None."""
    use_rep = params.get("use_rep")
    column_count = params.get("n_pcs")
    if params.get("layer") is not None:
        stored = adata.layers.get(params["layer"])
        column_count = None
    elif use_rep is None:
        uses_x = column_count == 0 or adata.n_vars <= _SCANPY_MAX_DIRECT_VARIABLES
        stored = adata.X if uses_x else adata.obsm.get("X_pca")
        column_count = None if uses_x else column_count
    elif use_rep == "X":
        stored = adata.X
        column_count = None
    else:
        stored = adata.obsm.get(str(use_rep))
    if not isinstance(stored, np.ndarray | pd.DataFrame):
        return None
    return beside(as_matrix(stored)[:, :column_count], devices.marker(device))


def _add_graph_clusters(
    adata: AnnData,
    algorithm: str,
    key_added: str,
    resolution: Resolution,
    neighbors_key: str | None,
    obsp: str | None,
    device: str,
    **options: Any,
) -> None:
    numeric_resolution = get_numeric_resolution(resolution)
    network, params = _graph(adata, neighbors_key, obsp, device)
    z = None
    if resolution == AUTO_RESOLUTION and "metric" in params:  # a spatial graph has none
        with suppress(InputError):  # the embedding has been changed, and is not finite
            z = _load_graph_embedding(adata, params, device)
    if resolution == AUTO_RESOLUTION and z is None:
        warnings.warn(
            'resolution="auto" needs the embedding that the graph was made from, named in uns '
            "and stored as a dense, finite array. The clusters are at resolution 1.",
            stacklevel=3,
        )
        resolution = numeric_resolution
    columns = {key_added or algorithm: resolution}
    metric = params.get("metric", "euclidean")
    add_clusters(adata, Communities(network), algorithm, columns, z, metric=metric, **options)


def neighbors(
    adata: AnnData,
    n_neighbors: int = 15,
    *,
    use_rep: str = "X_scfast",
    metric: str = "euclidean",
    mode: str = "auto",
    seed: int = 0,
    key_added: str | None = None,
    engine: str = "scfast",
    device: str = "auto",
    copy: bool = False,
) -> AnnData | None:
    """The graph of `obsm[use_rep]`, as `sc.pp.neighbors` makes it. See `scfast.graph.knn`.

    Writes float32 CSR `obsp["distances"]` and `obsp["connectivities"]`, and `uns["neighbors"]`,
    which also holds the search's `recall`. `key_added` renames the last and prefixes the others.
    """
    adata = _target(adata, copy)
    z = load_embedding(adata, use_rep, device)
    options: dict[str, Any] = {"metric": metric, "mode": mode, "seed": seed, "engine": engine}
    add_neighbors(adata, z, n_neighbors, use_rep, key_added, **options)
    return adata if copy else None


def leiden(
    adata: AnnData,
    resolution: Resolution = AUTO_RESOLUTION,
    *,
    seed: int = 0,
    n_iterations: int = 2,
    key_added: str = "leiden",
    neighbors_key: str | None = None,
    obsp: str | None = None,
    engine: str = "scfast",
    device: str = "auto",
    copy: bool = False,
) -> AnnData | None:
    """Leiden clusters. See `scfast.graph.leiden`.

    `resolution` is a number, or "auto" for clusters at the level of cell types: those at
    resolution 1, merged wherever no valley of density in the graph's embedding separates them.

    Writes `obs[key_added]`, categories "0", "1", ... from the largest, and `uns[key_added]`, with
    `params` and the `modularity` at this resolution (at 1, for "auto").
    """
    adata = _target(adata, copy)
    options: dict[str, Any] = {"seed": seed, "engine": engine, "n_iterations": n_iterations}
    source = neighbors_key, obsp, device
    _add_graph_clusters(adata, "leiden", key_added, resolution, *source, **options)
    return adata if copy else None


def louvain(
    adata: AnnData,
    resolution: Resolution = 1.0,
    *,
    seed: int = 0,
    key_added: str = "louvain",
    neighbors_key: str | None = None,
    obsp: str | None = None,
    engine: str = "scfast",
    device: str = "auto",
    copy: bool = False,
) -> AnnData | None:
    """Louvain clusters, in the same slots as `leiden`'s."""
    adata = _target(adata, copy)
    source = neighbors_key, obsp, device
    _add_graph_clusters(adata, "louvain", key_added, resolution, *source, seed=seed, engine=engine)
    return adata if copy else None


def umap(
    adata: AnnData,
    *,
    min_dist: float = 0.5,
    spread: float = 1.0,
    n_components: int = 2,
    epochs: int | None = None,
    seed: int = 0,
    key_added: str | None = None,
    neighbors_key: str | None = None,
    engine: str = "scfast",
    device: str = "auto",
    copy: bool = False,
) -> AnnData | None:
    """A UMAP of the graph. See `scfast.graph.umap`.

    Writes float32 `obsm["X_umap"]` and `uns["umap"]`, or both under `key_added`.
    """
    adata = _target(adata, copy)
    network, neighbor_params = _graph(adata, neighbors_key, None, device)
    z = _load_graph_embedding(adata, neighbor_params, device)
    shape: dict[str, Any] = {"min_dist": min_dist, "spread": spread, "n_components": n_components}
    options: dict[str, Any] = shape | {"epochs": epochs, "seed": seed, "engine": engine}
    add_umap(adata, network, z, neighbor_params, key_added, **options)
    return adata if copy else None
