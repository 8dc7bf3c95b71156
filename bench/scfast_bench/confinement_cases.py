"""Data sets in which one batch alone has a cell type, made by dropping cells of real ones."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import anndata
import numpy as np
import pandas as pd

LABELS_KEY = "cell_type"
MIN_CELL_COUNT = 30  # of the confined type, in its batch
_KANG_CELL_COUNT = 3000  # scvi-tools takes over 20 minutes for one fit of the whole set
_SORTED_BATCHES_PER_TYPE = 2


class Source(NamedTuple):
    """With `is_sorted`, the chosen batch also loses every other type, as if it had been sorted."""

    dataset: str
    batch_key: str
    is_sorted: bool = False


SOURCES = {
    "cell lines": Source("mixology", "batch"),
    "pancreas": Source("baron_mouse", "batch"),
    "sorted pancreas": Source("baron_mouse", "library", is_sorted=True),
    "kang": Source("kang_ifnb", "condition"),
}


class Case(NamedTuple):
    source: str
    cell_type: str
    batch: str
    split: str  # "validation" for choosing settings, or "test"

    @property
    def name(self) -> str:
        return f"{self.source}: {self.cell_type} in {self.batch}"


@cache
def read_dataset(data_directory: Path, dataset: str, subsample: bool = True) -> anndata.AnnData:
    """The singlets of the cell lines, a random subset of Kang, or a whole file."""
    adata = anndata.read_h5ad(data_directory / f"real/{dataset}.h5ad")
    if dataset == "mixology":
        return adata[adata.obs["demuxlet_class"] == "SNG"].copy()
    if dataset == "kang_ifnb" and subsample:
        rows = np.random.default_rng(0).choice(adata.n_obs, _KANG_CELL_COUNT, replace=False)
        return adata[np.sort(rows)].copy()
    return adata


def list_cases(source_name: str, obs: pd.DataFrame) -> Iterator[Case]:
    """Each type in each batch that has enough of it. A type's batches alternate between splits."""
    source = SOURCES[source_name]
    counts = pd.crosstab(obs[LABELS_KEY], obs[source.batch_key])
    counts = counts[counts.max(axis=1) >= MIN_CELL_COUNT]
    for type_index, (cell_type, row) in enumerate(counts.iterrows()):
        eligible = row[row >= MIN_CELL_COUNT]
        if source.is_sorted:
            eligible = eligible.nlargest(_SORTED_BATCHES_PER_TYPE)
        for batch_index, batch in enumerate(eligible.index):
            split = "validation" if (type_index + batch_index) % 2 else "test"
            yield Case(source_name, str(cell_type), str(batch), split)


def confine_cell_type(adata: anndata.AnnData, case: Case) -> anndata.AnnData:
    source = SOURCES[case.source]
    has_type = adata.obs[LABELS_KEY] == case.cell_type
    is_in_batch = adata.obs[source.batch_key] == case.batch
    keep_mask = has_type == is_in_batch if source.is_sorted else ~has_type | is_in_batch
    return adata[keep_mask].copy()
