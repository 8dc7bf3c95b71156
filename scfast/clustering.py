"""The graph, clusters and layout of an embedding: a run's last step, and `scfast cluster`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from anndata import AnnData
from scipy.sparse import csr_matrix

from scfast import devices, tl
from scfast.data.embeddings import read_embeddings, write_copy
from scfast.data.filters import passing
from scfast.data.h5ad import make_adata
from scfast.errors import InputError, check_choice
from scfast.files import check_output, keep_private, replacing
from scfast.graph.annotation import add_clusters, add_neighbors, add_umap
from scfast.graph.communities import AUTO_RESOLUTION, Communities, Resolution, format_resolution
from scfast.graph.neighbors import METRICS
from scfast.graph.rapids import ENGINES
from scfast.graph.search import check_grid
from scfast.monitor import Monitor
from scfast.run_files import INTEGRATION_CHECK_KEY, MARKERS_KEY
from scfast_kernels.arrays import beside
from scfast_kernels.groups import offsets_of
from scfast_kernels.jit import Array


@dataclass(frozen=True)
class Clustering:
    use_rep: str = "X_scfast"
    n_neighbors: int = 15
    resolutions: Sequence[Resolution] = (AUTO_RESOLUTION,)
    algorithm: str = "leiden"
    key_added: str | None = None
    metric: str = "euclidean"
    exact: bool = False
    umap: bool = False
    seed: int = 0
    engine: str = "scfast"
    device: str = "auto"
    fine_key: str | None = None  # one more column, at resolution 1

    def __post_init__(self) -> None:
        check_grid([self.n_neighbors], self.resolutions, self.algorithm, self.seed)
        check_choice("metric", self.metric, METRICS)
        check_choice("engine", self.engine, ENGINES)
        devices.check_device(self.device)
        key = self.key_added
        if key is not None and ("/" in key or key in ("", ".", "_index", "neighbors", "umap")):
            raise InputError(
                f"Clusters cannot be stored in an h5ad file as {key!r}. Choose another key."
            )

    def columns(self) -> dict[str, Resolution]:
        stem = self.key_added or self.algorithm
        columns = {f"{stem}_{format_resolution(each)}": each for each in self.resolutions}
        if len(self.resolutions) == 1:
            columns = {stem: self.resolutions[0]}
        return columns if self.fine_key is None else columns | {self.fine_key: 1.0}

    def apply(self, adata: AnnData, monitor: Monitor, embedding: Array = None) -> None:
        """Filtered and empty cells keep their rows, with no neighbours, cluster or position.

        `embedding` is `obsm[use_rep]`, if the caller has it on the device already.
        """
        if (rows := passing(adata.obs)) is None:
            self._apply(adata, monitor, embedding)
            return
        z = np.asarray(adata.obsm[self.use_rep])[rows]
        some = make_adata(obs=adata.obs.iloc[rows, :0], obsm={self.use_rep: z})
        if embedding is not None:
            embedding = embedding[beside(rows, embedding)]
        self._apply(some, monitor, embedding)
        for key in some.obs:
            adata.obs[key] = some.obs[key].set_axis(rows).reindex(range(adata.n_obs)).array
        for key, graph in some.obsp.items():
            lengths = np.zeros(adata.n_obs, np.int64)
            lengths[rows] = np.diff(graph.indptr)
            arrays = graph.data, rows[graph.indices], offsets_of(lengths)
            adata.obsp[key] = csr_matrix(arrays, shape=(adata.n_obs, adata.n_obs))
        if self.umap:
            adata.obsm["X_umap"] = np.full((adata.n_obs, 2), np.nan, np.float32)
            adata.obsm["X_umap"][rows] = some.obsm["X_umap"]
        adata.uns.update(some.uns)

    def _apply(self, adata: AnnData, monitor: Monitor, z: Array) -> None:
        common: dict[str, Any] = {"seed": self.seed, "engine": self.engine}
        k = max(min(self.n_neighbors, adata.n_obs), 2)
        search: dict[str, Any] = {"metric": self.metric, "mode": "exact" if self.exact else "auto"}
        with monitor.stage("neighbours"):
            z = tl.load_embedding(adata, self.use_rep, self.device) if z is None else z
            connectivities = add_neighbors(adata, z, k, self.use_rep, None, **search, **common)
        if (recall := adata.uns["neighbors"]["recall"]) < 1:
            monitor.note(f"Neighbours: approximate, with a measured recall of {recall:.4f}")
        with monitor.stage("cluster"):
            columns = self.columns()
            communities = Communities(connectivities)
            add_clusters(
                adata, communities, self.algorithm, columns, z, metric=self.metric, **common
            )
        del communities  # the layout makes its own integer weights
        for key, resolution in columns.items():
            count = len(adata.obs[key].cat.categories)
            text = format_resolution(resolution)
            monitor.note(f'Clusters: {count:,} at resolution {text}, in obs["{key}"]')
        if self.umap:
            with monitor.stage("umap"):
                params = adata.uns["neighbors"]["params"]
                add_umap(adata, connectivities, z, params, None, **common)


def cluster_file(
    source: Path, output: Path, clustering: Clustering, overwrite: bool, monitor: Monitor
) -> None:
    check_output(output, overwrite)
    with monitor.stage("open"):
        adata = read_embeddings(source, [clustering.use_rep])
    if (name := adata.obs.index.name) in clustering.columns():
        raise InputError(f"{name!r} names the cells of {source}. Choose another --key-added.")
    clustering.apply(adata, monitor)
    if not (clustering.umap and clustering.use_rep == "X_umap"):
        del adata.obsm[clustering.use_rep]  # the copy has it already
    with monitor.stage("write"), replacing(output) as scratch:
        replaces_clusters = "leiden" in clustering.columns()
        stale_keys = (MARKERS_KEY, INTEGRATION_CHECK_KEY) if replaces_clusters else ()
        write_copy(source, scratch, adata, stale_keys)
        keep_private(scratch, [source])
