"""A report's tables of flagged groups, populations and clusters."""

import math
from collections.abc import Mapping

import pandas as pd

from scfast.metrics.worst_population import MIN_POPULATION_SIZE
from scfast.report.elements import Row, Table

_MAX_ROW_COUNT = 100
MIN_PURITY = 0.8  # a population below either of these is highlighted
MIN_MIXING = 0.5


def _format_score(value: float) -> str:
    return "n/a" if math.isnan(value) else f"{value:.2f}"


def _make_table(header: list[str], rows: list[Row], total_row_count: int) -> Table:
    return Table(header, rows, total_row_count - len(rows))


def format_flagged_groups(flagged: pd.DataFrame) -> Table:
    header = ["Cluster", "Batch", "Cells", "Score", "Higher than in the rest", "Lower"]
    rows = []
    for group in flagged.head(_MAX_ROW_COUNT).itertuples():
        cells = [group.cluster, group.batch, f"{group.n_cells:,}", f"{group.score:.1f}"]
        rows.append(Row([*cells, group.higher_genes, group.lower_genes]))
    return _make_table(header, rows, len(flagged))


def format_populations(populations: pd.DataFrame, title: str, has_batches: bool) -> Table:
    header = [title, "Cells", "Purity", "Mixing", "Batches"][: None if has_batches else 3]
    rows = []
    for each in populations.head(_MAX_ROW_COUNT).itertuples():
        cells = [each.population, f"{each.n_cells:,}", _format_score(each.purity)]
        cells += [_format_score(each.mixing), f"{each.n_batches:,}"]
        is_low = each.purity < MIN_PURITY or each.mixing < MIN_MIXING
        rows.append(Row(cells[: len(header)], is_low and each.n_cells >= MIN_POPULATION_SIZE))
    return _make_table(header, rows, len(populations))


def _find_most_frequent(clusters: pd.Series, values: pd.Series) -> dict[str, str]:
    """For each cluster, its most frequent value, with the percentage of its cells that have it."""
    sizes = clusters.value_counts()
    pairs = pd.DataFrame({"cluster": clusters.array, "value": values.array})
    counts = pairs.groupby(["cluster", "value"], observed=True).size()
    largest = counts.sort_values(ascending=False, kind="stable").groupby("cluster").head(1)
    return {
        cluster: f"{value} ({count / sizes[cluster]:.0%})"
        for (cluster, value), count in largest.items()
    }


def format_clusters(
    groupings: Mapping[str, pd.Series], markers: pd.DataFrame | None, flagged_clusters: set[str]
) -> Table:
    clusters = groupings["cluster"]
    sizes = clusters.value_counts(sort=False)
    columns = {"Cells": {name: f"{size:,}" for name, size in sizes.items()}}
    for role in ("label", "batch"):
        if role in groupings:
            columns[f"Main {role}"] = _find_most_frequent(clusters, groupings[role])
    if markers is not None:
        genes = markers["gene"].astype(str).groupby(markers["cluster"], observed=True)
        columns["Top markers"] = genes.agg(", ".join).to_dict()
    rows = [
        Row([name, *(each.get(name, "") for each in columns.values())], name in flagged_clusters)
        for name in sizes.index[:_MAX_ROW_COUNT]
    ]
    return _make_table(["Cluster", *columns], rows, len(sizes))
