"""Queries with a type that the reference lacks, of one type alone, and of a foreign tissue."""

import warnings
from pathlib import Path
from typing import NamedTuple

import anndata
import numpy as np
import pandas as pd

from scfast.model import Model
from scfast.training import train
from scfast_bench.answers.transfer import CASES, compute_calibration_error
from scfast_bench.confinement_cases import LABELS_KEY, read_dataset
from scfast_bench.protocols import half_of
from scfast_bench.results import Results

_MIN_TYPE_SIZE = 30  # cells of the query
_HIGH_CONFIDENCE = 0.9
_FOREIGN_TISSUE = "pbmc3k"
_FOREIGN_MIN_OVERLAP = 0.5


class Split(NamedTuple):
    dataset: str
    batch_key: str
    query_batch: str


SPLITS = {
    "pancreas": Split("baron_mouse", "batch", "mouse1"),
    "cell lines, Drop-seq": Split("mixology", "batch", "dropseq"),
    "cell lines, a plate": Split("mixology", "batch", "celseq2_5cl_p1"),
    "Kang": Split("kang_ifnb", "condition", "stimulated"),
}


def _train_reference(adata: anndata.AnnData, batch_key: str, labels_key: str, device: str) -> Model:
    """One epoch is enough, as labels and novelty do not depend on the network's weights."""
    return train(adata, batch_key=batch_key, labels_key=labels_key, epochs=1, device=device)


def _annotate_query(model: Model, query: anndata.AnnData, min_overlap: float = 1) -> pd.DataFrame:
    with warnings.catch_warnings(action="ignore"):
        table = model.annotate(query, min_overlap=min_overlap)
    labels = query.obs[model.origin.labels_key].to_numpy(str)
    return table.assign(is_correct=table["predicted_label"].to_numpy(str) == labels)


def _list_large_types(labels: pd.Series) -> list[str]:
    sizes = labels.value_counts().sort_index()
    return list(sizes.index[sizes >= _MIN_TYPE_SIZE])


def score_missing_types(data_directory: Path, split: Split, part: str, device: str) -> Results:
    """For each type in turn, when the reference lacks it."""
    adata = read_dataset(data_directory, split.dataset, subsample=False)
    is_query = adata.obs[split.batch_key] == split.query_batch
    query = adata[is_query].copy()
    is_scored = half_of(query.n_obs, part)
    rows = {}
    for cell_type in _list_large_types(query.obs[LABELS_KEY]):
        reference = adata[~is_query & (adata.obs[LABELS_KEY] != cell_type)].copy()
        model = _train_reference(reference, split.batch_key, LABELS_KEY, device)
        is_missing = (query.obs[LABELS_KEY] == cell_type).to_numpy()
        table = _annotate_query(model, query)
        missing = table[is_scored & is_missing]
        known = table[is_scored & ~is_missing]
        alone = _annotate_query(model, query[is_missing].copy())[is_scored[is_missing]]
        rows[cell_type] = {
            "flagged": missing["novel"].mean(),
            "others flagged": known["novel"].mean(),
            "confident": (missing["confidence"] > _HIGH_CONFIDENCE).mean(),
            "calibration error": compute_calibration_error(
                known["is_correct"].to_numpy(), known["confidence"].to_numpy()
            ),
            "flagged when alone": alone["novel"].mean(),
        }
    return rows


def score_single_types(data_directory: Path, dataset: str, part: str, device: str) -> Results:
    """Each known type's accuracy in the whole query, and as a query by itself."""
    case = CASES[dataset]
    adata = anndata.read_h5ad(data_directory / f"real/{dataset}.h5ad")
    is_query = adata.obs[case.batch_key] == case.held_out
    model = _train_reference(adata[~is_query].copy(), case.batch_key, case.labels_key, device)
    query = adata[is_query].copy()
    is_scored = half_of(query.n_obs, part)
    table = _annotate_query(model, query)
    rows = {}
    for cell_type in _list_large_types(query.obs[case.labels_key]):
        is_type = (query.obs[case.labels_key] == cell_type).to_numpy()
        alone = _annotate_query(model, query[is_type].copy())[is_scored[is_type]]
        rows[cell_type] = {
            "in the whole query": table["is_correct"][is_scored & is_type].mean(),
            "alone": alone["is_correct"].mean(),
            "flagged when alone": alone["novel"].mean(),
        }
    return rows


def score_foreign_tissue(data_directory: Path, dataset: str, device: str) -> float:
    """The fraction of blood cells that are flagged. Mouse genes get their human names."""
    reference = read_dataset(data_directory, dataset)
    reference.var = pd.DataFrame(index=reference.var_names.str.upper())
    reference.var_names_make_unique()
    model = _train_reference(reference, "batch", LABELS_KEY, device)
    query = anndata.read_h5ad(data_directory / f"real/{_FOREIGN_TISSUE}.h5ad")
    return float(np.mean(_annotate_query(model, query, _FOREIGN_MIN_OVERLAP)["novel"]))
