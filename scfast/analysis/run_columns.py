"""Columns of cells from the input, or from a run that was made of the same cells."""

import warnings
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from scfast.data.counts import Counts
from scfast.data.covariates import CLUSTER_COLUMNS, FINE_CLUSTERS, column, spellings
from scfast.data.embeddings import read_embeddings, read_uns_entries
from scfast.data.filters import LIBRARY, passing
from scfast.errors import InputError
from scfast.model import Model
from scfast.run_files import EMBEDDING
from scfast_kernels.jit import Array

_MIN_GENE_OVERLAP = 0.01
_MIN_LIBRARY_CORRELATION = 0.8
_MIN_CORRELATED_CELLS = 20


def _match_cell_names(run_names: pd.Index, cell_names: pd.Index) -> Array | None:
    """Each cell's row in the run; None unless both have the same names."""
    if run_names.equals(cell_names):
        return np.arange(len(cell_names))
    if len(run_names) != len(cell_names) or not (run_names.is_unique and cell_names.is_unique):
        return None
    rows = run_names.get_indexer(cell_names)
    return rows if (rows >= 0).all() else None


def _compute_libraries(counts: Counts, model: Model) -> Array | None:
    """Each cell's total over the model's genes, or None if the input has hardly any of them."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of missing genes
        try:
            view = counts.aligned(model.genes, _MIN_GENE_OVERLAP)
        except InputError:
            return None
    return np.concatenate([chunk @ np.ones(chunk.shape[1]) for _, chunk in view.chunks()])


def _are_libraries_of_same_cells(run_obs: pd.DataFrame, libraries: Array) -> bool:
    """Whether they are the run's, or as similar as after a correction of counts or a loss of genes.

    Two samples must not seem alike for being sorted by library size, or for having the same
    sequence of cell types. So consecutive cells of a cluster are subtracted.
    """
    table = run_obs.filter([LIBRARY, "leiden"]).assign(current=libraries)
    if (passing_rows := passing(run_obs)) is not None:
        table = table.iloc[passing_rows]
    if np.allclose(table[LIBRARY], table["current"], rtol=1e-4):
        return True
    trend = table[[LIBRARY]].assign(position=np.arange(len(table))).corr("spearman").iloc[0, 1]
    if "leiden" in table:
        table = table.sort_values("leiden", kind="stable")
    differences = np.log1p(table[[LIBRARY, "current"]]).diff()
    correlation = differences.corr("spearman", min_periods=_MIN_CORRELATED_CELLS).iloc[0, 1]
    return bool(correlation >= _MIN_LIBRARY_CORRELATION > abs(trend))


class RunColumns:
    """Cell names such as "0" or a barcode recur between samples, so the counts must agree too."""

    def __init__(self, counts: Counts, run: Path | None, model: Model | None) -> None:
        self._counts = counts
        self._run = run
        self._model = model
        self._path = run / EMBEDDING if run and (run / EMBEDDING).exists() else None

    @cached_property
    def _run_obs(self) -> pd.DataFrame:
        return pd.DataFrame() if self._path is None else read_embeddings(self._path, []).obs

    @cached_property
    def _aligned_obs(self) -> pd.DataFrame | None:
        """The run's `obs` in the order of the input, or None if it is of other cells."""
        run_obs = self._run_obs
        rows = _match_cell_names(run_obs.index, self._counts.obs.index)
        if rows is None or self._model is None:
            return None
        if LIBRARY in run_obs:
            libraries = _compute_libraries(self._counts, self._model)
            if libraries is None:
                return None
            if not _are_libraries_of_same_cells(run_obs, libraries[np.argsort(rows)]):
                return None
        return run_obs.iloc[rows].set_axis(self._counts.obs.index)

    def _is_from_run(self, key: str) -> bool:
        is_in_input = bool(spellings(self._counts.obs_with([key]), key))
        if not spellings(self._run_obs, key) or (is_in_input and key not in CLUSTER_COLUMNS):
            return False
        if self._aligned_obs is None and not is_in_input:
            raise InputError(
                f"{key!r} is a column of {self._run}, which is a run of other cells: their names "
                "or their counts differ from the input's."
            )
        return self._aligned_obs is not None

    def read_column(self, key: str) -> pd.Series:
        """The run's clusters have priority over the input's, and otherwise the input's columns."""
        obs = self._aligned_obs if self._is_from_run(key) else self._counts.obs_with([key])
        return column(obs, key)

    def read_groups(self, key: str, *, allow_one_cluster: bool = False) -> pd.Series:
        """As `read_column`, with no value for the cells that the run filtered or found empty."""
        groups = self.read_column(key)
        is_one_run_cluster = key == "leiden" and self._is_from_run(key) and groups.nunique() == 1
        if is_one_run_cluster and FINE_CLUSTERS in self._run_obs and not allow_one_cluster:
            raise InputError(
                f"{self._run} has one cluster, so there is nothing to compare it with. For its "
                f"parts at resolution 1, give --groupby {FINE_CLUSTERS}."
            )
        if passing(self._run_obs) is None or self._aligned_obs is None:
            return groups
        return groups.where(np.isin(np.arange(len(groups)), passing(self._aligned_obs)))

    def read_clusters(self) -> pd.Series | None:
        """The clusters that the run found, if it has any and is a run of these cells."""
        if self._path is None or not read_uns_entries(self._path, ["leiden"]):
            return None
        return None if self._aligned_obs is None else column(self._aligned_obs, "leiden")
