"""scAAE's tables: how well an embedding's clusters match the cell types, beside PCA's."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anndata
import numpy as np

from scfast import graph, metrics
from scfast.data.simulate import simulate
from scfast.metrics.selection import METRICS
from scfast.training import train
from scfast_bench import scores
from scfast_bench.papers.rows import Keywords, Row, label
from scfast_bench.protocols import Scores, half_of
from scfast_bench.quality import STORED

_SIMULATED = {"SIM-2": (3000, 2000, 2), "SIM-5": (3000, 3000, 5), "SIM-10": (10_000, 3000, 10)}
_REAL = "zheng_facs_pbmc", "pbmc3k"
_GRID = (5, 10, 15, 20, 25), (0.4, 0.6, 0.8, 1.0, 1.2)
_STOPS = (
    "reconstruction discriminator generator ari ami silhouette calinski-harabasz davies-bouldin"
)
_LEAST_SHARE, _DIMENSIONS = 0.05, 50  # the paper drops genes that fewer cells have
_WIDE = "ARI, best of 20 resolutions"


def _read(folder: Path, name: str) -> anndata.AnnData:
    if name in _REAL:
        return anndata.read_h5ad(folder / f"real/{name}.h5ad")
    n_cells, n_genes, n_types = _SIMULATED[name]
    plain: Any = {"n_batches": 1, "n_conditions": 1, "cycling": 0, "depth": 10}
    with TemporaryDirectory() as scratch:
        path = simulate(Path(scratch) / "cells.h5ad", n_cells, n_genes, n_types=n_types, **plain)
        return anndata.read_h5ad(path)


def _score(z: Any, adata: anndata.AnnData, part: str, real: bool) -> Scores:
    """All cells are clustered. One half of the labels picks from the grid, and `part` scores."""
    labels, own, choosing = adata.obs["cell_type"], half_of(len(z), part), half_of(len(z), "")
    found = (each.labels for each in graph.grid(np.ascontiguousarray(z), *_GRID))
    best = max(found, key=lambda clusters: metrics.ari(labels[choosing], clusters[choosing]))
    result = {"ARI": float(metrics.ari(labels[own], best[own]))}
    if real:  # the way in which scvi-tools' stored runs were scored
        result[_WIDE] = scores.leiden_ari(z[own], labels[own])["Leiden ARI, best"]
    return result


def _trained(name: str, folder: Path, part: str, keywords: Keywords) -> Scores:
    adata = _read(folder, name)
    held = half_of(len(adata), "") & (np.random.default_rng(1).random(len(adata)) < 0.4)
    options: Any = {"labels_key": "cell_type", "min_cells": int(_LEAST_SHARE * len(adata))}
    if keywords.get("stop_on") in METRICS:  # the paper's checks have numeric resolutions
        options["stop_resolutions"] = 0.4, 0.8, 1.2
    model = train(adata, validation=held if "stop_on" in keywords else 0, **options | keywords)
    history, real = model.history, name in _REAL and "stop_on" not in keywords
    epoch = history["epoch"][history["kept"]].item() if "kept" in history else len(history)
    return _score(model.embed(adata), adata, part, real) | {"epoch": epoch}


def _pca(name: str, folder: Path, part: str, keywords: Keywords) -> Scores:
    """Of the paper's standardised values, by scanpy."""
    import scanpy

    adata = _read(folder, name)
    adata.var["mt"] = adata.var_names.str.startswith("MT-")
    scanpy.pp.calculate_qc_metrics(adata, qc_vars=["mt"], percent_top=None, out=False)
    scanpy.pp.filter_genes(adata, min_cells=int(_LEAST_SHARE * len(adata)))
    scanpy.pp.highly_variable_genes(adata, flavor="seurat_v3", n_top_genes=min(2000, adata.n_vars))
    scanpy.pp.normalize_total(adata)
    scanpy.pp.log1p(adata)
    adata = adata[:, adata.var["highly_variable"]].copy()
    if keywords.get("regress_out", True):
        scanpy.pp.regress_out(adata, ["total_counts", *["pct_counts_mt"] * (name in _REAL)])
    scanpy.pp.scale(adata)
    return _score(scanpy.pp.pca(adata.X, _DIMENSIONS), adata, part, name in _REAL)


def _scvi_tools(name: str, _folder: Path, part: str, _keywords: Keywords) -> Scores:
    stored = json.loads(STORED.read_text())[name]["scores"]
    return {_WIDE: stored["Leiden ARI, best"]} if part == "test" else {}


def clusters() -> Iterator[Row]:
    for name in (*_SIMULATED, *_REAL):
        for keywords in ({"model": "scaae"}, {"model": "scaae", "likelihood": "nb"}):
            published = {"ARI": 1.0} if name in _SIMULATED and len(keywords) == 1 else None
            yield Row(f"{name}: {label(keywords)}", partial(_trained, name), keywords, 1, published)
        yield Row(f"{name}: PCA-50", partial(_pca, name), {})
        yield Row(f"{name}: PCA-50, no regression", partial(_pca, name), {"regress_out": False})
        if name in _REAL:
            yield Row(f"{name}: scvi-tools, stored", partial(_scvi_tools, name), {})


def stopping() -> Iterator[Row]:
    for name in _REAL:
        for metric in _STOPS.split():
            yield Row(
                f"{name}: {metric}", partial(_trained, name), {"model": "scaae", "stop_on": metric}
            )


def paper_schedule() -> Iterator[Row]:
    keywords = {"model": "scaae", "schedule": "paper"}
    yield Row("SIM-5: scaae", partial(_trained, "SIM-5"), keywords, 1, {"ARI": 1.0})
