"""Score an embedding with other people's tools, the same for scfast and its peers."""

from importlib.util import find_spec
from typing import Any

import anndata
import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from scfast.errors import InputError

_NEIGHBOURS = 15
_RESOLUTIONS = np.geomspace(0.05, 1, 20)


def check_tools() -> None:
    if missing := [name for name in ("harmonypy", "scanpy", "igraph") if not find_spec(name)]:
        raise InputError(f"Scoring needs more packages. Run: pip install {' '.join(missing)}")


def purity(z: Any, labels: pd.Series) -> Any:
    """For each cell, the share of its nearest cells that have its label."""
    codes = pd.factorize(labels)[0]
    nearest = KDTree(z).query(z, _NEIGHBOURS + 1)[1][:, 1:]
    return (codes[nearest] == codes[:, None]).mean(axis=1)


def run_harmony(adata: anndata.AnnData, batch_key: str, genes: Any) -> Any:
    """Harmony's defaults on 30 principal components of scaled, log-normalised `genes`."""
    import harmonypy
    import scanpy

    adata = adata.copy()
    scanpy.pp.normalize_total(adata, target_sum=1e4)
    values = scanpy.pp.scale(np.log1p(adata[:, genes].X.toarray()), max_value=10)
    components = scanpy.pp.pca(values, 30)
    return np.asarray(harmonypy.run_harmony(components, adata.obs, batch_key, verbose=False).Z_corr)


def lisi(z: Any, labels: pd.Series) -> float:
    import harmonypy

    table = pd.DataFrame({"label": labels.astype(str).to_numpy()})
    return float(np.median(harmonypy.compute_lisi(z.astype(np.float64), table, ["label"], 30)))


def lisi_ceiling(z: Any, labels: pd.Series, within: pd.Series) -> float:
    """The LISI of perfect mixing: the same embedding, with labels permuted within groups."""
    rng = np.random.default_rng(0)
    groups = labels.astype(str).groupby(within, observed=True)
    return lisi(z, groups.transform(lambda part: rng.permutation(part.to_numpy(object))))


def leiden_ari(z: Any, labels: pd.Series) -> dict[str, float]:
    """At the best resolution of a grid, and at scanpy's default."""
    import scanpy
    from sklearn.metrics import adjusted_rand_score

    adata = anndata.AnnData(z)
    scanpy.pp.neighbors(adata, use="X", transformer="sklearn")
    scores = []
    for resolution in _RESOLUTIONS:
        scanpy.tl.leiden(adata, resolution=resolution, flavor="igraph", n_iterations=2)
        scores.append(adjusted_rand_score(labels, adata.obs["leiden"]))
    return {"Leiden ARI, best": float(max(scores)), "Leiden ARI, resolution 1": float(scores[-1])}


def silhouette(z: Any, labels: pd.Series) -> float:
    from sklearn.metrics import silhouette_score

    return float(silhouette_score(z, labels))
