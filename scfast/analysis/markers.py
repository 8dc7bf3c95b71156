"""Differential expression between groups of cells or of samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from scfast.analysis.de_plan import DeOptions, DePlan
from scfast.data.counts import open_counts
from scfast.errors import InputError
from scfast.model import MIN_OVERLAP, Model

_ARRAYS = {"names": "O", "scores": "f", "logfoldchanges": "f", "pvals": "d", "pvals_adj": "d"}


def de(
    data: Any,
    groupby: str | pd.Series,
    model: Model | None = None,
    *,
    groups: Sequence[Any] | None = None,
    reference: Any = None,
    sample_key: str | pd.Series | None = None,
    design: str | None = None,
    within: str | pd.Series | None = None,
    replicates: str = "auto",
    min_cells: int = 10,
    threshold: float | None = None,
    max_cells: int | None = None,
    min_overlap: float = MIN_OVERLAP,
    max_memory: int | str | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Test each gene for a difference between groups of cells or of samples.

    Parameters
    ----------
    data
        Raw counts, as for `open_counts`.
    groupby
        A column of `obs`, or a Series with the cells' names as its index. Cells with no value take
        no part.
    model
        For a test of cells: with one, fold changes are corrected for its covariates and have
        standard errors; with None, it is Wilcoxon's test on log-normalised counts. A test of
        samples uses only the names of its categorical covariates, to find the samples.
    groups, reference
        The groups to test, by default all, and the group to compare each with, by default the rest.
    sample_key
        Each cell's sample, as for `groupby`. Counts are summed for each sample, and a negative
        binomial GLM is fitted to the sums. A sample with cells of both groups is a pair.
    design
        A formula over the samples' covariates, such as "~ donor + condition". By default it has
        only `groupby`.
    within
        As for `groupby`. The cells of each value, such as a cell type, are tested separately.
    replicates
        "samples", "cells", or "auto": samples if `sample_key` is given, or if the groups are
        constant within the model's batches or a column such as "donor"; otherwise cells, as also
        where each group is one sample.
    min_cells
        A sample with fewer cells in a comparison is left out of it.
    threshold
        The log2 fold change that a gene must exceed: by default 0 for samples, and 0.25 for cells
        with a model.
    max_cells
        For cells with a model: the number to which a larger group is sampled down (20,000).

    Returns
    -------
    pandas.DataFrame
        A row for each group and gene, in the columns of scanpy's `rank_genes_groups_df`, and one
        for `within`. A test of samples has no row for a gene with too few counts. `attrs` has the
        "method" and the "replicates" that were used.

    Raises
    ------
    InputError
        If a side has too few samples or cells, or covariates determine the groups.
    """
    arguments = dict(locals())
    options = DeOptions(**{name: arguments[name] for name in DeOptions.__dataclass_fields__})
    counts = model.open(data) if model else open_counts(data)
    batch_keys = list(model.covariates.categories) if model else []
    return DePlan(counts, options, batch_keys).run(model)


def _pad_untested_genes(table: pd.DataFrame) -> pd.DataFrame:
    """Give each group a row for the genes that were tested only in others."""
    table = table.assign(copy=table.groupby(["group", "names"], observed=True).cumcount())
    genes = table[["names", "copy"]].drop_duplicates()
    all_rows = table[["group"]].drop_duplicates().merge(genes, how="cross")
    return all_rows.merge(table, how="left").fillna({"scores": 0, "pvals": 1, "pvals_adj": 1})


def rank_genes_groups(table: pd.DataFrame) -> dict[str, Any]:
    """The result of `de` as scanpy keeps it, for `adata.uns["rank_genes_groups"]`."""
    if (within := table.attrs.get("within")) in table and table[within].nunique() > 1:
        raise InputError(f"rank_genes_groups takes the rows of one value of {within!r}.")
    parameters = dict(table.attrs)
    table = table.assign(group=table["group"].cat.remove_unused_categories())
    names = list(table["group"].cat.categories)
    if parameters.get("replicates") == "samples":
        table = _pad_untested_genes(table)
    if "groupby" not in parameters or table["group"].value_counts().nunique() != 1:
        raise InputError("rank_genes_groups takes the whole table that de gave.")
    table = table.sort_values(["group", "scores"], ascending=[True, False], kind="stable")
    layout: dict[str, Any] = {"params": parameters}
    for field, dtype in (_ARRAYS | {"logfoldchange_errors": "f"}).items():
        if field in table:
            each = table[field].to_numpy(dtype).reshape(len(names), -1)
            layout[field] = np.rec.fromarrays(list(each), [(name, dtype) for name in names])
    return layout
