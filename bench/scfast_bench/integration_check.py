"""What `check_integration` finds of merged populations, and what it flags of intact data."""

from pathlib import Path
from typing import Any

import anndata
import numpy as np
import pandas as pd

from scfast import tl
from scfast.analysis import check_integration
from scfast.model import Model
from scfast.training import train
from scfast_bench import confinement_cases as cases
from scfast_kernels.jit import Array

INTACT_SETS = (
    ("kang_ifnb", "condition"),
    ("baron_mouse", "batch"),
    ("baron_mouse", "library"),
    ("mixology", "batch"),
    ("pbmc_cite", "batch"),
)
_NO_PENALTY: dict[str, Any] = {"interaction_penalty": 0}
_MAX_MERGED_FRACTION = 0.8  # a cell is merged if its type is a smaller fraction of its cluster
_SHUFFLE_COUNT = 3


def _train_and_cluster(adata: anndata.AnnData, batch_key: str, settings: dict[str, Any]) -> Model:
    model = train(adata, batch_key=batch_key, **settings)
    adata.obsm["X_scfast"] = model.embed(adata)
    tl.neighbors(adata)
    tl.leiden(adata)
    return model


def _find_flagged_cells(adata: anndata.AnnData, model: Model, batch_key: str) -> Array:
    table = check_integration(adata, model, clusters_key="leiden", batch_key=batch_key)
    flagged = pd.MultiIndex.from_frame(table.loc[table["is_flagged"], ["cluster", "batch"]])
    return pd.MultiIndex.from_frame(adata.obs[["leiden", batch_key]].astype(str)).isin(flagged)


def score_case(data_directory: Path, case: cases.Case) -> dict[str, float]:
    source = cases.SOURCES[case.source]
    adata = cases.confine_cell_type(cases.read_dataset(data_directory, source.dataset), case)
    model = _train_and_cluster(adata, source.batch_key, _NO_PENALTY)
    is_flagged = _find_flagged_cells(adata, model, source.batch_key)
    has_type = adata.obs[cases.LABELS_KEY] == case.cell_type
    type_fractions = has_type.groupby(adata.obs["leiden"], observed=True).transform("mean")
    is_merged = has_type & (type_fractions < _MAX_MERGED_FRACTION)
    return {
        "cells": int(has_type.sum()),
        "merged": int(is_merged.sum()),
        "merged and flagged": int((is_merged & is_flagged).sum()),
        "fraction of other cells flagged": float(is_flagged[~has_type].mean()),
    }


def score_intact_set(
    data_directory: Path, dataset: str, batch_key: str, settings: dict[str, Any]
) -> dict[str, float]:
    if dataset == "kang_ifnb":  # the cases have only a subset
        adata = anndata.read_h5ad(data_directory / f"real/{dataset}.h5ad")
    else:
        adata = cases.read_dataset(data_directory, dataset).copy()
    model = _train_and_cluster(adata, batch_key, settings)
    shuffled_fractions = []
    for seed in range(_SHUFFLE_COUNT):
        adata.obs["shuffled"] = np.random.default_rng(seed).permutation(adata.obs[batch_key])
        shuffled_fractions.append(_find_flagged_cells(adata, model, "shuffled").mean())
    return {
        "fraction flagged": float(_find_flagged_cells(adata, model, batch_key).mean()),
        "with shuffled batches": float(max(shuffled_fractions)),
    }


def score_integration_check(data_directory: Path, split: str) -> dict[str, float]:
    """The cases of `split`, and every intact data set, with one seed."""
    rows = {}
    for source_name, source in cases.SOURCES.items():
        obs = cases.read_dataset(data_directory, source.dataset).obs
        for case in cases.list_cases(source_name, obs):
            if case.split == split:
                rows[case.name] = score_case(data_directory, case)
    for dataset, batch_key in INTACT_SETS:
        for model_name, settings in {"default": {}, "no penalty": _NO_PENALTY}.items():
            name = f"{dataset} by {batch_key}, {model_name}"
            rows[name] = score_intact_set(data_directory, dataset, batch_key, settings)
    return {f"{name}: {key}": value for name, row in rows.items() for key, value in row.items()}
