"""Find cells that integration put into a cluster of other cells, with no labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from scfast.analysis.group_moments import compute_gene_moments, compute_group_profiles
from scfast.analysis.group_residuals import Groups, compute_group_residuals
from scfast.clustering import Clustering
from scfast.data.cell_reader import CellReader
from scfast.data.counts import Counts
from scfast.data.covariates import column, read_batches
from scfast.data.filters import EMPTY
from scfast.data.h5ad import make_adata
from scfast.data.labels import read_labels
from scfast.errors import InputError, check_whole
from scfast.model import MIN_OVERLAP, Model
from scfast.monitor import Monitor
from scfast_kernels.jit import Array

MIN_GROUP_SIZE = 5
_MAX_SIZE_RATIO = 4  # of a tested group to the rest of its cluster; a larger one is the reference
_TOTAL_SAMPLE_SIZE = 200_000
_MIN_SAMPLE_SIZE = 30  # of each group, whatever the total
_MAX_SAMPLE_SIZE = 300
_GENE_COUNT = 5
_MAX_DESCRIBED_GROUPS = 100  # flagged groups whose genes are listed
_MAX_PRINTED_GROUPS = 10


def _score_groups(reader: CellReader, group_codes: Array, groups: Groups) -> Array:
    """The (groups, 3) differences, batch effects and scores; NaN for a group that is not tested."""
    results = np.full((len(groups.sizes), 3), np.nan)
    indices = np.flatnonzero(groups.sizes >= MIN_GROUP_SIZE)
    clusters, batches, sizes = (values[indices] for values in groups)
    rest_sizes = np.bincount(clusters, sizes)[clusters] - sizes
    if not rest_sizes.any():
        return results
    profile_codes = np.full(len(groups.sizes) + 1, -1, np.int32)
    profile_codes[indices] = np.arange(len(indices))
    sample_size = min(max(_TOTAL_SAMPLE_SIZE // len(indices), _MIN_SAMPLE_SIZE), _MAX_SAMPLE_SIZE)
    profiles = compute_group_profiles(reader, profile_codes[group_codes], len(indices), sample_size)
    differences, effects, thresholds = compute_group_residuals(
        Groups(clusters, batches, sizes), profiles
    )
    results[indices] = np.column_stack([differences, effects, differences / thresholds])
    results[indices[sizes > _MAX_SIZE_RATIO * rest_sizes]] = np.nan
    return results


def _list_differing_genes(
    reader: CellReader, group_codes: Array, groups: Groups, indices: Array, names: Sequence[str]
) -> list[list[str]]:
    """For the groups at `indices`, the genes most above and most below the rest of the cluster."""
    # Each of those groups is one part, and so are all other groups of each of their clusters.
    group_parts = np.where(np.isin(groups.clusters, groups.clusters[indices]), 0, -1)
    clusters, cluster_codes = np.unique(groups.clusters[group_parts == 0], return_inverse=True)
    group_parts[group_parts == 0] = len(indices) + cluster_codes
    group_parts[indices] = np.arange(len(indices))
    part_clusters = np.append(groups.clusters[indices], clusters)
    codes = np.append(group_parts, -1).astype(np.int32)[group_codes]
    sizes = np.bincount(codes + 1, minlength=len(part_clusters) + 1)[1:]
    means = compute_gene_moments(reader, codes, len(sizes), _MAX_SAMPLE_SIZE).means
    gene_lists = []
    for part in range(len(indices)):
        rest_weights = sizes * (part_clusters == part_clusters[part])
        rest_weights[part] = 0
        changes = means[part] - rest_weights @ means / rest_weights.sum()
        order = np.argsort(changes)
        higher = [names[gene] for gene in order[::-1][:_GENE_COUNT] if changes[gene] > 0]
        lower = [names[gene] for gene in order[:_GENE_COUNT] if changes[gene] < 0]
        gene_lists.append([", ".join(higher), ", ".join(lower)])
    return gene_lists


def check_clusters(
    reader: CellReader, clusters: pd.Categorical, batches: pd.Categorical, gene_names: Sequence[str]
) -> pd.DataFrame:
    """The table of `check_integration`. Cells with no cluster take no part."""
    has_cluster = clusters.codes >= 0
    batch_count = len(batches.categories)
    keys = clusters.codes.astype(np.int64) * batch_count + batches.codes
    group_codes = np.full(len(keys), -1, np.int32)
    group_codes[has_cluster], group_keys = pd.factorize(keys[has_cluster], sort=True)
    sizes = np.bincount(group_codes[has_cluster])
    groups = Groups(group_keys // batch_count, group_keys % batch_count, sizes)
    differences, effects, scores = _score_groups(reader, group_codes, groups).T
    is_flagged = scores > 1
    gene_lists = np.full((len(sizes), 2), "", object)
    if is_flagged.any():
        indices = np.argsort(-scores)[: min(is_flagged.sum(), _MAX_DESCRIBED_GROUPS)]
        gene_lists[indices] = _list_differing_genes(
            reader, group_codes, groups, indices, gene_names
        )
    return pd.DataFrame(
        {
            "cluster": pd.Categorical.from_codes(groups.clusters, clusters.categories),
            "batch": pd.Categorical.from_codes(groups.batches, batches.categories),
            "n_cells": sizes,
            "difference": differences,
            "batch_effect": effects,
            "score": scores,
            "is_flagged": is_flagged,
            "higher_genes": pd.Categorical(gene_lists[:, 0]),
            "lower_genes": pd.Categorical(gene_lists[:, 1]),
        }
    )


def select_flagged_groups(table: pd.DataFrame) -> pd.DataFrame:
    """The flagged rows, highest score first."""
    return table[table["is_flagged"]].sort_values("score", ascending=False, kind="stable")


def count_checked_cells(table: pd.DataFrame) -> dict[str, int]:
    return {
        "n_cells": int(table["n_cells"].sum()),
        "n_tested": int(table["n_cells"][table["score"].notna()].sum()),
        "n_flagged": int(table["n_cells"][table["is_flagged"]].sum()),
    }


def summarize_check(table: pd.DataFrame) -> str:
    cell_count, tested_count, flagged_count = count_checked_cells(table).values()
    if not tested_count:
        return (
            f"nothing was tested, as no cluster has {MIN_GROUP_SIZE} cells in each of two batches"
        )
    if not flagged_count:
        return f"no cells are flagged ({tested_count:,} of {cell_count:,} were tested)"
    return (
        f"{flagged_count:,} of {cell_count:,} cells ({flagged_count / cell_count:.1%}) differ from "
        "the rest of their cluster by more than their batch explains, and may be another population"
    )


def format_check(table: pd.DataFrame) -> str:
    """The summary, and a line for each of the highest-scoring flagged groups."""
    flagged = select_flagged_groups(table)
    lines = [f"Integration check: {summarize_check(table)}"]
    lines += [
        f"  cluster {row.cluster}, batch {row.batch}: {row.n_cells:,} cells, score "
        f"{row.score:.1f}, higher in {row.higher_genes or 'no gene'}"
        for row in flagged.head(_MAX_PRINTED_GROUPS).itertuples()
    ]
    if len(flagged) > _MAX_PRINTED_GROUPS:
        lines.append(f"  and {len(flagged) - _MAX_PRINTED_GROUPS:,} more groups")
    return "\n".join(lines)


def _find_clusters(model: Model, counts: Counts, min_overlap: float, seed: int) -> pd.Categorical:
    outputs = model.stream(counts, "embedding", min_overlap)
    obsm = {"X_scfast": outputs.gather()}
    if (~outputs.empty).sum() < 2:
        raise InputError("Clustering needs 2 cells with counts in the model's genes.")
    adata = make_adata(obs=pd.DataFrame({EMPTY: outputs.empty}, counts.obs.index), obsm=obsm)
    Clustering(seed=seed, device=model.device).apply(adata, Monitor())
    return adata.obs["leiden"].array


def _read_clusters(counts: Counts, clusters_key: str | pd.Series) -> pd.Categorical:
    if not isinstance(clusters_key, pd.Series):
        clusters_key = column(counts.obs_with([clusters_key]), clusters_key)
    elif not clusters_key.index.equals(counts.obs.index):
        raise InputError("The index of clusters_key is not the cells' names in their order.")
    clusters = read_labels(clusters_key.to_frame("cluster"), "cluster")
    if not clusters.count():
        raise InputError("clusters_key has no cluster for any cell.")
    return clusters.array


def check_integration(
    data: Any,
    model: Model,
    *,
    clusters_key: str | pd.Series | None = None,
    batch_key: str | None = None,
    min_overlap: float = MIN_OVERLAP,
    seed: int | None = None,
) -> pd.DataFrame:
    """Flag cells that differ from the rest of their cluster by far more than their batch's effect.

    Parameters
    ----------
    data
        Raw counts, as for `open_counts`. They are compared on the model's genes.
    clusters_key
        A column of `obs`, or a Series with the cells' names as its index. By default, the
        automatic clusters of the model's embedding. Cells with no value take no part.
    batch_key
        The column of batches. By default, the model's.
    seed
        Of the clustering. By default the model's, as in a run.

    Returns
    -------
    A row for each `cluster` and `batch` that share cells: `n_cells`, `difference`, `batch_effect`,
    `score`, `is_flagged` (a score above 1), and a flagged group's `higher_genes` and `lower_genes`.
    The score is NaN for a group of under 5 cells, and for one with over 80% of its cluster.
    """
    if not isinstance(model, Model):
        raise InputError(
            f"model must be a Model from scfast.train or scfast.load, not {type(model).__name__}."
        )
    seed = model.origin.seed if seed is None else seed
    check_whole("seed", seed, 0)
    batch_key = model.origin.batch_key if batch_key is None else batch_key
    if batch_key is None:
        raise InputError("The model has no batches. Name a column with batch_key (--batch-key).")
    counts = model.open(data)
    batches = read_batches(counts.obs_with([batch_key]), batch_key)
    if len(batches.categories) < 2:
        raise InputError(f"The check needs two batches, and obs column {batch_key!r} has one.")
    reader = CellReader.from_view(counts.aligned(model.genes, min_overlap))
    if clusters_key is None:
        clusters = _find_clusters(model, counts, min_overlap, seed)
    else:
        clusters = _read_clusters(counts, clusters_key)
    return check_clusters(reader, clusters, batches, model.genes.symbols or model.genes.names)
