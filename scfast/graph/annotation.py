"""Compute a graph, clusters or a layout where the input lives, and store it in scanpy's slots.

Results go to the host, and inputs do not come from it, so steps can follow one another on a GPU.
"""

import warnings
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from scfast.errors import check_whole
from scfast.graph import rapids
from scfast.graph.communities import (
    AUTO_RESOLUTION,
    Communities,
    Resolution,
    get_numeric_resolution,
)
from scfast.graph.fuzzy import fuzzy_graph
from scfast.graph.layout import fit_curve, umap
from scfast.graph.neighbors import knn
from scfast.graph.transformer import distance_matrix
from scfast_kernels.arrays import to_host
from scfast_kernels.jit import Array

if TYPE_CHECKING:
    from anndata import AnnData


def add_neighbors(
    adata: "AnnData",
    z: Array,
    n_neighbors: int,
    use_rep: str,
    key_added: str | None,
    *,
    metric: str,
    mode: str,
    seed: int,
    engine: str,
) -> Array:
    """Return the connectivities on the device of `z`, which holds the values of `use_rep`."""
    check_whole("n_neighbors", n_neighbors, 2)
    if n_neighbors > len(z):
        warnings.warn(f"There are only {len(z)} cells, so n_neighbors is {len(z)}.", stacklevel=3)
    k = min(int(n_neighbors), len(z))
    neighbors = knn(z, k, metric=metric, mode=mode, seed=seed, engine=engine)
    indices, distances = neighbors
    connectivities = fuzzy_graph(indices, distances)
    prefix = "" if key_added is None else f"{key_added}_"
    adata.obsp[f"{prefix}distances"] = distance_matrix(indices[:, 1:], distances[:, 1:], len(z))
    adata.obsp[f"{prefix}connectivities"] = to_host(connectivities)
    params = {"n_neighbors": k, "method": "umap", "metric": metric, "random_state": seed}
    adata.uns[key_added or "neighbors"] = {
        "connectivities_key": f"{prefix}connectivities",
        "distances_key": f"{prefix}distances",
        "params": params | {"use_rep": use_rep},
        "recall": neighbors.recall,
    }
    return connectivities


def add_clusters(
    adata: "AnnData",
    communities: Communities,
    algorithm: str,
    resolutions: Mapping[str, Resolution],
    z: Array,
    *,
    metric: str,
    seed: int,
    engine: str,
    n_iterations: int = 2,
) -> None:
    """Write a column for each key of `resolutions`. Only "auto" needs `z` and `metric`."""

    @cache
    def find_labels(resolution: float) -> Array:
        return communities.find(algorithm, resolution, seed, n_iterations, engine)

    for key, resolution in resolutions.items():
        numeric_resolution = get_numeric_resolution(resolution)
        labels = find_labels(numeric_resolution)
        if resolution == AUTO_RESOLUTION:
            labels = communities.merge_by_density(labels, z, metric)
        codes = to_host(labels)
        names = pd.Index([str(code) for code in range(codes.max() + 1)], dtype=object)
        params = {"resolution": resolution, "random_state": seed}
        if algorithm == "leiden":
            params["n_iterations"] = n_iterations
        adata.obs[key] = pd.Categorical.from_codes(codes, names)
        modularity = communities.modularity(labels, numeric_resolution)
        adata.uns[key] = {"params": params, "modularity": modularity}
        adata.uns.pop(f"{key}_colors", None)  # they belonged to other clusters


def add_umap(
    adata: "AnnData",
    connectivities: Array,
    z: Array,
    neighbor_params: Mapping[str, Any],
    key_added: str | None,
    *,
    seed: int,
    engine: str,
    min_dist: float = 0.5,
    spread: float = 1.0,
    **options: Any,
) -> None:
    """`z` may be None, except with the engine "rapids". `options` are those of `umap`."""
    if rapids.chosen(engine):
        k = int(neighbor_params.get("n_neighbors", 15))
        metric = neighbor_params.get("metric", "euclidean")
        options["neighbors"] = knn(z, k, metric=metric, engine=engine)
    options |= {"min_dist": min_dist, "spread": spread, "seed": seed, "engine": engine}
    positions = umap(connectivities, z=z, **options)
    a, b = fit_curve(min_dist, spread)
    adata.obsm[key_added or "X_umap"] = np.asarray(to_host(positions))
    adata.uns[key_added or "umap"] = {"params": {"a": a, "b": b, "random_state": seed}}
