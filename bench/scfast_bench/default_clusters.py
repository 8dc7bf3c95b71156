"""Score the default clusters, and those at resolution 1, against known cell types."""

import time
from itertools import combinations
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory
from typing import Any

import anndata
import numpy as np
import pandas as pd

from scfast import metrics, tl
from scfast.data.simulate import simulate
from scfast.graph.communities import AUTO_RESOLUTION, Resolution
from scfast.training import train
from scfast_bench.protocols import Scores, half_of

BATCH_KEYS = {
    "kang_ifnb": "condition",
    "baron_mouse": "batch",
    "mixology": "batch",
    "zheng_facs_pbmc": None,
    "pbmc3k": None,
    "pancreas_endocrinogenesis": None,
    "pbmc_cite": "batch",
}
SIMULATED_CELL_COUNTS = 10_000, 1_000_000
_RESOLUTIONS: dict[str, Resolution] = {"auto": AUTO_RESOLUTION, "resolution 1": 1.0}
_MIN_TYPE_SIZE = 30
_MIN_F1 = 0.6


def compute_type_recovery(clusters: pd.Series, labels: pd.Series, is_scored: Any) -> float:
    """Of the types with at least 30 cells, the fraction whose best cluster has an F1 of 0.6."""
    table = pd.crosstab(labels[is_scored], clusters[is_scored])
    counts = table.to_numpy()
    f1 = 2 * counts / np.add.outer(counts.sum(axis=1), counts.sum(axis=0))
    is_large = labels.value_counts()[table.index].to_numpy() >= _MIN_TYPE_SIZE
    return float(np.mean(f1.max(axis=1)[is_large] >= _MIN_F1))


def _score_file(
    path: Path, batch_key: str | None, part: str, seed_count: int, keywords: dict[str, Any]
) -> Scores:
    """Medians over seeds, each of which trains a model and clusters all cells."""
    adata = anndata.AnnData(obs=anndata.read_h5ad(path, backed="r").obs[["cell_type"]])
    labels = adata.obs["cell_type"]
    is_scored = half_of(adata.n_obs, part) & labels.notna().to_numpy()
    runs: list[Scores] = []
    for seed in range(seed_count):
        options: dict[str, Any] = keywords | {"seed": seed}
        model = train(path, batch_key=batch_key, **options)
        adata.obsm["X_scfast"] = model.embed(path)
        tl.neighbors(adata, device=keywords["device"])
        runs.append({})
        for name, resolution in _RESOLUTIONS.items():
            key = f"{name} {seed}"
            start = time.perf_counter()
            tl.leiden(adata, resolution, seed=seed, key_added=key, device=keywords["device"])
            runs[-1][f"seconds, {name}"] = time.perf_counter() - start
            clusters = adata.obs[key]
            runs[-1] |= {
                f"ARI, {name}": metrics.ari(clusters[is_scored], labels[is_scored]),
                f"type recovery, {name}": compute_type_recovery(clusters, labels, is_scored),
                f"clusters, {name}": clusters.nunique(),
            }
    scores = {key: float(median(run[key] for run in runs)) for key in runs[0]}
    for name in _RESOLUTIONS if seed_count > 1 else ():
        pairs = combinations((adata.obs[f"{name} {seed}"] for seed in range(seed_count)), 2)
        scores[f"ARI between seeds, {name}"] = float(median(metrics.ari(*pair) for pair in pairs))
    return scores


def score_default_clusters(
    data_directory: Path, part: str, seed_count: int, keywords: dict[str, Any]
) -> Scores:
    """Each real data set, their mean, and simulated types with one seed."""
    rows = {
        name: _score_file(data_directory / f"real/{name}.h5ad", key, part, seed_count, keywords)
        for name, key in BATCH_KEYS.items()
    }
    real_rows = list(rows.values())
    rows["mean"] = {key: mean(row[key] for row in real_rows) for key in real_rows[0]}
    for cell_count in SIMULATED_CELL_COUNTS:
        with TemporaryDirectory() as directory:
            path = Path(directory) / "cells.h5ad"
            simulate(path, cell_count, 2000, n_conditions=1, cycling=0, depth=10)
            rows[f"{cell_count:,} simulated"] = _score_file(path, "batch", part, 1, keywords)
    return {f"{name}: {key}": value for name, row in rows.items() for key, value in row.items()}
